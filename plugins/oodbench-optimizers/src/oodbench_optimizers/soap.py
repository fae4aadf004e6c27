from typing import Annotated, ClassVar, Literal

import torch
from pydantic import Field, PositiveFloat, PositiveInt

from oodbench.api import Network, Optimizer, Search, Under


class SOAP(Optimizer):
    """AdamW in the eigenbasis of Shampoo's preconditioner (Vyas et al., 2025)."""

    adaptive: ClassVar[bool] = True

    lr: Annotated[
        float,
        Field(gt=0),
        Search(1e-4, 1e-1, log=True),
        Under("fine-tuning", search=Search(1e-6, 1e-3, log=True), default=5e-5),
    ] = 3e-3
    """η, the learning rate."""
    weight_decay: Annotated[float, Field(ge=0), Search(1e-4, 1, log=True)] = 0.01
    """λ: each step multiplies θ by 1 − ηλ."""
    beta1: Annotated[float, Field(ge=0, lt=1), Search(0.8, 0.99, complement=True)] = 0.95
    """β₁, the decay of the mean gradient."""
    beta2: Annotated[float, Field(ge=0, lt=1), Search(0.9, 0.999, complement=True)] = 0.95
    """β₂, the decay of the mean square and of the preconditioner."""
    eps: PositiveFloat = 1e-8
    """ε, added outside the root."""
    refresh_every: PositiveInt = 10
    """Steps between updates of the eigenbasis."""
    max_dim: PositiveInt | Literal["auto"] = "auto"
    """A longer side of a weight is not rotated, as that takes time in its cube. `auto` is 10,000,
    or less for a side over 512 that is more than four times the rest of its weight."""

    def build(self, net: Network) -> torch.optim.Optimizer:
        from pytorch_optimizer import SOAP

        by_limit: dict[int, list[torch.Tensor]] = {}
        for parameter in net.parameters():
            by_limit.setdefault(self._longest_rotated(parameter), []).append(parameter)
        opt = SOAP(
            [{"params": group, "max_precondition_dim": n} for n, group in by_limit.items()],
            self.lr,
            (self.beta1, self.beta2),
            weight_decay=self.weight_decay,
            precondition_frequency=self.refresh_every,
            eps=self.eps,
        )
        # `eigh` raises on NaN, which would make a trial that has diverged count as failed.
        opt.get_orthogonal_matrix = lambda matrices: SOAP.get_orthogonal_matrix(
            [m.nan_to_num(0, 0, 0) if len(m) else m for m in matrices]
        )
        return opt

    def _longest_rotated(self, weight: torch.Tensor) -> int:
        if self.max_dim != "auto":
            return self.max_dim
        longest = max(weight.shape, default=1)
        lopsided = longest > max(512, 4 * weight.numel() / longest)
        return min(longest - 1, 10_000) if lopsided else 10_000
