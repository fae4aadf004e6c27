"""Running a network fast, with the same results: layout, precision, kernels and compilation."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from oodbench.api import Network
from oodbench.engine.fast.compiling import compiled
from oodbench.engine.fast.kernels import use_cpu_kernels
from oodbench.engine.hardware import Hardware


def place(net: Network, hardware: Hardware) -> Network:
    """Move a network to the device, in the layout and with the kernels that are fastest there."""
    net.to(hardware.device)
    for module in net.modules():
        if isinstance(module, nn.Conv2d):
            module.to(memory_format=torch.channels_last)
    if not hardware.is_gpu and hardware.precision == "fp32":
        use_cpu_kernels(net)
    return net


def has_convolutions(net: nn.Module) -> bool:
    return any(isinstance(module, nn.Conv2d) for module in net.modules())


class TunedFeatures(nn.Module):
    """Runs `features` under AMP and returns fp32, so that losses and penalties are exact."""

    def __init__(self, features: nn.Module, hardware: Hardware) -> None:
        super().__init__()
        self.inner = features
        self.hardware = hardware
        self.recompute_rows = 0
        """If set, activations are kept for only this many rows at a time."""
        self._channels_last = has_convolutions(features)
        self.compiled = False

    def forward(self, x: Any) -> Tensor:
        size = self.recompute_rows
        if not (0 < size < len(x) and torch.is_grad_enabled()):
            return self._run(x)
        parts = (x[start : start + size] for start in range(0, len(x), size))
        return torch.cat([checkpoint(self._run, part, use_reentrant=False) for part in parts])

    def _run(self, x: Any) -> Tensor:
        if self._channels_last and isinstance(x, Tensor) and x.ndim == 4:
            # Unlike `contiguous`, this also sets the strides of a single channel.
            x = torch.empty_like(x, memory_format=torch.channels_last).copy_(x)
        call = compiled(_call) if self.compiled else _call
        if self.hardware.precision == "fp32":
            return call(self.inner, x).float()
        with self.hardware.autocast():
            return call(self.inner, x).float()


def _call(features: nn.Module, x: Any) -> Tensor:
    return features(x)
