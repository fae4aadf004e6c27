"""An information bottleneck, as a penalty on the variance of the features."""

from typing import Annotated, ClassVar

from pydantic import NonNegativeFloat
from torch import Tensor

from oodbench.api import (
    Algorithm,
    Batch,
    Network,
    Outputs,
    Penalized,
    Phase,
    Rows,
    Run,
    Search,
    Task,
    Under,
)
from oodbench.builtin.algorithms.risks.irm import IRM
from oodbench.builtin.algorithms.shared import Anneal, Annealed

_PEERS_WEIGHTS = Under("domainbed", search=Search(0.1, 1e5, log=True))


class IBERM(Algorithm):
    """Penalise the variance of the features within each environment (Ahuja et al., 2021)."""

    adjusts: ClassVar = Penalized.adjusts

    weight: Annotated[NonNegativeFloat, Search(0.1, 1e4, log=True), _PEERS_WEIGHTS] = 100.0
    """γ, the variance's weight."""
    anneal: Anneal = 500
    """The step at which that penalty begins. Its default is at most half of `steps`."""

    def fit(self, run: Run, data: Rows) -> Network:
        return run.train("final", data, Phase(_Bottleneck(run.task, self, self.anneal)))


class IBIRM(IBERM):
    """IRM's penalty, and one on the variance of the features (Ahuja et al., 2021)."""

    irm_weight: Annotated[NonNegativeFloat, Search(1, 1e4, log=True), _PEERS_WEIGHTS] = 100.0
    """λ, the weight of IRM's penalty."""
    irm_anneal: Anneal = 500
    """The step before which that weight is 1. Its default is at most half of `steps`."""

    def fit(self, run: Run, data: Rows) -> Network:
        return run.train("final", data, Phase(_InvariantBottleneck(run.task, self)))


class _Bottleneck(Annealed[IBERM]):
    needs_features = True

    def forward(self, net: Network, batch: Batch) -> Tensor:
        return self.loss(Outputs.of(self.task, net, batch), batch)

    def loss(self, out: Outputs, batch: Batch) -> Tensor:
        members = batch.members
        centred = out.features - members.T @ batch.env_means(out.features)
        variance = (members / (members.sum(1, True) - 1).clamp(min=1) @ centred.square()).mean()
        self.log(risk=(risk := batch.env_means(out.losses).mean()), variance=variance)
        return risk + self.method.weight * variance if batch.step >= self.anneal else risk


class _InvariantBottleneck(_Bottleneck):
    def __init__(self, task: Task, method: IBIRM) -> None:
        super().__init__(task, method, method.anneal)
        self.irm = IRM(weight=method.irm_weight, anneal=method.irm_anneal)
        self.reset_optimizer_at = method.anneal, method.irm_anneal
        self.penalty_from = max(self.reset_optimizer_at)

    def loss(self, out: Outputs, batch: Batch) -> Tensor:
        self.log(penalty=(penalty := self.irm.penalty(out, batch)))
        weight = self.irm.weight if batch.step >= self.irm.anneal else 1.0
        return super().loss(out, batch) + weight * penalty
