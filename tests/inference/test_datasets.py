"""CMNIST and CBMNIST."""

import pickle
import shutil
import tarfile
from dataclasses import replace

import numpy as np
import pytest
from harness import run_spec

from oodbench.api import Rows, UserError
from oodbench.builtin.datasets.mnist import cifar
from oodbench.builtin.datasets.mnist.cbmnist import CBMNIST
from oodbench.builtin.datasets.mnist.cmnist import CMNIST
from oodbench.store import query

USUAL = np.array([8, 7, 5, 4, 0, 9, 1, 6, 3, 2])
ALTERNATE = np.array([5, 8, 3, 2, 4, 1, 7, 9, 6, 0])
AT_TEST = np.array([4, 9, 6, 1, 2, 0, 8, 7, 5, 3])


def part(dataset, raw, role="train", seed=0):
    return Rows.concat([split.rows for split in dataset.prepare(raw, seed) if split.role == role])


def pixels(rows):
    return rows.inputs.values.numpy()[rows.index]


def backgrounds(rows):
    """Read each background's number off a corner, whose red is 0.8 × 25 × that number."""
    return pixels(rows)[:, 0, 0, 0] // 20


def test_cmnist_has_the_published_sizes_and_correlations(real_data):
    raw = real_data("MNIST").parent
    train, test = part(CMNIST(), raw), part(CMNIST(), raw, "test")

    assert pixels(test).shape == (10_000, 2, 14, 14)
    assert np.bincount(train.env).tolist() == [25_000, 25_000]
    for rows, agreement in (
        (train[train.env == 0], 0.8),
        (train[train.env == 1], 0.9),
        (test, 0.1),
    ):
        colours = pixels(rows).sum((2, 3)).argmax(1)
        assert (colours == rows.targets).mean() == pytest.approx(agreement, abs=0.01)
    assert train.columns["shuffled_by_digit"].mean() == pytest.approx(0.325, abs=0.01)


def test_the_grayscale_oracle_sees_the_same_images_and_labels_without_colour(raw):
    coloured, gray = part(CMNIST(), raw), part(CMNIST(grayscale=True), raw)

    assert np.array_equal(pixels(coloured).sum(1, keepdims=True), pixels(gray))
    assert np.array_equal(coloured.targets, gray.targets)


@pytest.mark.parametrize(("variant", "rate"), [("I", 0.015), ("II", 0.015), ("III", 0.15)])
def test_cbmnist_never_shows_a_digits_test_background_in_training(raw, variant, rate):
    train, test = (part(CBMNIST(variant=variant), raw, role) for role in ("train", "test"))
    shuffled, seen = train.columns["shuffled"], backgrounds(train)

    assert np.array_equal(backgrounds(test), AT_TEST[test.targets])
    assert np.array_equal(seen != USUAL[train.targets], shuffled)
    assert (seen != AT_TEST[train.targets]).all()
    assert (seen == ALTERNATE[train.targets])[shuffled].all() == (variant == "II")
    assert shuffled.mean() == pytest.approx(rate, abs=3 * (rate / 1000) ** 0.5)


def test_a_digit_is_added_to_a_dimmed_background_and_stops_at_white(raw):
    ink = np.zeros((1, 28, 28), np.uint8)
    ink[0, 0, 0] = 200

    # A 1 in the test set lies on background 9, whose colour is (225, 25, 0).
    rows = CBMNIST().paint(raw, ink, np.array([1]), np.array([2]), np.random.default_rng(0))

    assert pixels(rows)[0, :, 0, 0].tolist() == [180, 20, 0]
    assert pixels(rows)[0, :, 2, 2].tolist() == [255, 220, 200]


def test_grouping_b_moves_the_shuffled_images_and_changes_none(raw):
    a, b = (part(CBMNIST(variant="III", grouping=g, resolution=16), raw) for g in "AB")

    assert a.inputs.fingerprint == b.inputs.fingerprint
    assert sorted(a.index) == sorted(b.index)
    assert np.array_equal(b.env, b.columns["shuffled"])


def test_a_search_validates_on_rows_that_it_neither_trains_nor_tests_on(raw, tmp_path):
    spec = 'datasets = [{ name = "cmnist", train = { steps = 2 }, model = { width = 4 } }]\n'
    sizes = "SELECT role, sum(size)::INT AS n FROM splits GROUP BY role"
    fixed = run_spec(tmp_path / "fixed", spec + 'search = { name = "none" }', data=raw)
    searched = run_spec(tmp_path / "s", spec + 'search = { name = "random", trials = 1 }', data=raw)
    roles = [part(CMNIST(validation=0.2), raw, role) for role in ("train", "val", "test")]

    assert dict(query(fixed, sizes).to_numpy()) == {"train": 1000, "test": 200}
    assert dict(query(searched, sizes).to_numpy()) == {"train": 800, "val": 200, "test": 200}
    assert len({name for rows in roles for name in rows.columns["name"]}) == 1200


def write_batch(folder, content=None):
    """Write CIFAR's first batch, where image i is filled with i and has class (i + 3) % 10."""
    data = np.arange(20, dtype=np.uint8).repeat(3072).reshape(20, 3072)
    batch = {b"data": data, b"labels": [(i + 3) % 10 for i in range(20)]}
    (folder / cifar.BATCH).parent.mkdir(parents=True)
    (folder / cifar.BATCH).write_bytes(pickle.dumps(content or batch, protocol=2))
    return folder


def test_cifar_gives_the_same_backgrounds_unpacked_or_from_its_archive(raw, tmp_path):
    unpacked, packed = write_batch(tmp_path / "unpacked"), tmp_path / "packed"
    with tarfile.open(tmp_path / "cifar.tar.gz", "w:gz") as archive:
        archive.add(unpacked / cifar.BATCH, str(cifar.BATCH))
    replace(cifar.BACKGROUNDS, files=()).get(packed, [str(tmp_path / "cifar.tar.gz")])
    for folder in (unpacked, packed):
        shutil.copytree(raw / "MNIST", folder / "MNIST")
        CBMNIST().fetch(folder)

    assert cifar.read_batch(unpacked / cifar.BATCH)[:, 0, 0, 0].tolist() == [7, 8, 9, *range(7)]
    assert np.array_equal(pixels(part(CBMNIST(), unpacked)), pixels(part(CBMNIST(), packed)))


def test_a_cifar_batch_that_holds_other_objects_is_refused(tmp_path):
    write_batch(tmp_path, {b"data": tmp_path})

    with pytest.raises(UserError, match="asks for pathlib"):
        cifar.read_batch(tmp_path / cifar.BATCH)


def test_a_folder_of_backgrounds_must_hold_ten_readable_images(raw, tmp_path):
    folder = shutil.copytree(raw / "cifar10-backgrounds", tmp_path / "own")
    (folder / "3.png").write_text("not an image")
    with pytest.raises(UserError, match=r"3\.png cannot be read"):
        part(CBMNIST(backgrounds=folder), raw)

    (folder / "3.png").unlink()
    with pytest.raises(UserError, match="exactly ten background images, not 9"):
        part(CBMNIST(backgrounds=folder), raw)
