"""Every built-in conforms, without a warning. Those that read files are given miniatures."""

import gzip

import numpy as np
import pandas as pd
import pytest
from images import miniatures as pictures
from text import miniatures as texts

from oodbench.plugin import registry
from oodbench.testing import check, exercises

SMALL = {"image_size": 32}
QUICK = {"solver_steps": 50}


def mnist(raw):
    """Write digits that are each one bright row."""
    digits = np.random.default_rng(0).integers(10, size=900).astype(np.uint8)
    images = np.zeros((len(digits), 28, 28), np.uint8)
    images[np.arange(len(digits)), 4 + 2 * digits, 4:24] = 255
    images += np.random.default_rng(1).integers(20, size=images.shape, dtype=np.uint8) * (
        images == 0
    )
    (folder := raw / "MNIST" / "raw").mkdir(parents=True)
    for part, rows in {"train": slice(720), "t10k": slice(720, None)}.items():
        for name, values in {"images-idx3": images[rows], "labels-idx1": digits[rows]}.items():
            header = np.array([2048 + values.ndim, *values.shape], ">u4").tobytes()
            (folder / f"{part}-{name}-ubyte.gz").write_bytes(
                gzip.compress(header + values.tobytes())
            )


def cbmnist(raw):
    mnist(raw)
    for number in range(10):
        pictures.write_image(raw / "scenes" / f"{number}.png", 20 * number, (32, 32))
    return {"backgrounds": str(raw / "scenes")}


def table(raw, **settings):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(rng.normal(size=(900, 2)), columns=["a", "b"])
    frame["label"] = (frame.a > 0).astype(int)
    frame["note"] = [f"{['low', 'high'][label]} item {i}" for i, label in enumerate(frame.label)]
    frame["site"] = rng.choice(["north", "south", "east"], len(frame))
    frame["part"] = rng.choice(["train", "val", "test"], len(frame), p=[0.6, 0.2, 0.2])
    frame.to_csv(raw / "rows.csv", index=False)
    return {"path": str(raw / "rows.csv"), "inputs": ["a", "b"], "target": "label"} | settings


def timm(raw):
    pictures.write_tiny_resnet(raw / "resnet")
    return {"arch": str(raw / "resnet")}


def transformers(raw):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(texts, "WORDS", [word for words in exercises.WORDS for word in words])
        return {"arch": str(texts.save_model(raw / "bert"))}


def written_by(write, *args, **settings):
    def prepare(raw):
        write(raw, *args)
        return settings

    return prepare


SETUPS = {
    **{name: written_by(pictures.write_benchmark, name, **SMALL) for name in pictures.BENCHMARKS},
    **dict.fromkeys(["rotated-mnist", "colored-mnist", "cmnist"], written_by(mnist)),
    "cbmnist": cbmnist,
    "backgrounds": written_by(pictures.write_backgrounds, **SMALL),
    "waterbirds": written_by(pictures.write_waterbirds, **SMALL),
    "camelyon17": written_by(pictures.write_camelyon17, **SMALL),
    "amazon": written_by(texts.amazon),
    "civilcomments": written_by(texts.civilcomments),
    "image-folder": lambda raw: {"path": str(pictures.write_folders(raw / "mine")), **SMALL},
    "table": lambda raw: table(raw, domain="site", groups=["site", "label"]),
    "timm": timm,
    "transformers": transformers,
    "convnet": lambda raw: {"width": 8},
    "dfr": lambda raw: {"draws": 4},
    "eiil": lambda raw: QUICK,
    "reiil": lambda raw: QUICK | {"rounds": 1},
    "rei-werm": lambda raw: QUICK | {"rounds": 1},
}
BUILT_IN = [
    entry.name
    for kind in registry.KINDS
    for entry in registry.catalogue().entries[kind].values()
    if entry.package == "oodbench"
]


def complaints(name, settings, raw):
    return [str(finding) for finding in check(name, settings, raw) if finding.status != "pass"]


@pytest.mark.parametrize("name", BUILT_IN)
def test_the_built_in_conforms(name, tmp_path):
    settings = SETUPS[name](tmp_path) if name in SETUPS else {}

    assert complaints(name, settings, tmp_path) == []


@pytest.mark.parametrize(
    "settings",
    [
        {"inputs": "note", "domain": "site"},
        {"inputs": ["label", "b"], "target": "a", "split": "part", "groups": "site"},
    ],
    ids=["text", "regression with a fixed split"],
)
def test_a_table_conforms_although_some_settings_do_not_apply_to_it(settings, tmp_path):
    assert complaints("table", table(tmp_path, **settings), tmp_path) == []
