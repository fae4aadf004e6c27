"""Proving a device before it is trusted: a few steps on it, held against the CPU in float64."""

import copy
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import cache, partial

import torch
from torch import Tensor, nn

from oodbench.cluster.pool import DeviceFaultError, WorkerUnfitError
from oodbench.engine.fast.compiling import compiled
from oodbench.engine.hardware import Hardware
from oodbench.engine.worker.gpus import USE_THE_CPU, DeviceChoice, gpu_label, usable_gpus
from oodbench.util.errors import UserError

# About ten times what rounding alone gives; for fp32, what TF32's would.
_TOLERANCE = {"fp32": 0.005, "fp16": 0.01, "bf16": 0.05}
_STEPS, _ROWS, _CLASSES, _RATE = 3, 32, 8, 0.1
_LOSS_SCALE = 256.0  # keeps fp16's gradients from underflowing
# CUDA's words for errors that no program causes. An illegal access may be the trial's own doing.
_HARDWARE_ERRORS = (
    "uncorrectable",
    "unspecified launch failure",
    "unknown error",
    "busy or unavailable",
    "no kernel image",
)


@dataclass(frozen=True)
class Check:
    """How a device did in one precision."""

    difference: float | None
    """From the CPU: the largest relative one, in the losses or in how a parameter moved."""
    fault: str | None = None


def ensure_fit(hardware: Hardware, choice: DeviceChoice = "auto") -> None:
    """Raise `WorkerUnfitError` unless this worker may run a trial on this hardware."""
    try:
        if not hardware.is_gpu:
            usable_gpus(choice)  # the CPU is no silent stand-in for a GPU
        elif fault := check_device(hardware).fault:
            raise _device_fault(hardware.device, f"failed its check in {hardware.precision}", fault)
    except WorkerUnfitError:
        raise
    except UserError as error:
        raise WorkerUnfitError(str(error)) from None
    except torch.OutOfMemoryError:
        raise WorkerUnfitError(
            f"{gpu_label(hardware.device)} has no memory free for a worker. "
            "Stop what else runs on it, or run fewer --workers."
        ) from None


def raise_if_hardware_failed(error: Exception) -> None:
    """Raise `DeviceFaultError` for an error in a trial that is the GPU's, and not the trial's."""
    cause = _first_line(error)
    if cause.startswith("CUDA error") and any(words in cause for words in _HARDWARE_ERRORS):
        raise _device_fault(torch.device("cuda", 0), "failed in a trial", cause) from error


@cache
def check_device(hardware: Hardware, compile: bool = False) -> Check:
    """Train each kind of layer on the device. Running out of memory raises, and is not cached."""
    hardware.activate()
    worst = 0.0
    for name, (net, x, y, expected) in _references().items():
        try:
            net = copy.deepcopy(net).to(hardware.device, torch.float32)
            x, y = x.to(hardware.device, torch.float32), y.to(hardware.device)
            forward = partial(compiled(_forward, hardware.is_gpu), net) if compile else net
            found = _train(net, forward, x, y, hardware.autocast)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:  # drivers, cuDNN and compilers raise many kinds
            return Check(None, _explain(error, hardware))
        for ours, theirs in zip(found, expected, strict=True):
            difference = float((ours - theirs).norm() / theirs.norm())
            if not difference <= _TOLERANCE[hardware.precision]:
                return Check(difference, f"training {name} is {difference:.1%} off the CPU")
            worst = max(worst, difference)
    return Check(worst)


@cache
def _references() -> dict[str, tuple[nn.Sequential, Tensor, Tensor, list[Tensor]]]:
    """Return each network, its inputs and targets, and what training it should give."""
    references = {}
    with torch.random.fork_rng([]):
        torch.default_generator.manual_seed(0)
        for name, (features, shape) in _networks().items():
            net = nn.Sequential(features, nn.Flatten(), nn.Linear(512, _CLASSES)).double()
            x, y = torch.randn(_ROWS, *shape).double(), torch.randint(_CLASSES, (_ROWS,))
            twin = copy.deepcopy(net)
            references[name] = net, x, y, _train(twin, twin, x, y, nullcontext)
    return references


def _networks() -> dict[str, tuple[nn.Module, tuple[int, ...]]]:
    """Smooth activations, as a ReLU near 0 would turn rounding into a different gradient."""
    mlp = nn.Sequential(nn.Linear(64, 64), nn.GELU(), nn.Linear(64, 512), nn.GELU())
    convolution = nn.Sequential(
        nn.Conv2d(3, 16, 3, padding=1, bias=False),
        nn.BatchNorm2d(16),
        nn.GELU(),
        nn.Conv2d(16, 32, 3, stride=2, padding=1),
    ).to(memory_format=torch.channels_last)
    attention = nn.TransformerEncoderLayer(64, 2, 64, 0.0, "gelu", batch_first=True)
    return {
        "an MLP": (mlp, (64,)),
        "a convolution with BatchNorm": (convolution, (3, 8, 8)),
        "attention": (attention, (8, 64)),
    }


def _forward(net: nn.Module, x: Tensor) -> Tensor:
    return net(x)


def _train(
    net: nn.Module,
    forward: Callable[[Tensor], Tensor],
    x: Tensor,
    y: Tensor,
    autocast: Callable[[], AbstractContextManager[object]],
) -> list[Tensor]:
    """Return the steps' losses, and then how each parameter moved."""
    start = [parameter.detach().clone() for parameter in net.parameters()]
    optimizer = torch.optim.SGD(net.parameters(), _RATE / _LOSS_SCALE)
    losses = []
    for _ in range(_STEPS):
        with autocast():
            outputs = forward(x)
        loss = nn.functional.cross_entropy(outputs.to(x.dtype), y)
        optimizer.zero_grad()
        (loss * _LOSS_SCALE).backward()
        optimizer.step()
        losses.append(loss.detach())
    moves = [now.detach() - then for now, then in zip(net.parameters(), start, strict=True)]
    return [values.cpu().double() for values in (torch.stack(losses), *moves)]


def _explain(error: Exception, hardware: Hardware) -> str:
    cause = _first_line(error)
    if "no kernel image" not in cause:
        return cause
    major, minor = torch.cuda.get_device_capability(hardware.device)
    return (
        f"its architecture is sm_{major}{minor}, and torch {torch.__version__} was built for "
        f"{', '.join(torch.cuda.get_arch_list())}. Install a build that supports it"
    )


def _first_line(error: Exception) -> str:
    """CUDA's errors go on with advice on debugging."""
    return str(error).strip().partition("\n")[0] or type(error).__name__


def _device_fault(device: torch.device, when: str, cause: str) -> DeviceFaultError:
    return DeviceFaultError(f"{gpu_label(device)} {when}: {cause.rstrip('.')}. {USE_THE_CPU}")
