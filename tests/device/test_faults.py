"""Trials on a device that runs out of memory or fails, and mistakes that only a device shows."""

import pytest
import torch
from device.steps import assert_within, before_step, metered
from device.trials import DIGITS, assert_resumed, finished, interrupted, run

from oodbench.api import Risk
from oodbench.cluster.pool import DeviceFaultError
from oodbench.engine.hardware import Hardware
from oodbench.engine.worker.selfcheck import check_device, ensure_fit
from oodbench.engine.workload import forget_workloads

# Its first layer gives 2 kB a row, so 2 MB a batch. The dataset takes under 0.5 MB.
CONVNET = DIGITS | {"model": {"name": "convnet", "width": 8}}
LARGE_BATCH = {"batch_size": 1024, "steps": 4, "precision": "fp32"}
ROOM_FOR_300_ROWS = 2048 * 300


@pytest.fixture
def checked(simulated):
    """The simulated device, past the self-check, so that a fault comes in a trial."""
    for precision in ("fp32", "bf16"):
        ensure_fit(Hardware(torch.device("cuda", 0), precision))
    return simulated


@pytest.mark.parametrize("algorithm", ["erm", "vrex"])
def test_a_batch_that_does_not_fit_is_split_with_the_same_result(checked, tmp_path, algorithm):
    expected = finished(tmp_path / "roomy", CONVNET, algorithm=algorithm, **LARGE_BATCH)
    checked.largest = ROOM_FOR_300_ROWS

    outcome = finished(tmp_path, CONVNET, algorithm=algorithm, **LARGE_BATCH)

    assert outcome.result.micro_batch == 256
    assert outcome.losses == pytest.approx(expected.losses, rel=1e-4)


def test_the_smaller_pass_is_kept_on_resume(checked, tmp_path):
    checked.largest = ROOM_FOR_300_ROWS
    expected = finished(tmp_path / "whole", CONVNET, **LARGE_BATCH)
    interrupted(tmp_path, CONVNET, **LARGE_BATCH)
    checked.largest = 2**30

    resumed = finished(tmp_path, CONVNET, **LARGE_BATCH)

    assert resumed.result.micro_batch == 256
    assert resumed.losses == pytest.approx(expected.losses, rel=1e-5)


@pytest.mark.parametrize("largest", [100, 20_000], ids=["the weights", "the data"])
def test_what_cannot_fit_fails_with_advice_and_no_traceback(checked, tmp_path, largest):
    forget_workloads()  # or the data may be on the device already
    checked.largest = largest

    error = run(tmp_path, CONVNET, **LARGE_BATCH).result.error

    assert error.startswith("Out of GPU memory")
    assert "train.batch_size" in error


def test_a_device_that_fails_in_a_trial_is_named_and_the_trial_resumes(checked, tmp_path):
    def fail():
        checked.fails_after = 0

    expected = finished(tmp_path / "whole")
    with before_step(3, fail), pytest.raises(DeviceFaultError, match=r"GPU 0 of .* ECC error"):
        finished(tmp_path, saving=True)
    checked.fails_after = float("inf")

    assert_resumed(checked, finished(tmp_path), expected)


def test_a_failed_assertion_on_the_device_is_the_trials_own_fault(checked, tmp_path):
    def fail():
        checked.fault, checked.fails_after = "device-side assert triggered", 0

    with before_step(3, fail):
        outcome = run(tmp_path)

    assert "device-side assert" in outcome.result.error


def test_no_trial_runs_on_a_device_that_computes_wrongly(simulated, tmp_path):
    check_device.cache_clear()
    simulated.distort = lambda op, result: (
        result * 1.1 if op is torch.ops.aten.mm.default else result
    )

    with pytest.raises(DeviceFaultError, match="failed its check"):
        finished(tmp_path)

    check_device.cache_clear()
    assert not list(tmp_path.glob("stages/*/*"))


def test_a_device_without_bf16_trains_in_fp16(simulated, tmp_path, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda including_emulation: False)

    assert finished(tmp_path).result.precision == "fp16"


def plant(monkeypatch, change):
    """Pass ERM's loss through `change`."""
    forward = Risk.forward
    monkeypatch.setattr(Risk, "forward", lambda *arguments: change(forward(*arguments)))


def test_a_tensor_left_on_the_cpu_is_caught(device, tmp_path, monkeypatch):
    plant(monkeypatch, lambda loss: (loss[None] * torch.ones(2)).mean())

    assert "on the same device" in run(tmp_path).result.error


def test_reading_a_value_in_the_step_is_caught(device, tmp_path, monkeypatch):
    plant(monkeypatch, lambda loss: loss / loss.item())
    with metered(device) as steps:
        finished(tmp_path)

    with pytest.raises(AssertionError, match="test_faults"):
        assert_within(steps, operators=1000, uploads=1000)


@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
def test_a_compiled_gradient_off_by_a_tenth_is_caught(device, tmp_path, monkeypatch, precision):
    def miscompiled(function, graphs):
        def wrong(*arguments):
            value = function(*arguments)
            return 1.1 * value - 0.1 * value.detach()

        return wrong

    expected = finished(tmp_path / "eager", optimizer="sgd", precision=precision)
    monkeypatch.setattr("oodbench.engine.fast.compiling._compiled", miscompiled)

    with pytest.warns(UserWarning, match="a gradient differs from the eager one"):
        outcome = finished(tmp_path, optimizer="sgd", precision=precision, compile=True)

    assert outcome.losses == expected.losses
