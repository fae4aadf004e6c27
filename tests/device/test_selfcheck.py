"""The checks that oodbench makes of a device, against devices with known faults."""

import pytest
import torch

from oodbench.cli.doctor import doctor
from oodbench.cluster.pool import DeviceFaultError, WorkerUnfitError
from oodbench.engine.hardware import Hardware
from oodbench.engine.worker import gpus
from oodbench.engine.worker.selfcheck import check_device, ensure_fit
from oodbench.util.errors import UserError

aten = torch.ops.aten
CUDA, CPU = torch.device("cuda", 0), torch.device("cpu")


@pytest.fixture(autouse=True)
def _unchecked():
    check_device.cache_clear()
    yield
    check_device.cache_clear()


def off_by_a_tenth(*operators):
    def distort(op, result):
        if op.overloadpacket in operators:
            for tensor in result:
                if tensor is not None:
                    tensor.mul_(1.1)
        return result

    return distort


@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
def test_a_sound_device_is_fit_and_the_check_draws_nothing(device, precision):
    before = torch.get_rng_state(), torch.cuda.get_rng_state()

    ensure_fit(Hardware(CUDA, precision))

    assert torch.equal(before[0], torch.get_rng_state())
    assert torch.equal(before[1], torch.cuda.get_rng_state())


def test_a_process_checks_its_device_once(simulated):
    ensure_fit(Hardware(CUDA, "bf16"))
    operators = simulated.counts.operators
    ensure_fit(Hardware(CUDA, "bf16"))

    assert simulated.counts.operators == operators > 0


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize(
    ("operator", "part"),
    [(aten.convolution_backward, "a convolution"), (aten.native_layer_norm_backward, "attention")],
)
def test_a_gradient_off_by_a_tenth_is_caught(simulated, monkeypatch, operator, part, precision):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "5")
    simulated.distort = off_by_a_tenth(operator)

    with pytest.raises(DeviceFaultError, match=f"GPU 5 of .* {part}.* off the CPU.*--device cpu"):
        ensure_fit(Hardware(CUDA, precision))


def test_a_device_that_gives_nan_is_caught(simulated):
    simulated.distort = lambda op, result: result * torch.nan if op is aten.mm.default else result

    with pytest.raises(DeviceFaultError, match="nan"):
        ensure_fit(Hardware(CUDA, "fp32"))


def test_an_unsupported_architecture_is_named(simulated):
    simulated.fails_after = 0
    simulated.fault = "no kernel image is available for execution on the device\nFor debugging"

    with pytest.raises(DeviceFaultError, match=r"architecture is sm_90, and torch .* built for"):
        ensure_fit(Hardware(CUDA, "fp32"))


def test_a_full_device_is_not_called_faulty_and_may_be_tried_again(simulated):
    simulated.largest = 0
    with pytest.raises(WorkerUnfitError, match="no memory free") as raised:
        ensure_fit(Hardware(CUDA, "fp32"))

    simulated.largest = 2**30
    ensure_fit(Hardware(CUDA, "fp32"))
    assert not isinstance(raised.value, DeviceFaultError)


def test_doctor_fails_on_a_faulty_device_and_still_proves_the_cpu(simulated, capsys):
    simulated.distort = off_by_a_tenth(aten.convolution_backward)

    with pytest.raises(UserError, match=r"failed on GPU 0 .*--device cpu"):
        doctor()

    cpu, device = capsys.readouterr().out.split("GPU 0")
    assert "fp32      ok" in cpu
    assert device.count("failed: training a convolution") == 3


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """A machine on which torch finds no GPU. Returns a function that plugs a card in."""

    def refuse():
        raise RuntimeError("The NVIDIA driver on your system is too old (found version 11040).")

    def plug_in(vendor="0x10de", driver="nouveau"):
        slot = tmp_path / "sys/bus/pci/devices/0000:01:00.0"
        slot.mkdir(parents=True)
        (slot / "vendor").write_text(f"{vendor}\n")
        (slot / "class").write_text("0x030200\n")
        (slot / "driver").symlink_to(tmp_path / driver)

    monkeypatch.setattr(gpus, "_ROOT", tmp_path)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.cuda, "init", refuse)
    monkeypatch.setattr(torch.backends.cuda, "is_built", lambda: True)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setenv("PATH", str(tmp_path))
    return plug_in


def test_an_old_driver_stops_the_run_unless_the_cpu_is_asked_for(machine):
    machine()

    with pytest.raises(UserError, match=r"driver on your system is too old.*--device cpu"):
        gpus.usable_gpus("auto")
    with pytest.raises(WorkerUnfitError, match="too old"):
        ensure_fit(Hardware(CPU, "fp32"), "auto")
    assert gpus.usable_gpus("cpu") == 0


def test_a_build_for_cpus_beside_a_card_is_named(machine, monkeypatch, tmp_path):
    (tmp_path / "dev").mkdir()
    (tmp_path / "dev/nvidia0").touch()
    monkeypatch.setattr(torch.backends.cuda, "is_built", lambda: False)

    with pytest.raises(UserError, match="a build for CPUs only"):
        gpus.usable_gpus("auto")


@pytest.mark.parametrize(
    ("card", "visible"),
    [({}, ""), ({}, "-1"), ({"vendor": "0x8086"}, None), ({"driver": "nvidia"}, None)],
    ids=["hidden", "hidden by -1", "another maker's", "withheld from a container"],
)
def test_a_card_that_is_not_on_offer_is_no_fault(machine, monkeypatch, card, visible):
    machine(**card)
    if visible is not None:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)

    assert gpus.usable_gpus("auto") == 0
    with pytest.raises(WorkerUnfitError, match=r"--device cuda needs a GPU.*--device cpu"):
        ensure_fit(Hardware(CPU, "fp32"), "cuda")
