from typing import Annotated, ClassVar

import torch
from pydantic import NonNegativeFloat
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from oodbench.api import (
    Algorithm,
    Batch,
    InapplicableError,
    Network,
    Penalized,
    Phase,
    Rows,
    Run,
    Search,
    Step,
    Under,
)
from oodbench.builtin.algorithms.shared import Configured


class IGA(Algorithm):
    """Penalise the variance of the gradient across environments (Koyama and Yamaguchi, 2020)."""

    adjusts: ClassVar = Penalized.adjusts

    # At DomainBed's weights a network that trains from scratch stays at chance.
    weight: Annotated[
        NonNegativeFloat,
        Search(1e-3, 1, log=True),
        Under("domainbed", search=Search(10, 1e5, log=True), default=1000.0),
    ] = 0.03
    """λ, the penalty's weight."""

    def fit(self, run: Run, data: Rows) -> Network:
        return run.train("final", data, Phase(_AlignedGradients(run.task, self)))


class _AlignedGradients(Configured[IGA]):
    min_envs = 2

    def check(self, net: Network, rows: Rows) -> None:
        super().check(net, rows)
        if any(isinstance(m, nn.EmbeddingBag) and m.weight.requires_grad for m in net.modules()):
            raise InapplicableError("it takes second derivatives, which an EmbeddingBag lacks.")

    @sdpa_kernel(SDPBackend.MATH)  # fused attention has no second derivative
    def update(self, net: Network, batch: Batch, step: Step) -> None:
        risks = [self.losses(net, env).mean() for env in batch.by_env()]
        # Deviations sum to 0, so the mean's own gradient adds nothing.
        deviations = (g - g.detach().mean(0) for g in step.grads(risks, create_graph=True))
        penalty = torch.stack([deviation.square().sum() for deviation in deviations]).sum()
        risk = torch.stack(risks).mean()
        step.minimise(risk + self.method.weight * penalty)
        step.log(risk=risk, penalty=penalty)
