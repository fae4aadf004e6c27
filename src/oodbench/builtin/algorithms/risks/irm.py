from typing import ClassVar, Literal

from torch import Tensor

from oodbench.api import Batch, Network, Outputs, Penalized, Rows, Run, Task
from oodbench.builtin.algorithms.risks import linear


class IRM(Penalized):
    """Penalise each environment's gradient in the scale of the outputs (Arjovsky et al., 2019)."""

    compares_envs: ClassVar[bool] = False

    estimator: Literal["halves", "square"] = "halves"
    """`halves` multiplies the gradients of even and odd rows, unbiased on a minibatch
    (DomainBed, WILDS). `square` squares that of all rows, as the IRM paper does on a full batch."""
    per_feature: bool = False
    """For regression, and the default on `sem`: penalise the gradient in each weight of the head.
    A linear model then trains as in the IRM paper's code, on r·risk + (1 − r)·penalty for
    r = 1 / (1 + weight), four further tenths of that and 0, and the best on validation is kept."""

    def check(self, task: Task) -> None:
        if self.per_feature:
            linear.require_regression(task)

    def fit(self, run: Run, data: Rows) -> Network:
        if self.per_feature and linear.is_linear(run):
            return linear.fit_factored(run, data, self, self.estimator == "halves")
        return super().fit(run, data)

    def penalty(self, out: Outputs, batch: Batch) -> Tensor:
        slopes = linear.head_slopes(out) if self.per_feature else out.slopes
        if self.estimator == "square":
            return batch.env_means(slopes).square().mean()
        even = batch.ranks() % 2 == 0
        return (batch.env_means(slopes, even) * batch.env_means(slopes, ~even)).mean()
