from statistics import NormalDist
from typing import Annotated

import torch
from pydantic import Field, NonNegativeInt, PositiveFloat
from torch import Tensor

from oodbench.api import (
    SMALL_IMAGES,
    Algorithm,
    Batch,
    Network,
    Phase,
    Rows,
    Run,
    Search,
    Steps,
    Under,
)
from oodbench.builtin.algorithms.shared import Annealed

_GRID = 1024


class EQRM(Algorithm):
    """Minimise a quantile of the environments' risks (Eastwood et al., 2022)."""

    quantile: Annotated[float, Field(gt=0, lt=1), Search(0.5, 0.99)] = 0.75
    """α, the share of environments whose risk should lie below the loss."""
    anneal: Annotated[
        NonNegativeInt,
        Search(1, Steps(0.5)),
        Under("domainbed", search=Search(316, 3162, log=True)),
    ] = 2500
    """The step before which it minimises the mean. Its default is at most half of `steps`."""
    late_rate: Annotated[
        PositiveFloat,
        Search(0.002, 0.2, log=True),
        Under("domainbed", search=Search(1e-4, 1e-2, log=True), default=1e-3, on=SMALL_IMAGES),
    ] = 0.02
    """What the learning rate is multiplied by from that step on."""

    def fit(self, run: Run, data: Rows) -> Network:
        objective = _QuantileRisk(run.task, self, self.anneal, self.late_rate)
        return run.train("final", data, Phase(objective))


class _QuantileRisk(Annealed[EQRM]):
    min_envs = 2

    def forward(self, net: Network, batch: Batch) -> Tensor:
        risks = batch.env_means(self.losses(net, batch))
        self.log(risk=(risk := risks.mean()))
        return smoothed_quantile(risks, self.method.quantile) if batch.step >= self.anneal else risk


def smoothed_quantile(values: Tensor, level: float) -> Tensor:
    """Return a quantile of the values' Gaussian kernel density estimate.

    It lies between those of the lowest kernel and of the highest. As in the authors' code, the
    gradient is that of those two ends, and its place between them counts as a constant.
    """
    bandwidth = 1.06 * len(values) ** -0.2 * values.std()
    lowest, offset = values.amin(), NormalDist().inv_cdf(level) * bandwidth
    span = values.amax() - lowest
    with torch.no_grad():
        grid = torch.arange(1, _GRID, device=values.device)[:, None] / _GRID
        starts, reach = (lowest + offset - values) / bandwidth, span / bandwidth
        place = torch.zeros_like(span)
        for scale in (1, 1 / _GRID):  # two grids do what twenty bisections would, each with a wait
            below = torch.special.ndtr(starts + (place + scale * grid) * reach).mean(1) <= level
            place = place + below.sum() * (scale / _GRID)
    return lowest + offset + place * span
