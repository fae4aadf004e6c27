"""Trials on a device that runs out of memory or fails, and mistakes that only a device shows."""

import pytest
import torch
from device.steps import assert_within, before_step, metered
from device.trials import DIGITS, assert_resumed, interrupted, run, trial

from oodbench.api import Risk
from oodbench.cluster.pool import DeviceFaultError
from oodbench.engine.hardware import Hardware
from oodbench.engine.worker.selfcheck import check_device, ensure_fit
from oodbench.store import query

# Each row's hidden layer takes 4 kB, and the largest weights, of the head, 40 kB.
WIDE = {"name": "blobs", "model": {"name": "mlp", "width": 1024, "depth": 1}}
LARGE_BATCH = {"batch_size": 64, "precision": "fp32"}


@pytest.fixture
def checked(simulated):
    """The simulated device, past the self-check, so that a fault comes in a trial."""
    for precision in ("fp32", "bf16"):
        ensure_fit(Hardware(torch.device("cuda", 0), precision))
    return simulated


def losses(study):
    return query(study, "FROM metrics WHERE metric = 'loss' ORDER BY ALL").value.tolist()


@pytest.mark.parametrize("algorithm", ["erm", "vrex"])
def test_a_batch_that_does_not_fit_is_split_with_the_same_result(checked, tmp_path, algorithm):
    dataset = DIGITS | {"model": {"name": "convnet", "width": 8}}  # 2 kB a row in its first layer
    settings = {"algorithm": algorithm, "batch_size": 1024, "steps": 3, "precision": "fp32"}
    expected = run(tmp_path / "roomy", dataset, **settings)
    checked.largest = 2048 * 300

    study = run(tmp_path, dataset, **settings)

    assert trial(study).micro_batch == 256
    assert losses(study) == pytest.approx(losses(expected), rel=1e-4)


def test_the_smaller_pass_is_kept_on_resume(checked, tmp_path):
    checked.largest = 4096 * 20
    expected = run(tmp_path / "whole", WIDE, **LARGE_BATCH)
    interrupted(tmp_path, WIDE, **LARGE_BATCH)
    checked.largest = 2**30

    assert_resumed(checked, run(tmp_path, WIDE, **LARGE_BATCH), expected)


@pytest.mark.parametrize("largest", [100, 4096 * 3], ids=["the data", "the weights"])
def test_what_cannot_fit_fails_with_advice_and_no_traceback(checked, tmp_path, largest):
    checked.largest = largest

    error = trial(run(tmp_path, WIDE, may_fail=True, **LARGE_BATCH)).error

    assert error.startswith("Out of GPU memory")
    assert "train.batch_size" in error


def test_a_device_that_fails_in_a_trial_is_named_and_the_trial_resumes(checked, tmp_path):
    def fail():
        checked.fails_after = 0

    expected = run(tmp_path / "whole")
    with before_step(3, fail), pytest.raises(DeviceFaultError, match=r"GPU 0 of .* ECC error"):
        run(tmp_path, saving=True)
    checked.fails_after = float("inf")

    assert_resumed(checked, run(tmp_path), expected)


def test_a_failed_assertion_on_the_device_is_the_trials_own_fault(checked, tmp_path):
    def fail():
        checked.fault, checked.fails_after = "device-side assert triggered", 0

    with before_step(3, fail):
        study = run(tmp_path, may_fail=True)

    assert "device-side assert" in trial(study).error


def test_no_trial_runs_on_a_device_that_computes_wrongly(simulated, tmp_path):
    check_device.cache_clear()
    simulated.distort = lambda op, result: (
        result * 1.1 if op is torch.ops.aten.mm.default else result
    )

    with pytest.raises(DeviceFaultError, match="failed its check"):
        run(tmp_path)

    check_device.cache_clear()
    assert not list(tmp_path.glob("study/stages/*/*"))


def test_a_device_without_bf16_trains_in_fp16(simulated, tmp_path, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda including_emulation: False)

    assert trial(run(tmp_path)).precision == "fp16"


def plant(monkeypatch, change):
    """Pass ERM's loss through `change`."""
    forward = Risk.forward
    monkeypatch.setattr(Risk, "forward", lambda *arguments: change(forward(*arguments)))


def test_a_tensor_left_on_the_cpu_is_caught(device, tmp_path, monkeypatch):
    plant(monkeypatch, lambda loss: (loss[None] * torch.ones(2)).mean())

    assert "on the same device" in trial(run(tmp_path, may_fail=True)).error


def test_reading_a_value_in_the_step_is_caught(device, tmp_path, monkeypatch):
    plant(monkeypatch, lambda loss: loss / loss.item())
    with metered(device) as steps:
        run(tmp_path)

    with pytest.raises(AssertionError, match="test_faults"):
        assert_within(steps, operators=1000, uploads=1000)


@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
def test_a_compiled_gradient_off_by_a_tenth_is_caught(device, tmp_path, monkeypatch, precision):
    def miscompiled(function, graphs):
        def wrong(*arguments):
            value = function(*arguments)
            return 1.1 * value - 0.1 * value.detach()

        return wrong

    expected = run(tmp_path / "eager", optimizer="sgd", precision=precision)
    monkeypatch.setattr("oodbench.engine.fast.compiling._compiled", miscompiled)

    with pytest.warns(UserWarning, match="a gradient differs from the eager one"):
        study = run(tmp_path, optimizer="sgd", precision=precision, compile=True)

    assert losses(study) == losses(expected)
