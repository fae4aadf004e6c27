from typing import Annotated, ClassVar

import torch
import torch.nn.functional as F
from pydantic import Field, NonNegativeFloat, NonNegativeInt
from torch import Tensor

from oodbench.api import (
    Algorithm,
    Batch,
    Network,
    Penalized,
    Phase,
    Rows,
    Run,
    Search,
    Steps,
    Under,
)
from oodbench.builtin.algorithms.shared import Annealed, LastLayer, head_of


class Fishr(Algorithm):
    """Match the variances of the last layer's gradients across environments (Ramé et al., 2022)."""

    adjusts: ClassVar = Penalized.adjusts

    weight: Annotated[NonNegativeFloat, Search(10, 1e4, log=True)] = 1000.0
    """λ, the penalty's weight."""
    anneal: Annotated[
        NonNegativeInt, Search(0, Steps(0.5)), Under("domainbed", search=Search(0, 4999))
    ] = 1500
    """The step at which the penalty begins. Its default is at most half of `steps`."""
    decay: Annotated[float, Field(ge=0, lt=1), Search(0.9, 0.99)] = 0.95
    """γ, the decay of each environment's running variances."""

    def fit(self, run: Run, data: Rows) -> Network:
        return run.train("final", data, Phase(_MatchedVariances(run.task, self, self.anneal)))


class _MatchedVariances(Annealed[Fishr]):
    min_envs = 2
    sums: Tensor

    def setup(self, net: Network, width: int) -> None:
        features = next(net.parameters()).new_zeros(1, width)
        layer = LastLayer.of(head_of(net).eval(), features)
        shape = self.envs, layer.result.shape[1], layer.inputs.shape[1] + 1
        self.register_buffer("sums", torch.zeros(shape))

    def forward(self, net: Network, batch: Batch) -> Tensor:
        layer, penalised = LastLayer.of(net, batch.x), batch.step >= self.anneal
        losses = self.task.losses(layer.outputs, batch.y)
        [errors] = torch.autograd.grad(losses.sum(), layer.result, None, True, penalised)
        with torch.set_grad_enabled(penalised):
            variances = _variances(errors, F.pad(layer.inputs, (0, 1), value=1), batch)
            sums = variances.add(self.sums[batch.env_ids], alpha=self.method.decay)
            penalty = (sums - sums.detach().mean(0)).square().mean()
        self.sums.index_copy_(0, batch.env_ids, sums.detach())
        self.log(risk=(risk := losses.mean()), penalty=penalty)
        return risk + self.method.weight * penalty if penalised else risk


def _variances(errors: Tensor, inputs: Tensor, batch: Batch) -> Tensor:
    """Return [environments, outputs, inputs]: the variance over rows of errors ⊗ inputs.

    That product is a row's gradient in a linear layer, and need never be formed.
    """
    weighted = batch.shares[:, None] * errors.T
    return (weighted * errors.T) @ inputs.square() - (weighted @ inputs).square()
