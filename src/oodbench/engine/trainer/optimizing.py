"""The study's optimizer at work on some modules: their rates, the schedule, L2 and clipping."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from oodbench.api import Network, Optimizer, Train
from oodbench.engine.fast.fused import DirectStep
from oodbench.engine.trainer.scaling import LossScale
from oodbench.util.errors import UserError

Backward = Callable[[], Tensor]
"""Fills in the parameters' gradients, and returns the loss."""


class Optimizing:
    def __init__(
        self,
        plugin: Optimizer,
        net: Network,
        multiples: Mapping[Tensor, float],
        train: Train,
        scale: LossScale,
    ) -> None:
        """`multiples` of the learning rate are by parameter."""
        self.plugin, self.net, self.multiples = plugin, net, multiples
        self._train, self._scale = train, scale
        self.parameters = trainable(net)
        if not self.parameters:
            raise UserError("This stage has no parameter to train.")
        self.reset()

    def reset(self) -> None:
        self.opt = self.plugin.build(self.net)
        if any("initial_lr" in group for group in self.opt.param_groups):
            raise UserError(
                f"{type(self.plugin).__name__} has a learning-rate scheduler, whose state would "
                "be lost on resume. Leave it out, and set train.schedule or train.warmup."
            )
        if self.multiples:
            self.opt.param_groups[:] = [
                part for group in self.opt.param_groups for part in self._by_rate(group)
            ]
        _start_fused_momentum(self.opt)
        self._rates = [group["lr"] for group in self.opt.param_groups]
        self._used: list[float] = []
        if self.opt._optimizer_step_pre_hooks:  # what those do to a rate is for one step only
            self.opt.register_step_pre_hook(partial(_note_rates, self._used))
        self._direct = DirectStep(self.opt)

    def step(self, factor: float, divisor: float, first: Backward, again: Backward) -> None:
        """Update by `first`'s gradients. An optimizer that wants more gets them from `again`."""
        groups = self.opt.param_groups
        for group, rate in zip(groups, self._rates, strict=True):
            group["lr"] = rate * factor
        _note_rates(self._used, self.opt)
        if self.plugin.needs_closure:
            calls = [first]

            @torch.enable_grad()
            def closure() -> Tensor:
                return self._regularised(calls.pop() if calls else again, divisor)

            self.plugin.step(self.opt, closure)
        else:
            self._regularised(first, divisor)
            self._scale.step(self.opt, self._direct)
        for position, group in enumerate(groups):  # an optimizer may set a rate of its own
            if (used := self._used[position]) and group["lr"] != used:
                self._rates[position] *= group["lr"] / used

    def clear(self) -> None:
        for parameter in self.parameters:
            parameter.grad = None

    def state_dict(self) -> dict[str, Any]:
        return {"state": self.opt.state_dict(), "rates": self._rates}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.opt.load_state_dict(state["state"])
        self._rates, self._direct = state["rates"], DirectStep(self.opt)

    def _regularised(self, backward: Backward, divisor: float) -> Tensor:
        self.clear()
        loss = backward()
        if self._train.l2:
            moved = [parameter for parameter in self.parameters if parameter.grad is not None]
            with torch.no_grad():
                grads: Any = [parameter.grad for parameter in moved]
                torch._foreach_add_(grads, list(moved), alpha=2 * self._train.l2 / divisor)
        if self._train.clip:
            _clip([p.grad for p in self.parameters if p.grad is not None], self._train.clip)
        return loss

    def _by_rate(self, group: dict[str, Any]) -> list[dict[str, Any]]:
        members: dict[float, list[Tensor]] = {}
        for parameter in group["params"]:
            members.setdefault(self.multiples.get(parameter, 1.0), []).append(parameter)
        return [
            group | {"params": parameters, "lr": group["lr"] * multiple}
            for multiple, parameters in members.items()
        ]


def _start_fused_momentum(opt: torch.optim.Optimizer) -> None:
    """Torch's fused SGD leaves its buffers as it found the memory if its first step is skipped."""
    for group in opt.param_groups if isinstance(opt, torch.optim.SGD) else ():
        if group["fused"] and group["momentum"] and not group["dampening"]:
            for parameter in filter(lambda p: p.requires_grad, group["params"]):
                opt.state[parameter].setdefault("momentum_buffer", torch.zeros_like(parameter))


def _note_rates(rates: list[float], opt: torch.optim.Optimizer, *_: Any) -> None:
    rates[:] = [group["lr"] for group in opt.param_groups]


@torch.no_grad()
def _clip(grads: list[Tensor], limit: float) -> None:
    """As `clip_grad_norm_` does, without its sorting of tensors by device and type."""
    if grads:
        norm = torch.linalg.vector_norm(torch.stack(torch._foreach_norm(grads)))
        torch._foreach_mul_(grads, (limit / (norm + 1e-6)).clamp(max=1.0))


def trainable(*modules: nn.Module) -> list[nn.Parameter]:
    return list(dict.fromkeys(p for m in modules for p in m.parameters() if p.requires_grad))


def rate_multiples(
    net: Network, train: Train, rates: Mapping[nn.Module, float]
) -> dict[Tensor, float]:
    """Return each parameter's multiple of the learning rate, where that is not 1.

    Under `layer_decay` the last block has one factor of it, and each block before one more.
    """
    multiples: dict[Tensor, float] = {}
    if train.layer_decay != 1:
        ends = _block_ends(net)
        for position, parameter in enumerate(net.features.parameters()):
            multiples[parameter] = train.layer_decay ** sum(position < end for end in ends)
    for module, multiple in [(net.head, train.head_lr), *rates.items()]:
        for parameter in module.parameters():
            multiples[parameter] = multiples.get(parameter, 1.0) * multiple
    return {parameter: multiple for parameter, multiple in multiples.items() if multiple != 1}


def _block_ends(net: Network) -> list[int]:
    """Return, for each tap, how many of the features' parameters come up to its end."""
    seen: set[Tensor] = set()
    ends = []
    for module in net.features.modules():
        if module in net.taps:
            ends.append(len(seen | set(module.parameters())))
        seen.update(module.parameters(recurse=False))
    if not ends:
        raise UserError("train.layer_decay needs a model with layers that train below its head.")
    return ends
