"""SAM as a wrapper of the gradient.

The library's class builds its base optimizer from a class and keyword arguments. Here the base
is another plugin, which may have its own groups, closure and weights to evaluate.
"""

from collections.abc import Callable
from typing import Annotated, ClassVar

import torch
from pydantic import Field
from torch import Tensor

from oodbench.api import Network, Optimizer, Search, State


class SAM(Optimizer):
    """Sharpness-aware minimisation: descend the gradient of a point uphill (Foret et al., 2021).

    A step takes two gradients, and so twice the time.
    """

    needs_closure: ClassVar[bool] = True

    rho: Annotated[float, Field(ge=0), Search(0.01, 0.5, log=True)] = 0.05
    """ρ, the distance to that point."""
    base: Optimizer = Optimizer.named("momentum")
    """The optimizer that takes the step. Its own settings are searched too."""

    def build(self, net: Network) -> torch.optim.Optimizer:
        return self.base.build(net)

    def step(self, opt: torch.optim.Optimizer, closure: Callable[[], Tensor]) -> None:
        if self.base.needs_closure:
            self.base.step(opt, lambda: self._gradient_uphill(opt, closure))
        else:
            self._gradient_uphill(opt, closure)
            opt.step()

    def weights(self, opt: torch.optim.Optimizer, net: Network) -> State:
        return self.base.weights(opt, net)

    @torch.no_grad()
    def _gradient_uphill(self, opt: torch.optim.Optimizer, closure: Callable[[], Tensor]) -> Tensor:
        closure()
        moved = [p for group in opt.param_groups for p in group["params"] if p.grad is not None]
        gradients, origins = [p.grad for p in moved], [p.clone() for p in moved]
        scale = self.rho / (torch.nn.utils.get_total_norm(gradients) + 1e-12)
        torch._foreach_add_(moved, torch._foreach_mul(gradients, scale))
        loss = closure()
        torch._foreach_copy_(moved, origins)  # subtracting again would leave rounding errors
        return loss
