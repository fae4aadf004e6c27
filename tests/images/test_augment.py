"""Augmentation against torchvision's transforms."""

import copy
import threading

import numpy as np
import pytest
import torch
import torchvision.transforms as T
import torchvision.transforms.functional as TF
from device.simulated import SimulatedDevice
from hypothesis import given
from hypothesis import strategies as st
from images.miniatures import batch, photograph
from scipy.stats import ks_2samp

from oodbench.api import Rows, Train
from oodbench.api.images import DOMAINBED, IMAGENET, ImageArray, Images, Transform
from oodbench.data.sampling import Sampler

GPU = torch.device("cuda", 0)
ADJUST = (TF.adjust_brightness, TF.adjust_contrast, TF.adjust_saturation, TF.adjust_hue)


def one_image(folder, picture, transform):
    picture.save(folder / "x.png")
    return Images(folder, ["x.png"], transform)


def test_given_the_same_draws_each_image_equals_torchvisions():
    shapes = np.array([(40, 50), (24, 24), (17, 31), (60, 45)] * 10)
    pictures = [photograph(*shape, seed) for seed, shape in enumerate(shapes)]
    draws = DOMAINBED.draw(40, np.random.default_rng(0))
    assert 0 < draws.greys.sum() < draws.flips.sum() < 40

    ours = DOMAINBED.apply(*DOMAINBED.pack(list(map(np.asarray, pictures)), draws, 24), 24)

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


def test_a_batch_takes_60_operators_and_two_pinned_uploads(tmp_path):
    images = one_image(tmp_path, photograph(60, 84), Transform(32, None, DOMAINBED))
    with SimulatedDevice() as device:
        torch.cuda.init()
        x = images.finish(images.load(np.zeros(96, int), np.random.default_rng(0)), GPU)
        counts = copy.copy(device.counts)
        x = x.cpu()

    assert counts.operators <= 60
    assert (counts.uploads, counts.pageable, counts.waits) == (2, 0, 0)
    torch.testing.assert_close(x, batch(images, [0] * 96, 0))


def test_a_large_batch_is_the_same_in_several_passes(tmp_path, monkeypatch):
    images = one_image(tmp_path, photograph(60, 84), Transform(32, None, DOMAINBED))
    whole = batch(images, [0] * 10, 0)
    monkeypatch.setattr("oodbench.data.images.inputs._PIXELS_PER_PASS", {"cpu": 3 * 32**2})

    torch.testing.assert_close(batch(images, [0] * 10, 0), whole)


def test_the_next_batches_are_read_while_a_step_runs(tmp_path, monkeypatch):
    images = one_image(tmp_path, photograph(24, 24), Transform(8, None, DOMAINBED))
    load, stepping, read = images.load, threading.Event(), threading.Semaphore(0)

    def gated(index, rng):
        step = rng.bit_generator.seed_seq.entropy[-1]
        assert step == 0 or stepping.wait(30)
        loaded = load(index, rng)
        read.release()
        return loaded

    monkeypatch.setattr(images, "load", gated)
    batches = Sampler(Rows.of(images, [0]), Train(), True, 0).batches(range(9), torch.device("cpu"))
    next(batches)
    stepping.set()

    assert all(read.acquire(timeout=30) for _ in range(3))


@pytest.mark.parametrize("cached", [False, True])
def test_train_augment_replaces_the_datasets_own(tmp_path, cached):
    grey = photograph(48, 60).convert("L").convert("RGB")
    own = one_image(tmp_path, grey.point(lambda v: 100 + v // 8), Transform(16, 20, IMAGENET))
    plain = batch(own, [0])

    def views(name):
        images = own.with_augmentation(name)
        if cached:
            images.preload()
        assert images.augments == (name != "none")
        assert torch.equal(batch(images, [0]), plain)
        return batch(images, [0] * 40, 0)

    same, mirrored = (
        (views("flip") - x).abs().amax((1, 2, 3)) < 1e-6 for x in (plain, plain.flip(3))
    )
    assert (views("none") == plain).all()
    assert (same ^ mirrored).all()
    assert 10 < same.sum() < 30
    assert len(views("crop").unique(dim=0)) > 30
    assert views("crop").max() < 132 / 255 < views("domainbed").max()  # only jitter brightens


@pytest.mark.parametrize("name", ["flip", "crop", "domainbed"])
@pytest.mark.parametrize("mode", ["L", "RGB"])
def test_images_in_memory_are_augmented_as_files_are(tmp_path, name, mode):
    picture = photograph(24, 24).convert(mode)
    files = one_image(tmp_path, picture, Transform(24)).with_augmentation(name)
    held = ImageArray(TF.pil_to_tensor(picture)[None]).with_augmentation(name)

    for seed in (0, None):
        expected = batch(files, [0] * 20, seed)[:, : len(mode)]
        torch.testing.assert_close(batch(held, [0] * 20, seed), expected)
