"""Which GPUs this machine offers, and why one that it has cannot be used."""

import os
import platform
import shutil
import warnings
from pathlib import Path
from typing import Literal

import torch

from oodbench.util.errors import UserError, one_line

DeviceChoice = Literal["auto", "cpu", "cuda"]
USE_THE_CPU = "To train on the CPU, pass --device cpu."

_ROOT = Path("/")
_NVIDIA, _DISPLAY_CLASS = "0x10de", "0x03"
_NO_DEVICES = ("", "-1", "NoDevFiles")  # the last is SLURM's


def usable_gpus(choice: DeviceChoice) -> int:
    """Return how many GPUs trials may run on, without starting a CUDA context.

    A GPU that is here and that torch cannot reach, or one asked for and absent, is an error.
    Whether a GPU also computes rightly is for the worker on it to find out.
    """
    if choice == "cpu":
        return 0
    with warnings.catch_warnings(action="ignore"):  # the cause is given below
        if torch.cuda.is_available():
            return torch.cuda.device_count()
    visible, host = os.environ.get("CUDA_VISIBLE_DEVICES"), platform.node()
    if visible not in _NO_DEVICES and _has_card():
        raise UserError(f"{host} has a GPU that cannot be used. {_why_unreachable()} {USE_THE_CPU}")
    if choice == "cuda":
        hidden = f' (CUDA_VISIBLE_DEVICES is "{visible}")' if visible in _NO_DEVICES else ""
        raise UserError(f"--device cuda needs a GPU, and {host} has none{hidden}. {USE_THE_CPU}")
    return 0


def gpu_label(device: torch.device) -> str:
    """Name a GPU by the number or UUID that CUDA_VISIBLE_DEVICES knows it by, and its host."""
    index, visible = device.index or 0, os.environ.get("CUDA_VISIBLE_DEVICES")
    return f"GPU {visible.split(',')[index].strip() if visible else index} of {platform.node()}"


def _has_card() -> bool:
    if any(_ROOT.glob("dev/nvidia[0-9]*")):
        return True
    for slot in _ROOT.glob("sys/bus/pci/devices/*"):
        if (slot / "vendor").read_text().strip() != _NVIDIA:
            continue
        # A container sees its host's cards here even if it was given none, nor the driver's tools.
        withheld = (slot / "driver").resolve().name == "nvidia" and not shutil.which("nvidia-smi")
        if (slot / "class").read_text().startswith(_DISPLAY_CLASS) and not withheld:
            return True
    return False


def _why_unreachable() -> str:
    if not torch.backends.cuda.is_built():
        return f"torch {torch.__version__} is a build for CPUs only: install one with CUDA."
    try:
        torch.cuda.init()  # it fails before there is a context, with the driver's own words
    except RuntimeError as error:
        cause = one_line(error).rstrip(".")
    else:
        cause = "CUDA finds no device"
    if visible := os.environ.get("CUDA_VISIBLE_DEVICES"):
        cause += f'. CUDA_VISIBLE_DEVICES is "{visible}"'
    return f"torch {torch.__version__}, built for CUDA {torch.version.cuda}, says: {cause}."
