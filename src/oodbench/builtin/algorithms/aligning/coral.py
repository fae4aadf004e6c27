from typing import Annotated

from pydantic import Field
from torch import Tensor

from oodbench.api import (
    Algorithm,
    Batch,
    Network,
    Objective,
    Outputs,
    Phase,
    Rows,
    Run,
    Search,
    Task,
)


class CORAL(Algorithm):
    """Match the mean and covariance of features across environments (Sun and Saenko, 2016)."""

    weight: Annotated[float, Field(ge=0), Search(0.1, 10, log=True)] = 1.0
    """γ, the penalty's weight."""

    def fit(self, run: Run, data: Rows) -> Network:
        return run.train("final", data, Phase(AlignedRisk(run.task, self.weight)))


class AlignedRisk(Objective):
    min_envs = 2
    needs_features = True

    def __init__(self, task: Task, weight: float) -> None:
        super().__init__(task)
        self.weight = weight

    def forward(self, net: Network, batch: Batch) -> Tensor:
        out = Outputs.of(self.task, net, batch)
        risk = batch.env_means(out.losses).mean()
        means = batch.env_means(out.features)
        centred = out.features - batch.members.T @ means
        shares = batch.members / (batch.members.sum(1, keepdim=True) - 1).clamp(min=1)
        penalty = _mean_distance(means) + _covariance_distance(centred, shares)
        self.log(risk=risk, penalty=penalty)
        return risk + self.weight * penalty


def _covariance_distance(centred: Tensor, shares: Tensor) -> Tensor:
    """Return `_mean_distance` of the covariances. `shares` is [environments, rows]."""
    (envs, rows), width = shares.shape, centred.shape[1]
    if rows >= width:
        return _mean_distance((shares[:, None] * centred.T) @ centred)
    # Two covariances' inner product is a weighted sum of their rows' squared inner products,
    # which takes rows² numbers and not width² for each environment.
    products = shares @ (centred @ centred.T / width).square() @ shares.T
    return 2 * envs / (envs - 1) * (products.diagonal().mean() - products.mean())


def _mean_distance(values: Tensor) -> Tensor:
    """Return the mean squared difference of [environments, ...], over all pairs and entries."""
    envs = len(values)
    return 2 * envs / (envs - 1) * (values - values.mean(0)).square().mean()
