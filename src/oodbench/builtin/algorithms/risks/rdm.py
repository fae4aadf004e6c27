from typing import Annotated, ClassVar

import torch
from pydantic import NonNegativeFloat, NonNegativeInt, PositiveFloat
from torch import Tensor

from oodbench.api import (
    SMALL_IMAGES,
    Algorithm,
    Batch,
    Network,
    Penalized,
    Phase,
    Rows,
    Run,
    Search,
    Steps,
    Under,
)
from oodbench.builtin.algorithms.shared import Annealed, gaussian_kernel, require_small_batches


class RDM(Algorithm):
    """Match the worst environment's distribution of losses to all rows' (Nguyen et al., 2024)."""

    adjusts: ClassVar = {
        **Penalized.adjusts,
        "train.batch_size": [
            Under(
                "domainbed", search=Search(70, 99), default=88, per_domain=True, but=SMALL_IMAGES
            ),
            Under(
                "domainbed",
                search=Search(30, 59),
                default=40,
                per_domain=True,
                on=("domain-net", "terra-incognita"),
            ),
        ],
    }

    weight: Annotated[
        NonNegativeFloat,
        Search(0.1, 10),
        Under("domainbed", search=Search(1, 10), on=("pacs", "terra-incognita")),
        Under("domainbed", search=Search(0.1, 1), default=0.5, on=("domain-net",)),
    ] = 5.0
    """λ, the weight of the maximum mean discrepancy between the two distributions."""
    variance_weight: Annotated[
        NonNegativeFloat,
        Search(0.001, 0.007),
        Under(
            "domainbed",
            search=None,
            default=0.0,
            on=("terra-incognita", "office-home", "domain-net"),
        ),
    ] = 0.004
    """The weight of the sum of their variances."""
    anneal: Annotated[
        NonNegativeInt,
        Search(1, Steps(0.5)),
        Under("domainbed", search=Search(800, 2699)),
        Under("domainbed", search=Search(1500, 2999), default=2400, on=("domain-net",)),
    ] = 1500
    """The step at which the penalties begin. Its default is at most half of `steps`."""
    late_rate: Annotated[
        PositiveFloat,
        Search(0.16, 0.4),
        Under("domainbed", search=Search(0.008, 0.02), default=0.015, on=SMALL_IMAGES),
    ] = 0.3
    """What the learning rate is multiplied by from that step on."""

    def fit(self, run: Run, data: Rows) -> Network:
        require_small_batches(run, data)
        objective = _MatchedRisks(run.task, self, self.anneal, self.late_rate)
        return run.train("final", data, Phase(objective))


class _MatchedRisks(Annealed[RDM]):
    min_envs = 2

    def forward(self, net: Network, batch: Batch) -> Tensor:
        losses = self.losses(net, batch)
        risks = batch.env_means(losses)
        self.log(risk=(risk := risks.mean()))
        if batch.step < self.anneal:
            return risk
        in_worst = batch.env == risks.argmax()
        size = in_worst.sum()
        difference = in_worst / size - 1 / len(batch)
        kernel = gaussian_kernel(losses[:, None], torch.logspace(-4, 3, 8, device=losses.device))
        penalty = difference @ kernel @ difference
        within_worst = ((losses - risks.amax()) * in_worst).square().sum() / (size - 1).clamp(min=1)
        self.log(penalty=penalty, variance=(variance := losses.var() + within_worst))
        return risk + self.method.weight * penalty + self.method.variance_weight * variance
