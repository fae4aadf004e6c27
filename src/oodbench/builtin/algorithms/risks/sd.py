from typing import Annotated

from pydantic import NonNegativeFloat
from torch import Tensor

from oodbench.api import Algorithm, Batch, Network, Phase, Rows, Run, Search
from oodbench.builtin.algorithms.shared import Configured, LastLayer


class SD(Algorithm):
    """Spectral decoupling: penalise the squared logits (Pezeshki et al., 2021)."""

    weight: Annotated[NonNegativeFloat, Search(1e-5, 0.1, log=True)] = 0.1
    """λ, the penalty's weight."""

    def fit(self, run: Run, data: Rows) -> Network:
        return run.train("final", data, Phase(_DecoupledRisk(run.task, self)))


class _DecoupledRisk(Configured[SD]):
    uses_envs = False
    additive = True

    def forward(self, net: Network, batch: Batch) -> Tensor:
        layer = LastLayer.of(net, batch.x)
        risk, penalty = (
            self.task.losses(layer.outputs, batch.y).mean(),
            layer.result.square().mean(),
        )
        self.log(risk=risk, penalty=penalty)
        return risk + self.method.weight * penalty
