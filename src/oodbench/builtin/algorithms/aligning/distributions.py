"""Penalties on the distance between distributions of features."""

from typing import Annotated

import torch
from pydantic import Field
from torch import Tensor, nn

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
from oodbench.builtin.algorithms.aligning.distances import KernelDistance, MomentDistance
from oodbench.builtin.algorithms.shared import require_small_batches


class _Aligning(Algorithm):
    weight: Annotated[float, Field(ge=0), Search(0.1, 10, log=True)] = 1.0
    """γ, the penalty's weight."""


class CORAL(_Aligning):
    """Match the mean and covariance of features across environments (Sun and Saenko, 2016)."""

    def fit(self, run: Run, data: Rows) -> Network:
        objective = AlignedRisk(run.task, self.weight, MomentDistance(), run.unlabeled is not None)
        return run.train("final", data, Phase(objective))


class MMD(_Aligning):
    """Match features across environments by their maximum mean discrepancy (Li et al., 2018)."""

    def fit(self, run: Run, data: Rows) -> Network:
        require_small_batches(run, data)
        objective = AlignedRisk(run.task, self.weight, KernelDistance(), run.unlabeled is not None)
        return run.train("final", data, Phase(objective))


class CausIRLCORAL(_Aligning):
    """CORAL between two random mixtures of the environments (Chevalley et al., 2022)."""

    def fit(self, run: Run, data: Rows) -> Network:
        objective = MixturesAlignedRisk(run.task, self.weight, MomentDistance())
        return run.train("final", data, Phase(objective))


class CausIRLMMD(_Aligning):
    """MMD between two random mixtures of the environments (Chevalley et al., 2022)."""

    def fit(self, run: Run, data: Rows) -> Network:
        require_small_batches(run, data)
        objective = MixturesAlignedRisk(run.task, self.weight, KernelDistance())
        return run.train("final", data, Phase(objective))


class AlignedRisk(Objective):
    """If it `adapts`, the held-out domain's unlabeled rows are one more environment to match."""

    needs_features = True

    def __init__(
        self, task: Task, weight: float, distance: nn.Module, adapts: bool = False
    ) -> None:
        super().__init__(task)
        self.weight, self.distance = weight, distance
        self.uses_unlabeled, self.min_envs = adapts, 1 if adapts else 2

    def forward(self, net: Network, batch: Batch) -> Tensor:
        out = Outputs.of(self.task, net, batch)
        risk, penalty = batch.env_means(out.losses).mean(), self.penalty(net, out.features, batch)
        self.log(risk=risk, penalty=penalty)
        return risk + self.weight * penalty

    def penalty(self, net: Network, features: Tensor, batch: Batch) -> Tensor:
        if not self.uses_unlabeled:
            return self.distance(features, batch.members)
        target, _ = net.with_features(batch.unlabeled)
        members = torch.block_diag(batch.members, target.new_ones(1, len(target)))
        return self.distance(torch.cat([features, target]), members)


class MixturesAlignedRisk(AlignedRisk):
    """Each environment is cut at a random row, and gives one part to each of two mixtures."""

    def penalty(self, net: Network, features: Tensor, batch: Batch) -> Tensor:
        sizes = batch.members.sum(1)
        first = batch.ranks() < (torch.rand_like(sizes) * sizes).long()[batch.env]
        mixtures = torch.stack([first, ~first]).float()
        return self.distance(features, mixtures) * (mixtures.sum(1).min() > 1)
