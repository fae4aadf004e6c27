"""Putting a network on its device, to run fast with the same results."""

import weakref
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from oodbench.api import Network
from oodbench.engine.fast.compiling import compiled
from oodbench.engine.fast.kernels import use_amp_kernels, use_fp32_kernels
from oodbench.engine.hardware import Hardware


def place(net: Network, hardware: Hardware) -> Network:
    """Give a network the device, layout, kernels and precision that are fastest there.

    It stays the same object with the same names, so a subclass's `forward` and modules still count.
    """
    net.to(hardware.device)
    for module in net.modules():
        if isinstance(module, nn.Conv2d):
            module.to(memory_format=torch.channels_last)
    if not hardware.is_gpu:
        (use_fp32_kernels if hardware.precision == "fp32" else use_amp_kernels)(net)
    if not _pass_of(net.features):
        # A method: the compiler knows a callable object by its identity, new in each trial.
        net.features.forward = FeaturePass(net.features, hardware).forward
    return net


def feature_passes(*owners: nn.Module) -> list["FeaturePass"]:
    """Return those of every placed network inside these modules."""
    found = (_pass_of(module) for owner in owners for module in owner.modules())
    return [one for one in dict.fromkeys(found) if one]


def _pass_of(module: nn.Module) -> "FeaturePass | None":
    owner = getattr(module.forward, "__self__", None)
    return owner if isinstance(owner, FeaturePass) else None


def has_own_forward(module: nn.Module) -> bool:
    """Tell whether a plugin has set `forward` on the module itself, in place of its class's."""
    placed = _pass_of(module)
    return bool(placed.own) if placed else "forward" in vars(module)


def has_convolutions(net: nn.Module) -> bool:
    return any(isinstance(module, nn.Conv2d) for module in net.modules())


def batch_norms(net: nn.Module) -> list[nn.modules.batchnorm._BatchNorm]:
    return [m for m in net.modules() if isinstance(m, nn.modules.batchnorm._BatchNorm)]


def live_batch_norms(net: nn.Module) -> list[nn.modules.batchnorm._BatchNorm]:
    """Return the layers that now normalise by their batch's statistics."""
    return [norm for norm in batch_norms(net) if norm.training]


def even_passes(rows: int, size: int, net: nn.Module) -> list[slice]:
    """Divide rows into passes of at most `size`, but of at least the two that BatchNorm needs."""
    count = -(-rows // size)
    if rows < 2 * count and live_batch_norms(net):
        count = max(1, rows // 2)
    return [slice(rows * i // count, rows * (i + 1) // count) for i in range(count)]


class FeaturePass:
    """The `forward` of placed `features`. It runs under AMP and returns fp32, for exact losses."""

    def __init__(self, features: nn.Module, hardware: Hardware) -> None:
        # A cycle would keep a finished trial's weights on the device until Python next collects.
        self._features, self.hardware = weakref.ref(features), hardware
        self.own = vars(features).get("forward")
        self._channels_last = has_convolutions(features)
        self.recompute_rows = 0
        """If set, training keeps activations for only this many rows at a time."""
        self.compiled = False
        """Whether training goes through `torch.compile`."""

    @property
    def features(self) -> nn.Module:
        return cast("nn.Module", self._features())

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_features": self.features}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _features=weakref.ref(state["_features"]))

    def forward(self, x: Any, *others: Any, **named: Any) -> Tensor:
        special = (self.compiled or self.recompute_rows) and torch.is_grad_enabled()
        # A tap must see each batch whole and once.
        if not special or self._is_hooked():
            return self._run(_forward, x, *others, **named)
        call = compiled(_forward) if self.compiled else _forward
        if others or named or not 0 < self.recompute_rows < len(x):
            return self._run(call, x, *others, **named)
        passes = even_passes(len(x), self.recompute_rows, self.features)
        # Torch repeats dropout's draws only on the devices of tensor arguments, and text is none.
        marker = torch.empty(0, device=self.hardware.device)

        def run(part: Any, _: Tensor) -> Tensor:
            return self._run(call, part)

        return torch.cat([checkpoint(run, x[p], marker, use_reentrant=False) for p in passes])

    def _is_hooked(self) -> bool:
        _, *layers = self.features.modules()
        return any(layer._forward_hooks or layer._forward_pre_hooks for layer in layers)

    def _run(self, call: Any, x: Any, *others: Any, **named: Any) -> Tensor:
        if self._channels_last and isinstance(x, Tensor) and x.ndim == 4:
            # Unlike `contiguous`, this also sets the strides of a single channel.
            x = torch.empty_like(x, memory_format=torch.channels_last).copy_(x)
        if self.hardware.precision == "fp32":
            return call(self.features, self.own, x, *others, **named).float()
        with self.hardware.autocast():
            return call(self.features, self.own, x, *others, **named).float()


def _forward(features: nn.Module, own: Any, *inputs: Any, **named: Any) -> Tensor:
    return own(*inputs, **named) if own else type(features).forward(features, *inputs, **named)
