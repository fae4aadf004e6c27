from typing import Annotated

import torch
from pydantic import Field, NonNegativeFloat, PositiveFloat
from torch import Tensor, nn

from oodbench.api import Algorithm, Batch, Network, Phase, Rows, Run, Search, Step
from oodbench.builtin.algorithms.shared import Configured, head_of


class Transfer(Algorithm):
    """Learn features on which all nearby heads do alike in every environment (Zhang et al., 2021).

    The gap is the highest environment's risk minus the lowest, under the worst head found.
    """

    weight: Annotated[NonNegativeFloat, Search(0.01, 10, log=True)] = 1.0
    """λ, the gap's weight."""
    radius: Annotated[PositiveFloat, Search(0.1, 3), Field(examples=[1e-4])] = 2.0
    """δ, how far the worst head's weights may lie from the network's own."""
    ascent_steps: Annotated[int, Field(ge=1, le=1000), Search(choices=[1, 2, 5, 10])] = 10
    """Steps of projected gradient ascent that look for the worst head, after each update."""
    ascent_rate: Annotated[PositiveFloat, Search(10**-4.5, 10**-2.5, log=True)] = 1e-3
    """The rate of that ascent."""

    def fit(self, run: Run, data: Rows) -> Network:
        return run.train("final", data, Phase(_Transferable(run.task, self)))


class _Transferable(Configured[Transfer]):
    min_envs = 2
    needs_features = True

    def setup(self, net: Network, width: int) -> None:
        self.worst = head_of(net)

    def update(self, net: Network, batch: Batch, step: Step) -> None:
        step.minimise(risk := self.losses(net, batch).mean(), net)
        gap = self._gap(net.features(batch.x), batch)
        step.minimise(self.method.weight * gap, net.features)
        step.log(risk=risk, gap=gap)
        with torch.no_grad():
            features = net.features(batch.x)
        self._find_worst(net, features, batch)

    def _gap(self, features: Tensor, batch: Batch) -> Tensor:
        risks = batch.env_means(self.task.losses(self.worst(features), batch.y))
        return risks.amax() - risks.amin()

    def _find_worst(self, net: Network, features: Tensor, batch: Batch) -> None:
        method = self.method
        named = {name: p for name, p in self.worst.named_parameters() if p.requires_grad}
        worst: list[Tensor] = list(named.values())
        centre = [net.get_parameter(name).detach() for name in named]
        with torch.no_grad():
            torch._foreach_copy_(worst, centre)
        for _ in range(method.ascent_steps):
            gap = self._gap(features, batch)
            slopes = torch.autograd.grad(gap, worst, materialize_grads=True)
            with torch.no_grad():
                torch._foreach_add_(worst, slopes, alpha=method.ascent_rate * method.weight)
                distance = nn.utils.get_total_norm(torch._foreach_sub(worst, centre))
                excess = 1 - method.radius / distance.clamp(min=method.radius)
                for parameter, own in zip(worst, centre, strict=True):
                    parameter.lerp_(own, excess)
