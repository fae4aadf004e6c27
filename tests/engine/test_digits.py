import numpy as np
import pytest
import torch
from harness import run_spec

from oodbench.builtin.datasets.mnist.digits import ColoredMNIST, RotatedDigits, rotate
from oodbench.store import query


@pytest.mark.parametrize("degrees", [0, 15, 45, 75])
def test_rotation_equals_torchvisions(degrees):
    from torchvision.transforms import InterpolationMode, functional

    images = torch.randint(256, (5, 28, 28), generator=torch.Generator().manual_seed(0)).byte()

    expected = functional.rotate(images, degrees, InterpolationMode.BILINEAR)

    assert (rotate(images, degrees).int() - expected.int()).abs().max() <= 1


def test_splits_are_disjoint_and_depend_only_on_the_seed(tmp_path):
    def indices(seed):
        return [split.rows.index.tolist() for split in RotatedDigits().prepare(tmp_path, seed)]

    assert sorted(i for part in indices(0) for i in part) == list(range(1797))
    assert indices(0) == indices(0) != indices(1)


def test_colored_mnist_has_the_published_sizes_and_colour_agreement(real_data):
    splits = list(ColoredMNIST().prepare(real_data("MNIST").parent, 0))

    assert [len(split.rows) for split in splits] == [18668, 4666, 18667, 4666, 18667, 4666]
    for split, agreement in zip(splits[::2], (0.9, 0.8, 0.1), strict=True):
        images = split.rows.inputs.values[split.rows.index]
        colour = images.flatten(2).amax(2).argmax(1).numpy()
        assert np.mean(colour == split.rows.targets) == pytest.approx(agreement, abs=0.01)


def test_erm_on_colored_mnist_follows_the_colour_as_in_domainbed(real_data, tmp_path):
    spec = """
    search.name = "none"
    datasets = [{ name = "colored-mnist", model = "linear", train = { steps = 101 } }]
    """
    study = run_spec(tmp_path, spec, data=real_data("MNIST").parent)

    [(id_score, ood)] = query(
        study, "SELECT id_score, ood_score FROM checkpoints WHERE step = 100"
    ).values

    assert (id_score, ood) == pytest.approx((0.85, 0.10), abs=0.015)
