"""Stepping torch's fused optimizers straight through their kernels.

`Optimizer.step` gathers and checks every tensor anew, which for a small model takes several times
as long as the kernel. The results are the same bits.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.optim import SGD, Adam, AdamW

Kernel = Callable[[list[Tensor]], None]
"""Updates one group of parameters by their gradients."""


class DirectStep:
    """Make a new one when the optimizer's state is replaced."""

    def __init__(self, opt: torch.optim.Optimizer) -> None:
        self._opt, self._eligible = opt, _is_plainly_fused(opt)
        self._kernels: list[Kernel] = []

    def __call__(self) -> None:
        groups = self._opt.param_groups if self._eligible else []
        grads = [[parameter.grad for parameter in group["params"]] for group in groups]
        if not groups or any(grad is None or grad.is_sparse for part in grads for grad in part):
            self._opt.step()
        elif self._kernels:
            with torch.no_grad():
                for kernel, part in zip(self._kernels, grads, strict=True):
                    kernel(part)
        else:
            self._opt.step()  # which makes the state
            make = _sgd if isinstance(self._opt, SGD) else _adam
            self._kernels = [make(self._opt, group) for group in groups]


def _is_plainly_fused(opt: torch.optim.Optimizer) -> bool:
    hooked = opt._optimizer_step_pre_hooks or opt._optimizer_step_post_hooks or "step" in vars(opt)
    plain = all(
        group.get("fused")
        and not group.get("amsgrad")
        and len({parameter.dtype for parameter in group["params"]}) == 1
        for group in opt.param_groups
    )
    return type(opt) in (SGD, Adam, AdamW) and plain and not hooked


def _adam(opt: torch.optim.Optimizer, group: dict[str, Any]) -> Kernel:
    parameters = group["params"]
    steps, means, squares = (
        [opt.state[parameter][key] for parameter in parameters]
        for key in ("step", "exp_avg", "exp_avg_sq")
    )
    kernel = torch._fused_adamw_ if group["decoupled_weight_decay"] else torch._fused_adam_
    fixed = {key: group[key] for key in ("weight_decay", "eps", "amsgrad", "maximize")}
    fixed["beta1"], fixed["beta2"] = group["betas"]

    def step(grads: list[Tensor]) -> None:
        torch._foreach_add_(steps, 1)
        kernel(parameters, grads, means, squares, [], steps, lr=group["lr"], **fixed)

    return step


def _sgd(opt: torch.optim.Optimizer, group: dict[str, Any]) -> Kernel:
    parameters = group["params"]
    buffers = [opt.state[p]["momentum_buffer"] for p in parameters] if group["momentum"] else []
    keys = ("weight_decay", "momentum", "dampening", "nesterov", "maximize")
    fixed: dict[str, Any] = {key: group[key] for key in keys} | {"is_first_step": False}
    return lambda grads: torch._fused_sgd_(parameters, grads, buffers, lr=group["lr"], **fixed)
