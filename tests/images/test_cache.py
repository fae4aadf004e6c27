"""What is read from the cache is what was written, by the same code."""

import importlib.util
import shutil

import numpy as np
import pytest
import torch
from images.miniatures import batch, photograph

from oodbench.api import UserError
from oodbench.api.files import cached, read_cached
from oodbench.api.images import DOMAINBED, Images, Transform, frozen_features
from oodbench.api.text import Padding, Texts, Tokens
from oodbench.data import cache as caching
from oodbench.data import frozen

pytestmark = pytest.mark.usefixtures("cache")


@pytest.fixture
def images(tmp_path):
    for i in range(4):
        photograph(18 + 6 * i, 24, i).save(tmp_path / f"{i}.png")
    return Images(tmp_path, [f"{i}.png" for i in range(4)] * 70, Transform(8, None, DOMAINBED))


def each_file(change):
    def damage(cache):
        for path in filter(lambda path: path.is_file(), cache.glob("*/[!.]*")):
            change(path)

    return damage


def zero(path):
    with path.open("r+b") as file:
        file.write(bytes(path.stat().st_size // 2))


DAMAGE = {
    "zeroed": each_file(zero),
    "emptied": each_file(lambda path: path.write_bytes(b"")),
    "deleted": each_file(lambda path: path.unlink()),
    "purged": shutil.rmtree,
}


class Counting(torch.nn.Flatten):
    rows = 0

    def forward(self, x):
        Counting.rows += len(x)
        return super().forward(x)


@pytest.mark.parametrize("damage", DAMAGE)
@pytest.mark.parametrize("kind", ["pixels", "features", "tokens"])
def test_an_entry_damaged_during_a_run_is_made_again(images, cache, monkeypatch, kind, damage):
    monkeypatch.setattr(frozen, "_LARGEST_RESIDENT", 0)
    inputs = images
    if kind == "features":
        inputs = frozen_features(images, torch.nn.Flatten, "flat", 192)
    if kind == "tokens":
        texts = Texts(["one", "two", "three"])
        inputs = Tokens(texts, lambda rows: [list(row.encode()) for row in rows], "", Padding(0))

    def read():
        x = batch(inputs, [0, 2], seed=0)
        return x.passes[0][0] if kind == "tokens" else x

    inputs.preload()
    expected = read()
    DAMAGE[damage](cache)

    assert torch.equal(read(), expected)
    assert list(cache.glob(f"{kind}-*/"))


def test_damage_that_leaves_size_and_time_alone_is_found_by_the_next_process(monkeypatch):
    def build(folder):
        (folder / "x").write_bytes(b"right")

    (cached("x", build) / "x").write_bytes(b"wrong")
    monkeypatch.setattr(caching, "_checked", {})
    monkeypatch.setattr(caching, "_stamps", lambda folder, names: dict.fromkeys(names))

    assert (cached("x", build) / "x").read_bytes() == b"right"


@pytest.mark.parametrize("when", ["building", "reading"])
@pytest.mark.parametrize("whole", [True, False])
def test_a_purge_in_the_midst_of_work_is_survived(cache, when, whole):
    purges = [when]

    def purge(now):
        if now in purges:
            purges.clear()
            for path in [] if whole else list(cache.glob("*/*")):
                path.unlink()
            shutil.rmtree(cache if whole else cache / "nothing", ignore_errors=True)

    def build(folder):
        (folder / "x").write_text("right")
        purge("building")

    def read(folder):
        purge("reading")
        return (folder / "x").read_text()

    assert read_cached("x", build, read) == "right"


def test_an_entry_is_tied_to_the_code_that_wrote_it(tmp_path):
    def entry(word):
        path = tmp_path / "plugin.py"
        path.write_text(f"def build(folder): (folder / 'x').write_text({word!r})")
        spec = importlib.util.spec_from_file_location("plugin", path)
        spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
        caching._source_stamp.cache_clear()  # as in a new process
        return (cached("x", module.build) / "x").read_text()

    assert [entry("old"), entry("newer")] == ["old", "newer"]


def test_an_image_that_changed_since_its_check_is_not_cached_under_the_old_key(images, tmp_path):
    photograph(18, 24, 9).save(tmp_path / "0.png")

    with pytest.raises(UserError, match="has changed since"):
        images.preload()


@pytest.mark.parametrize("largest_resident", [0, 2**28])
def test_frozen_features_are_computed_once_and_only_when_read(
    images, cache, monkeypatch, largest_resident
):
    monkeypatch.setattr(frozen, "_LARGEST_RESIDENT", largest_resident)
    monkeypatch.setattr(Counting, "rows", 0)
    monkeypatch.setattr(images, "order", lambda index: np.roll(np.arange(len(index)), 3))
    first, second = (frozen_features(images, Counting, "flat", 192) for _ in range(2))

    assert (len(first), first.row_size, first.augments) == (280, 192, False)
    assert batch(first.stand_in(), [5, 6]).shape == (2, 192)
    assert np.array_equal(first.row_keys(np.arange(4)), images.row_keys(np.arange(4)))
    assert Counting.rows == 0
    first.preload()
    assert torch.equal(batch(second, [278, 1, 3]), batch(images, [278, 1, 3]).flatten(1))
    assert Counting.rows == 280
    assert len(list(cache.glob("features-*/"))) == 1


def test_every_seed_and_held_out_domain_shares_one_copy_of_the_features(images, cache):
    first, second = (frozen_features(images, Counting, "flat", 192) for _ in range(2))
    first.preload()
    shutil.rmtree(cache)

    assert torch.equal(batch(second, [3]), batch(first, [3]))
    assert not cache.exists()


def test_interrupted_features_go_on_from_the_last_whole_part(images, monkeypatch):
    class Interrupted(Counting):
        def forward(self, x):
            if Counting.rows == 200 and stops.pop():
                raise KeyboardInterrupt
            return super().forward(x)

    stops = [False, True]
    monkeypatch.setattr(Counting, "rows", 0)
    with pytest.raises(KeyboardInterrupt):
        frozen_features(images, Interrupted, "flat", 192).preload()
    frozen_features(images, Interrupted, "flat", 192).preload()

    assert Counting.rows == 200 + (280 - 128)


def test_features_are_fp32_and_a_gpus_are_kept_apart_from_a_cpus(images, cache):
    from device.simulated import SimulatedDevice

    def backbone():
        return torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(192, 4))

    with torch.autocast("cpu", torch.bfloat16):
        features = batch(frozen_features(images, backbone, "linear", 4), [0])
    with SimulatedDevice():
        kept_off_the_gpu = frozen_features(images, backbone, "linear", 4)
        kept_off_the_gpu.compute_on(torch.device("cpu"))
        kept_off_the_gpu.preload()
        assert len(list(cache.glob("features-*/"))) == 1
        frozen_features(images, backbone, "linear", 4).preload()

    exact = frozen.fixed_backbone(backbone)(batch(images, [0]))
    torch.testing.assert_close(features, exact)
    assert len(list(cache.glob("features-*/"))) == 2
