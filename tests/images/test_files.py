"""Reading image files, and the cache of their pixels."""

import os
import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest
import torch
from images.miniatures import batch, photograph, write_folders, write_image
from PIL import Image

from oodbench.api import UserError
from oodbench.api.images import DOMAINBED, IMAGENET, Images, Transform, list_classes
from oodbench.builtin.datasets.image_folder import ImageFolder

pytestmark = pytest.mark.usefixtures("cache")


@pytest.fixture
def names(tmp_path):
    for i, shape in enumerate([(30, 30), (12, 90), (120, 66), (18, 24)]):
        photograph(*shape, i).save(tmp_path / f"{i}.png")
    return [f"{i}.png" for i in range(4)]


def splits_of(folder):
    return list(ImageFolder(path=folder, image_size=8).prepare(folder, 0))


@pytest.mark.parametrize(
    ("name", "mode", "colour", "rgb"),
    [
        ("grey.png", "L", 100, (100, 100, 100)),
        ("grey.JPG", "L", 100, (100, 100, 100)),
        ("alpha.png", "LA", (100, 255), (100, 100, 100)),
        ("bits.bmp", "1", 1, (255, 255, 255)),
        ("palette.png", "P", (200, 100, 50), (200, 100, 50)),
        ("alpha.PNG", "RGBA", (200, 100, 50, 255), (200, 100, 50)),
        ("print.jpeg", "CMYK", (55, 155, 205, 0), (200, 100, 50)),
    ],
)
def test_every_colour_mode_loads_as_rgb(tmp_path, name, mode, colour, rgb):
    Image.new(mode, (9, 7), colour).save(tmp_path / name)

    x = batch(Images(tmp_path, [name], Transform(8)), [0])

    assert (255 * x[0, :, 4, 4]).tolist() == pytest.approx(rgb, abs=2)


