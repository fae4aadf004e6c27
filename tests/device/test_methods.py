"""Every registered algorithm and optimizer, within a budget for each step."""

import pytest
from device.steps import assert_within, metered
from device.trials import DIGITS, assert_resumed, finished, interrupted, registered

from oodbench.plugin import registry

UPLOADS = 8
# A step of a one-layer MLP on three environments. Any other method gets `USUAL`.
OPERATORS = {"erm": 60, "irm": 130, "sgd": 60, "adam": 60}
# These take second derivatives, train four more networks, or solve a problem within each step.
OPERATORS |= {"iga": 450, "adrmx": 350, "transfer": 500, "trm": 750}
USUAL = 300
# Methods that do not apply to an MLP.
DATASETS = {"mixstyle": DIGITS | {"model": {"name": "convnet", "width": 8}}}
METHODS = [(kind, name) for kind in ("algorithm", "optimizer") for name in registered(kind)]


def run_within_budget(device, folder, kind, name, precision):
    with metered(device) as steps:
        outcome = finished(folder, DATASETS.get(name, DIGITS), precision=precision, **{kind: name})
    assert outcome.result.precision == precision
    assert_within(steps, OPERATORS.get(name, USUAL), UPLOADS)
    return outcome


@pytest.mark.parametrize(("kind", "name"), METHODS)
def test_a_method_trains_and_resumes_in_bf16(device, tmp_path, kind, name):
    dataset = DATASETS.get(name, DIGITS)
    expected = run_within_budget(device, tmp_path / "whole", kind, name, "bf16")

    interrupted(tmp_path, dataset, precision="bf16", **{kind: name})

    assert_resumed(device, finished(tmp_path, dataset, precision="bf16", **{kind: name}), expected)


@pytest.mark.parametrize(("kind", "name"), METHODS)
def test_a_method_trains_in_fp16(device, tmp_path, kind, name):
    if kind == "optimizer" and registry.build(kind, {"name": name}).needs_closure:
        pytest.skip("fp16 is refused for an optimizer that takes several gradients")

    run_within_budget(device, tmp_path, kind, name, "fp16")


@pytest.mark.parametrize(
    "train",
    [
        {"clip": 1.0, "l2": 0.01, "schedule": "cosine", "warmup": 2},
        {"head_lr": 2.0, "layer_decay": 0.5},
        {"average": "ema"},
        {"average": "swad"},
        {"micro_batch": 5},
        {"micro_batch": 5, "algorithm": "coral"},
        {"batch_size": "full"},
        {"precision": "fp16"},
    ],
    ids=str,
)
def test_a_training_setting_waits_for_nothing_and_resumes(device, tmp_path, train):
    with metered(device) as steps:
        expected = finished(tmp_path / "whole", **train)
    interrupted(tmp_path, **train)

    assert_within(steps, USUAL, UPLOADS)
    assert_resumed(device, finished(tmp_path, **train), expected)
