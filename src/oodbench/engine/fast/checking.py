"""Using compiled code only where its loss and gradients agree with eager code's."""

import warnings
from collections.abc import Callable, Hashable

import torch
from torch import Tensor

from oodbench.engine.hardware import Hardware

_TOLERANCE = {"fp32": 0.005, "fp16": 0.03, "bf16": 0.05}

DryRun = Callable[[bool], list[Tensor]]
"""Returns [loss, *gradients], by compiled code or not, and changes nothing."""


class CompileCheck:
    def __init__(self, hardware: Hardware) -> None:
        self._hardware = hardware
        self._trusted: set[Hashable] = set()

    def passes(self, case: Hashable, dry_run: DryRun) -> bool:
        """Tell whether compiled code may go on, and warn if not. Each case is tried once."""
        if case in self._trusted:
            return True
        eager = dry_run(False)
        if not torch.stack([value.isfinite().all() for value in eager]).all():
            return True  # it is diverging, or its loss scale has yet to settle
        try:
            # A CUDA graph is warmed up, then recorded, and only then replayed.
            for _ in range(3 if self._hardware.is_gpu else 1):
                fast = dry_run(True)
            fault = _disagreement(eager, fast, self._hardware.precision)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:  # the compiler raises many kinds
            fault = f"it failed with {error}".strip().partition("\n")[0]
        if fault:
            warnings.warn(f"Training without torch.compile: {fault}", stacklevel=1)
        else:
            self._trusted.add(case)
        return not fault


def _disagreement(eager: list[Tensor], fast: list[Tensor], precision: str) -> str | None:
    """Say how far a compiled step is off, if by more than rounding. Each is [loss, *gradients].

    Every gradient is judged by its own size, or a wrong one could hide beside a large one.
    """
    sizes = torch.stack([value.norm() for value in eager])
    gaps = torch.stack([(a - b).norm() for a, b in zip(eager, fast, strict=True)])
    floor = 0.02 * sizes[1:].norm() + 1e-12
    worst = (gaps / sizes.clamp(min=floor)).max().item()
    if worst <= _TOLERANCE[precision]:
        return None
    return f"its loss or a gradient differs from the eager one by {worst:.1%}"
