"""Every family of models, with the data that it reads, within a budget for each step."""

import pytest
from device.steps import assert_within, metered
from device.trials import DIGITS, assert_resumed, interrupted, run, trial
from images import miniatures as images
from text import miniatures as texts

from oodbench.plugin import registry

PACS = {"name": "pacs", "test": "sketch", "image_size": 32}
AMAZON = {"name": "amazon"}
# The dataset, the model, and a step's budget of operators and uploads.
FAMILIES = {
    "linear": (DIGITS, {"name": "linear"}, 45, 4),
    "mlp": (DIGITS, DIGITS["model"], 60, 4),
    "convnet": (DIGITS, {"name": "convnet", "width": 8}, 100, 4),
    "resnet": (PACS, {"name": "timm", "arch": "resnet"}, 650, 40),
    "frozen resnet": (PACS, {"name": "timm", "arch": "resnet", "frozen": True}, 45, 4),
    "bert": (AMAZON, {"name": "transformers", "arch": "bert"}, 300, 8),
    "frozen bert": (AMAZON, {"name": "transformers", "arch": "bert", "frozen": True}, 45, 4),
}


@pytest.fixture(scope="module")
def raw(tmp_path_factory):
    raw = tmp_path_factory.mktemp("raw")
    images.write_benchmark(raw, "pacs")
    images.write_tiny_resnet(raw / "resnet")
    texts.amazon(raw, users=12)
    texts.save_model(raw / "bert")
    return raw


def dataset_of(family, raw):
    dataset, model, *_ = FAMILIES[family]
    return dataset | {"model": model | {k: str(raw / v) for k, v in model.items() if k == "arch"}}


def test_every_built_in_model_is_in_a_family():
    entries = registry.catalogue().entries["model"].values()
    tested = {model["name"] for _, model, *_ in FAMILIES.values()}

    assert {entry.name for entry in entries if entry.package == "oodbench"} == tested


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
@pytest.mark.parametrize("family", FAMILIES)
def test_a_model_trains_within_its_budget(raw, device, tmp_path, family, precision):
    with metered(device) as steps:
        study = run(tmp_path, dataset_of(family, raw), data=raw, precision=precision)

    assert (trial(study).status, trial(study).precision) == ("done", precision)
    assert_within(steps, *FAMILIES[family][2:])


@pytest.mark.parametrize("family", ["resnet", "bert"])
def test_a_model_resumes(raw, device, tmp_path, family):
    dataset = dataset_of(family, raw)
    expected = run(tmp_path / "whole", dataset, data=raw)

    interrupted(tmp_path, dataset, data=raw)

    assert_resumed(device, run(tmp_path, dataset, data=raw), expected)
