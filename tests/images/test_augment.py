"""Augmentation against torchvision's transforms."""

import numpy as np
import pytest
import torch
import torchvision.transforms as T
import torchvision.transforms.functional as TF
from hypothesis import given
from hypothesis import strategies as st
from images.miniatures import batch, photograph
from scipy.stats import ks_2samp

from oodbench.data.images import Images
from oodbench.data.images.augment import DOMAINBED, IMAGENET
from oodbench.data.images.inputs import Transform

ADJUST = (TF.adjust_brightness, TF.adjust_contrast, TF.adjust_saturation, TF.adjust_hue)


def one_image(folder, picture, transform):
    picture.save(folder / "x.png")
    return Images(folder, ["x.png"], transform)


def test_given_the_same_draws_each_image_equals_torchvisions():
    shapes = np.array([(40, 50), (24, 24), (17, 31), (60, 45)] * 10)
    pictures = [photograph(*shape, seed) for seed, shape in enumerate(shapes)]
    padded = torch.full((40, 60, 50, 3), 255, dtype=torch.uint8)  # padding must not leak in
    for place, picture in zip(padded.numpy(), pictures, strict=True):
        place[: picture.height, : picture.width] = picture
    draws = DOMAINBED.draw(40, np.random.default_rng(0))
    assert 0 < draws.greys.sum() < draws.flips.sum() < 40

    ours = DOMAINBED.apply(padded, shapes, draws, 24)

    for i, picture in enumerate(pictures):
        x = TF.resize(TF.to_tensor(picture), [24, 24], antialias=True)
        x = TF.hflip(x) if draws.flips[i] else x
        for which in draws.order[i]:
            x = ADJUST[which](x, draws.amounts[i, which])
        x = TF.rgb_to_grayscale(x, 3) if draws.greys[i] else x
        assert (ours[i] - x).abs().max() < 1e-3


@pytest.mark.parametrize("augment", [DOMAINBED, IMAGENET])
@pytest.mark.parametrize(("height", "width"), [(227, 227), (200, 320), (90, 500)])
def test_crops_are_distributed_as_random_resized_crops(augment, height, width):
    torch.manual_seed(0)
    image = torch.empty(3, height, width)
    ratio = [3 / 4, 4 / 3]
    theirs = [T.RandomResizedCrop.get_params(image, augment.scale, ratio) for _ in range(1500)]
    draws = augment.draw(1500, np.random.default_rng(0))
    boxes = (augment.box(height, width, attempts) for attempts in draws.crops)
    ours = [(r.start, c.start, r.stop - r.start, c.stop - c.start) for r, c in boxes]

    assert ks_2samp(ours, theirs, method="asymp").pvalue.min() > 0.002


@given(st.integers(1, 3000), st.integers(1, 3000), st.integers(0, 1000))
def test_a_crop_is_never_empty_or_outside_its_image(height, width, seed):
    attempts = IMAGENET.draw(1, np.random.default_rng(seed)).crops[0]
    rows, columns = IMAGENET.box(height, width, attempts)

    assert 0 <= rows.start < rows.stop <= height
    assert 0 <= columns.start < columns.stop <= width


@pytest.mark.parametrize(
    ("augment", "colour"),
    [(DOMAINBED, [T.ColorJitter(0.3, 0.3, 0.3, 0.3), T.RandomGrayscale()]), (IMAGENET, [])],
)
def test_one_batch_of_one_image_is_distributed_as_torchvisions_pipeline(tmp_path, augment, colour):
    picture = photograph(84, 102)
    picture.paste((200, 60, 30), (0, 0, 40, 84))  # flips and hue show in a red left side
    crop = T.RandomResizedCrop(32, augment.scale)
    reference = T.Compose([crop, T.RandomHorizontalFlip(), *colour, T.ToTensor()])
    torch.manual_seed(0)

    def statistics(x):
        left, detail = x[:, 0, :, :8].mean((1, 2)), x.diff(dim=3).abs().mean((1, 2, 3))
        chroma = (x.amax(1) - x.amin(1)).mean((1, 2))
        return torch.stack([*x.mean((2, 3)).T, x.std((1, 2, 3)), left, detail, chroma], 1).numpy()

    theirs = statistics(torch.stack([reference(picture) for _ in range(600)]))
    ours = statistics(
        batch(one_image(tmp_path, picture, Transform(32, None, augment)), [0] * 600, 0)
    )

    assert ks_2samp(ours, theirs, method="asymp").pvalue.min() > 0.002


@pytest.mark.parametrize(
    ("resize", "reference"),
    [
        (None, [T.Resize((28, 28))]),
        (32, [T.Resize(32), T.CenterCrop(28)]),
        ((32, 32), [T.Resize((32, 32)), T.CenterCrop(28)]),
    ],
)
@pytest.mark.parametrize("shape", [(61, 97), (97, 61), (18, 18)])
def test_evaluation_equals_torchvision_bit_for_bit(tmp_path, resize, reference, shape):
    picture = photograph(*shape)
    images = one_image(tmp_path, picture, Transform(28, resize, DOMAINBED))

    assert torch.equal(batch(images, [0])[0], T.Compose([*reference, T.ToTensor()])(picture))
