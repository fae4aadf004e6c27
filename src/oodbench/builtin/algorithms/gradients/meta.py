"""Methods that try steps on a copy of the network."""

from itertools import cycle
from typing import Annotated

import torch
from pydantic import Field, NonNegativeFloat, PositiveInt
from torch import Tensor

from oodbench.api import Algorithm, Batch, Network, Phase, Rows, Run, Search, Step
from oodbench.builtin.algorithms.shared import Configured


class Fish(Algorithm):
    """Step on each environment in turn, then go part of that way (Shi et al., 2022).

    To second order, that raises the inner products of the environments' gradients.
    """

    share: Annotated[float, Field(gt=0, le=1), Search(choices=[0.05, 0.1, 0.5])] = 0.5
    """ε, the part of the way that the network goes."""

    def fit(self, run: Run, data: Rows) -> Network:
        return run.train("final", data, Phase(_InTurn(run.task, self)))


class MLDG(Algorithm):
    """Learn so that a step on one environment also helps another (Li et al., 2018)."""

    weight: Annotated[NonNegativeFloat, Search(0.1, 10, log=True)] = 1.0
    """β, the weight of the other environment's risk after the step."""
    held: Annotated[PositiveInt, Search(choices=[1, 2])] = 2
    """How many environments are set aside at each update, to be those others. One always stays."""

    def fit(self, run: Run, data: Rows) -> Network:
        return run.train("final", data, Phase(_LookingAhead(run.task, self)))


class _InTurn(Configured[Fish]):
    min_envs = 2

    def update(self, net: Network, batch: Batch, step: Step) -> None:
        inner, risks = step.inner(net), []
        for env in batch.by_env():
            inner.minimise(risk := self.losses(inner.net, env).mean())
            risks.append(risk.detach())
        inner.merge(self.method.share)
        step.log(risk=torch.stack(risks).mean())


class _LookingAhead(Configured[MLDG]):
    """To first order: the gradient after the inner step is applied as if taken before it."""

    min_envs = 2

    def update(self, net: Network, batch: Batch, step: Step) -> None:
        envs = batch.by_env()
        order = [envs[position] for position in torch.randperm(len(envs)).tolist()]
        cut = max(1, len(envs) - self.method.held)
        total: list[Tensor] = []
        risks = []
        for trained, held in zip(order[:cut], cycle(order[cut:])):
            grads = step.grads(risk := self.losses(net, trained).mean())
            inner = step.inner(net, fresh=True)
            inner.apply(grads)
            after = inner.grads(held_risk := self.losses(inner.net, held).mean())
            both = torch._foreach_add(grads, after, alpha=self.method.weight)
            total = list(torch._foreach_add(total, both) if total else both)
            risks.append(torch.stack([risk, held_risk]).detach())
        step.apply(torch._foreach_div(total, len(envs)))
        risk, held_risk = torch.stack(risks).mean(0)
        step.log(risk=risk, held_risk=held_risk)
