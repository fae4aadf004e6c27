from typing import Annotated

import torch
from pydantic import Field
from torch import Tensor

from oodbench.api import Algorithm, Batch, Network, Phase, Rows, Run, Search
from oodbench.builtin.algorithms.shared import Configured


class CVaRDRO(Algorithm):
    """Minimise the mean loss of each batch's worst rows (Levy et al., 2020)."""

    share: Annotated[float, Field(gt=0, lt=1), Search(0.01, 0.99, log=True)] = 0.1
    """α, the share of the rows that count."""

    def fit(self, run: Run, data: Rows) -> Network:
        return run.train("final", data, Phase(_TailRisk(run.task, self)))


class _TailRisk(Configured[CVaRDRO]):
    uses_envs = False

    def forward(self, net: Network, batch: Batch) -> Tensor:
        losses, count = self.losses(net, batch), self.method.share * len(batch)
        counted = (count - torch.arange(len(batch), device=losses.device)).clamp(0, 1)
        self.log(risk=losses.mean())
        return losses.sort(descending=True).values @ counted / count
