"""The self-check in every precision that a device offers, for `oodbench doctor`."""

import multiprocessing
from collections.abc import Iterator
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor
from contextlib import suppress
from dataclasses import dataclass

import torch

from oodbench.engine.hardware import Hardware, tune_process
from oodbench.engine.worker.gpus import gpu_label
from oodbench.engine.worker.selfcheck import Check, check_device


@dataclass(frozen=True)
class Examination:
    label: str
    description: str
    checks: dict[str, Check]
    """By precision."""
    compiled: Check | None = None
    """Trials do without the compiler if it fails, so that alone leaves a device sound."""

    @property
    def sound(self) -> bool:
        return not any(check.fault for check in self.checks.values())

    def __str__(self) -> str:
        lines = [f"{self.label}: {self.description}"]
        for name, check in (self.checks | {"compiled": self.compiled}).items():
            if check and check.fault:
                lines.append(f"  {name:<9} failed: {check.fault}")
            elif check:
                lines.append(f"  {name:<9} ok, within {check.difference:.0e} of float64")
        return "\n".join(lines)


def examine_cpu() -> Examination:
    tune_process()
    offered = _offered(torch.device("cpu"))
    threads = torch.get_num_threads()
    description = f"{threads} thread{'s' * (threads > 1)}"
    return Examination("CPU", description, {h.precision: check_device(h) for h in offered})


def examine_gpus(count: int) -> Iterator[Examination]:
    if count == 1:
        yield _examine_gpu(0)
        return
    # One GPU's error would spoil CUDA for the whole process, and so for the other GPUs.
    for index in range(count):
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            try:
                yield process.submit(_examine_gpu, index).result()
            except BrokenExecutor:
                label = gpu_label(torch.device("cuda", index))
                yield Examination(label, "unknown", {"fp32": Check(None, "its process died")})


def _examine_gpu(index: int) -> Examination:
    tune_process()
    device = torch.device("cuda", index)
    description, offered = "unknown", [Hardware(device, "fp32")]
    with suppress(RuntimeError):  # the first check then gives the cause
        torch.cuda.set_device(device)
        properties = torch.cuda.get_device_properties(device)
        description = f"{properties.name}, {properties.total_memory / 2**30:.0f} GiB"
        offered = _offered(device)
    checks, usual = {hardware.precision: _check(hardware) for hardware in offered}, offered[-1]
    compiled = None if checks[usual.precision].fault else _check(usual, compile=True)
    return Examination(gpu_label(device), description, checks, compiled)


def _offered(device: torch.device) -> list[Hardware]:
    every = (Hardware(device, precision) for precision in ("fp32", "fp16", "bf16"))
    return [hardware for hardware in every if hardware.is_native]


def _check(hardware: Hardware, compile: bool = False) -> Check:
    try:
        return check_device(hardware, compile)
    except torch.OutOfMemoryError:
        return Check(None, "it has no memory free")
