"""Contrastive adversarial domain bottlenecks."""

from typing import Annotated

from pydantic import NonNegativeFloat, PositiveFloat
from torch import Tensor

from oodbench.api import Algorithm, Batch, Network, Outputs, Phase, Rows, Run, Search
from oodbench.builtin.algorithms.shared import (
    Configured,
    ForClasses,
    masked_mean,
    others,
    require_small_batches,
    same,
)

_BASE_TEMPERATURE = 0.07  # the supervised contrastive loss's, to which the weights are tuned
_NEVER = -1e30  # unlike −∞, it leaves a row without any neighbour a finite gradient


class CAD(Algorithm):
    """Make each row's nearest features those of other environments (Ruan et al., 2022)."""

    weight: Annotated[NonNegativeFloat, Search(1e-4, 100, log=True)] = 0.1
    """λ, the bottleneck's weight."""
    temperature: Annotated[PositiveFloat, Search(choices=[0.05, 0.1])] = 0.1
    """τ, which divides the inner products of features."""

    def candidates(self, batch: Batch) -> Tensor:
        """Return [rows, rows]: which rows each may pick as its neighbour."""
        return others(batch)

    def fit(self, run: Run, data: Rows) -> Network:
        require_small_batches(run, data)
        return run.train("final", data, Phase(_Bottleneck(run.task, self)))


class CondCAD(ForClasses, CAD):
    """CAD among the rows of each class (Ruan et al., 2022)."""

    def candidates(self, batch: Batch) -> Tensor:
        return others(batch) & same(batch.y)


class _Bottleneck(Configured[CAD]):
    """The penalty is −log P(a row's neighbour is of another environment)."""

    min_envs = 2
    needs_features = True

    def forward(self, net: Network, batch: Batch) -> Tensor:
        out, temperature = Outputs.of(self.task, net, batch), self.method.temperature
        candidates = self.method.candidates(batch)
        foreign = candidates & ~same(batch.env)
        affinities = out.features @ out.features.T / temperature
        to_any, to_foreign = (
            affinities.masked_fill(~among, _NEVER).logsumexp(1) for among in (candidates, foreign)
        )
        penalty = temperature / _BASE_TEMPERATURE * masked_mean(to_any - to_foreign, foreign.any(1))
        self.log(risk=(risk := out.losses.mean()), penalty=penalty)
        return risk + self.method.weight * penalty