def test_a_truncated_jpeg_keeps_the_rows_that_it_has(tmp_path):
    photograph(96, 96).save(whole := tmp_path / "whole.jpg")
    (tmp_path / "half.jpg").write_bytes(whole.read_bytes()[: whole.stat().st_size // 2])

    whole, half = batch(Images(tmp_path, ["whole.jpg", "half.jpg"], Transform(96)), [0, 1])

    assert torch.equal(whole[:, :16], half[:, :16])
    assert not torch.equal(whole, half)


@pytest.mark.parametrize(("upright", "top"), [(True, 1.0), (False, 0.0)])
def test_a_photograph_is_turned_upright_unless_the_protocol_does_not(tmp_path, upright, top):
    picture, exif = Image.new("L", (8, 8)), Image.Exif()
    picture.paste(255, (0, 4, 8, 8))
    exif[0x0112] = 3  # upside down
    picture.save(tmp_path / "x.png", exif=exif)

    assert batch(Images(tmp_path, ["x.png"], Transform(8, upright=upright)), [0])[0, 0, 0, 0] == top


def test_unreadable_images_are_all_named_with_their_causes(tmp_path, names):
    (tmp_path / "empty.jpg").touch()
    (tmp_path / "page.jpg").write_text("<html>Not found</html>")

    with pytest.raises(UserError, match="3 of 7") as error:
        Images(tmp_path, [*names, "empty.jpg", "page.jpg", "gone.jpg"], Transform(8))

    for line in ("empty.jpg: an empty file", "page.jpg: not an image", "gone.jpg: No such file"):
        assert line in str(error.value)


def test_hidden_files_and_folders_are_no_images_classes_or_domains(tmp_path):
    root = write_folders(tmp_path / "own")
    clean = splits_of(root)
    for junk in ("a/dark/._0.jpg", "a/dark/Thumbs.db", "a/.DS_Store", "notes.txt"):
        (root / junk).write_text("junk")
    for folder in (".git/x", "__MACOSX/a", "a/.ipynb_checkpoints", "a/dark/.thumbnails"):
        write_image(root / folder / "0.jpg")

    for before, after in zip(clean, splits_of(root), strict=True):
        assert before.rows.columns["name"].tolist() == after.rows.columns["name"].tolist()
        assert before.rows.targets.tolist() == after.rows.targets.tolist()


def test_a_link_to_its_own_folder_does_not_repeat_images(tmp_path):
    root = write_folders(tmp_path / "own")
    (root / "a/dark/again").symlink_to(root / "a/dark")

    with pytest.raises(UserError, match="again links to a folder that holds it"):
        list_classes(root, "a", ["dark"])


def test_a_folder_that_cannot_be_listed_does_not_pass_for_an_empty_one(tmp_path, monkeypatch):
    root, scandir = write_folders(tmp_path / "own"), os.scandir

    def deny_one(path):
        if str(path).endswith("dark"):
            raise PermissionError(path)
        return scandir(path)

    monkeypatch.setattr(os, "scandir", deny_one)
    with pytest.raises(PermissionError, match="dark"):
        list_classes(root, "a", ["dark", "light"])


def test_the_fingerprint_follows_content_and_not_place_or_time(tmp_path):
    root = write_folders(tmp_path / "own")

    def fingerprint(folder):
        return splits_of(folder)[0].rows.inputs.fingerprint

    first = fingerprint(root)
    moved = shutil.copytree(root, tmp_path / "moved", copy_function=shutil.copyfile)
    assert fingerprint(moved) == first
    write_image(moved / "a/dark/0.jpg", 99)
    (root / "b/light/3.jpg").unlink()
    assert len({first, fingerprint(moved), fingerprint(root)}) == 3


@pytest.mark.parametrize("augment", [None, DOMAINBED, IMAGENET])
@pytest.mark.parametrize("seed", [None, 3])
def test_batches_are_the_same_cached_or_not_on_any_threads(tmp_path, names, augment, seed):
    images, index = Images(tmp_path, names, Transform(16, None, augment)), [3, 1, 1, 0, 2] * 9
    streamed = batch(images, index, seed)
    images.preload()
    torch.set_num_threads(2)
    try:
        assert torch.equal(batch(images, index, seed), streamed)
    finally:
        torch.set_num_threads(1)


def test_cached_images_are_not_decoded_again(tmp_path, names, monkeypatch):
    Images(tmp_path, names, Transform(16, None, DOMAINBED)).preload()
    monkeypatch.setattr(Image, "open", None)

    images = Images(tmp_path, names, Transform(16, None, DOMAINBED))
    images.preload()

    assert batch(images, [0, 1], 0).shape == batch(images, [0, 1]).shape == (2, 3, 16, 16)


def test_a_set_too_big_for_the_cache_is_not_written_to_it(tmp_path, names, cache, monkeypatch):
    monkeypatch.setenv("OODBENCH_CACHE_GB", "1e-6")
    Images(tmp_path, names, Transform(16)).preload()

    assert not list(cache.glob("pixels-*"))


def test_an_interrupted_preparation_leaves_no_cache_and_two_at_once_leave_one(
    tmp_path, names, cache, monkeypatch
):
    first, second = (Images(tmp_path, names, Transform(16)) for _ in range(2))
    expected, opened, real = batch(first, range(4)), [], Image.open

    def interrupt_the_third(file, **how):
        opened.append(file)
        if len(opened) == 3:
            raise KeyboardInterrupt
        return real(file, **how)

    monkeypatch.setattr(Image, "open", interrupt_the_third)
    with pytest.raises(KeyboardInterrupt):
        first.preload()
    assert not list(cache.glob("pixels-*/"))
    with ThreadPoolExecutor(2) as workers:
        list(workers.map(Images.preload, [first, second]))

    assert torch.equal(batch(first, range(4)), expected)
    assert torch.equal(batch(second, range(4)), expected)
    assert len(opened) == 3 + 4


def test_reading_the_whole_cache_does_not_keep_it_in_memory(tmp_path, names):
    images = Images(tmp_path, names * 200, Transform(224))  # 120 MB
    images.preload()
    batch(images, range(8))
    before = psutil.Process(os.getpid()).memory_info().rss

    for index in np.arange(800).reshape(-1, 8):
        images.load(index, None)

    assert psutil.Process(os.getpid()).memory_info().rss - before < 30e6


def test_augmented_validation_is_fixed_for_each_image(tmp_path, names):
    plain = Images(tmp_path, names, Transform(16, None, DOMAINBED))
    augmented = plain.augmented()

    assert (batch(augmented, [0, 1, 2])[2] - batch(augmented, [2])[0]).abs().max() < 1e-5
    assert (batch(augmented, [2]) - batch(plain, [2])).abs().max() > 0.1
    assert augmented.fingerprint != plain.fingerprint
