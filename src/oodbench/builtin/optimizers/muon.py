"""Muon for a whole network.

`torch.optim.Muon` takes no convolutions, and both it and timm's iterate in bf16 on every device,
which is hundreds of times slower than fp32 on a CPU without bf16 units.
"""

import math
from collections.abc import Callable
from functools import reduce
from typing import Annotated, Any, ClassVar

import torch
from pydantic import Field
from torch import Tensor, nn

from oodbench.api import Network, Search
from oodbench.builtin.optimizers.adamw import DecoupledDecay
from oodbench.builtin.optimizers.base import Descent, trainable

_QUINTIC = (3.4445, -4.7750, 2.0315)


class Muon(Descent):
    """Orthogonalised momentum for hidden weights, and AdamW for the rest (Jordan et al., 2024).

    Updates are scaled to AdamW's size (Liu et al., 2025), so one learning rate serves both.
    """

    adaptive: ClassVar[bool] = True

    weight_decay: DecoupledDecay = 0.01
    """λ: each step multiplies θ by 1 − ηλ."""
    momentum: Annotated[float, Field(ge=0, lt=1), Search(0.8, 0.99, complement=True)] = 0.95
    """γ, of Nesterov's momentum."""
    iterations: Annotated[int, Field(ge=1, le=100)] = 5
    """Newton-Schulz steps."""

    def build(self, net: Network) -> torch.optim.Optimizer:
        # With no hidden weights to train, leaving the head to AdamW would leave nothing of Muon.
        matrices = _matrices(net.features) or _matrices(net.head)
        groups: list[dict[str, Any]] = [
            {"params": [p for p in trainable(net) if p not in matrices]},
            {"params": list(matrices), "momentum": self.momentum, "iterations": self.iterations},
        ]
        return _MuonAndAdamW(groups, self.lr, weight_decay=self.weight_decay, foreach=True)


class _MuonAndAdamW(torch.optim.AdamW):
    """Muon uses up the gradients of the groups that have `iterations`. AdamW takes the rest."""

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = closure() if closure else None
        for group in self.param_groups:
            for parameter in group["params"] if "iterations" in group else ():
                if parameter.grad is not None:
                    self._update(parameter, parameter.grad, group)
                    parameter.grad = None
        super().step()
        return loss

    @torch.no_grad()
    def _update(self, parameter: Tensor, gradient: Tensor, group: dict[str, Any]) -> None:
        state, rate = self.state[parameter], group["lr"]
        if not state:  # Adam expects a step in every state that it loads
            state.update(mean=torch.zeros_like(parameter), step=torch.tensor(0.0))
        mean = state["mean"].lerp_(gradient, 1 - group["momentum"])
        matrix = gradient.lerp(mean, group["momentum"]).flatten(1)
        update = orthogonalize(matrix, group["iterations"]).reshape(parameter.shape)
        parameter.mul_(1 - rate * group["weight_decay"])
        parameter.add_(update, alpha=-rate * 0.2 * math.sqrt(max(matrix.shape)))


def orthogonalize(matrix: Tensor, iterations: int) -> Tensor:
    """Keep a matrix's singular vectors, and bring its singular values near 1."""
    if matrix.shape[0] > matrix.shape[1]:
        return orthogonalize(matrix.T, iterations).T
    x = matrix / matrix.norm().clamp(min=1e-7)
    if x.is_cuda and torch.cuda.is_bf16_supported(including_emulation=False):
        x = x.bfloat16()
    # Rounding errors grow twelvefold with each step taken on the Gram matrix alone.
    span = 5 if x.dtype == torch.float32 and x.shape[1] >= 2 * x.shape[0] else 1
    for done in range(0, iterations, span):
        x = _newton_schulz(x, min(span, iterations - done))
    return x


def _newton_schulz(x: Tensor, steps: int) -> Tensor:
    """Apply X ← (a + bG + cG²) X, with G = XXᵀ, touching the wide X only at the two ends."""
    a, b, c = _QUINTIC
    gram = x @ x.T
    if steps == 1:  # adding a to the diagonal would round badly in bf16
        return torch.addmm(x, torch.addmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    factors: list[Tensor] = []
    for _ in range(steps):
        if factors:
            gram = factors[-1] @ gram @ factors[-1]
        factors.append(torch.addmm(gram, gram, gram, beta=b, alpha=c))
        factors[-1].diagonal().add_(a)
    return reduce(torch.mm, reversed(factors)) @ x


def _matrices(part: nn.Module) -> dict[Tensor, None]:
    """Return, as an ordered set, the weights of linear maps: not embeddings or learnt tokens."""
    return {
        parameter: None
        for module in part.modules()
        if not isinstance(module, nn.Embedding | nn.EmbeddingBag)
        for name, parameter in module.named_parameters(recurse=False)
        if "weight" in name and parameter.ndim > 1 and parameter.requires_grad
    }
