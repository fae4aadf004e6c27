from typing import Literal

from torch import Tensor

from oodbench.api import Batch, Outputs, Penalized


class IRM(Penalized):
    """Penalise each environment's gradient in the scale of the outputs (Arjovsky et al., 2019)."""

    estimator: Literal["halves", "square"] = "halves"
    """`halves` multiplies the gradients of even and odd rows, unbiased on a minibatch
    (DomainBed, WILDS). `square` squares that of all rows, as the IRM paper does on a full batch."""

    def penalty(self, out: Outputs, batch: Batch) -> Tensor:
        if self.estimator == "square":
            return batch.env_means(out.slopes).square().mean()
        even = batch.ranks() % 2 == 0
        return (batch.env_means(out.slopes, even) * batch.env_means(out.slopes, ~even)).mean()
