"""Every family of models, with the data that it reads, within a budget for each step."""

import pytest
import tomli_w
from device.steps import assert_within, metered
from device.trials import DIGITS, assert_resumed, finished, interrupted
from harness import run_spec
from images import miniatures as images
from text import miniatures as texts

from oodbench.cluster.pool import InlinePool
from oodbench.engine.workload import forget_workloads
from oodbench.plugin import registry
from oodbench.store import query

PACS = {"name": "pacs", "test": "sketch", "image_size": 32}
SMALL_PACS = PACS | {"image_size": 16}
TABLE = {"name": "table", "path": "rows.csv", "target": "y", "domain": "site", "test": "s0"}
AMAZON = {"name": "amazon"}
# The dataset, the model, and a step's budget of operators and uploads.
FAMILIES = {
    "linear": (DIGITS, {"name": "linear"}, 30, 2),
    "mlp": (DIGITS, DIGITS["model"], 50, 2),
    "tabular": (TABLE, {"name": "tabular", "width": 8}, 200, 4),
    "convnet": (DIGITS, {"name": "convnet", "width": 8}, 85, 2),
    "resnet": (PACS, {"name": "timm", "arch": "resnet"}, 400, 3),
    "frozen resnet": (PACS, {"name": "timm", "arch": "resnet", "frozen": True}, 30, 2),
    "vit": (SMALL_PACS, {"name": "transformers", "arch": "vit"}, 270, 3),
    "vit with lora": (SMALL_PACS, {"name": "transformers", "arch": "vit", "lora": 2}, 410, 3),
    "frozen clip": (SMALL_PACS, {"name": "transformers", "arch": "clip", "frozen": True}, 30, 2),
    "bert": (AMAZON, {"name": "transformers", "arch": "bert"}, 230, 4),
    "frozen bert": (AMAZON, {"name": "transformers", "arch": "bert", "frozen": True}, 40, 4),
}


@pytest.fixture(scope="module")
def raw(tmp_path_factory):
    raw = tmp_path_factory.mktemp("raw")
    images.write_benchmark(raw, "pacs")
    images.write_tiny_resnet(raw / "resnet")
    images.save_encoder(raw / "vit", "vit")
    images.save_encoder(raw / "clip", "clip")
    rows = [[i / 7, ["red", "blue", ""][i % 5 % 3], f"s{i % 3}", i % 2] for i in range(120)]
    texts.write_csv(raw / "rows.csv", [["size", "colour", "site", "y"], *rows])
    texts.amazon(raw, users=12)
    texts.save_model(raw / "bert")
    return raw


def located(entry, raw):
    return {k: str(raw / v) if k in ("path", "arch") else v for k, v in entry.items()}


def dataset_of(family, raw):
    dataset, model, *_ = FAMILIES[family]
    return located(dataset, raw) | {"model": located(model, raw)}


def test_every_built_in_model_is_in_a_family():
    entries = registry.catalogue().entries["model"].values()
    tested = {model["name"] for _, model, *_ in FAMILIES.values()}

    assert {entry.name for entry in entries if entry.package == "oodbench"} == tested


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
@pytest.mark.parametrize("family", FAMILIES)
def test_a_model_trains_within_its_budget(raw, device, tmp_path, family, precision):
    with metered(device) as steps:
        outcome = finished(tmp_path, dataset_of(family, raw), data=raw, precision=precision)

    assert outcome.result.precision == precision
    assert_within(steps, *FAMILIES[family][2:])
    assert not any(step.counts.pageable for step in steps)


@pytest.mark.parametrize("family", ["resnet", "bert"])
def test_a_model_resumes(raw, device, tmp_path, family):
    dataset = dataset_of(family, raw)
    expected = finished(tmp_path / "whole", dataset, data=raw)

    interrupted(tmp_path, dataset, data=raw)

    assert_resumed(device, finished(tmp_path, dataset, data=raw), expected)


def test_the_driver_leaves_the_device_to_its_workers(raw, simulated, tmp_path, monkeypatch):
    class Watching(InlinePool):
        def submit(self, function, job):
            before_any_trial.append(simulated.counts.operators)
            return super().submit(function, job)

    before_any_trial = []
    monkeypatch.setenv("OODBENCH_CACHE", str(tmp_path / "cache"))
    forget_workloads()
    dataset = dataset_of("frozen resnet", raw) | {"train": {"steps": 2}}
    spec = tomli_w.dumps({"search": {"name": "none"}, "datasets": [dataset]})

    study = run_spec(tmp_path, spec, data=raw, pool=Watching())

    assert before_any_trial == [0]
    assert list(query(study, "FROM trials").device) == ["Simulated device"]
