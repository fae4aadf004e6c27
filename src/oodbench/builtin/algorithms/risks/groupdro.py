from typing import Annotated

import torch
from pydantic import Field
from torch import Tensor

from oodbench.api import Algorithm, Batch, Network, Objective, Phase, Rows, Run, Search, Task


class GroupDRO(Algorithm):
    """Shift weight towards the environments with the highest risk (Sagawa et al., 2020)."""

    eta: Annotated[float, Field(ge=0), Search(1e-3, 1e-1, log=True)] = 0.01
    """η: each step multiplies an environment's weight by exp(η × its risk)."""

    def fit(self, run: Run, data: Rows) -> Network:
        return run.train("final", data, Phase(RobustRisk(run.task, self.eta, data.env_count)))


class RobustRisk(Objective):
    min_envs = 2
    log_weights: Tensor

    def __init__(self, task: Task, eta: float, envs: int) -> None:
        super().__init__(task)
        self.eta = eta
        # Logarithms, because exp(η × risk) overflows on a regression's first steps.
        self.register_buffer("log_weights", torch.zeros(envs))

    def forward(self, net: Network, batch: Batch) -> Tensor:
        risks = batch.env_means(self.task.losses(net(batch.x), batch.y))
        self.log_weights.index_add_(0, batch.env_ids, self.eta * risks.detach())
        self.log_weights -= self.log_weights.max()
        weights = self.log_weights.softmax(0)
        self.log(risk=risks.mean(), largest_weight=weights.max())
        # Unbiased for the weighted sum over all environments when a batch holds only some.
        return len(weights) * (weights[batch.env_ids] * risks).mean()
