"""Stepping only in the weights whose gradients the environments agree on."""

from abc import abstractmethod
from typing import Annotated

import torch
from pydantic import Field, PositiveFloat
from torch import Tensor

from oodbench.api import Algorithm, Batch, Network, Phase, Rows, Run, Search, Step
from oodbench.builtin.algorithms.shared import Configured


class _Masking(Algorithm):
    @abstractmethod
    def mask(self, grads: Tensor, agreement: Tensor) -> Tensor:
        """Weigh a parameter's entries, given its [environments, ...] gradients.

        `agreement` is the size of the mean of their signs, from 0 to 1.
        """

    def fit(self, run: Run, data: Rows) -> Network:
        return run.train("final", data, Phase(_Masked(run.task, self)))


class ANDMask(_Masking):
    """Keep the gradients whose signs agree across environments (Parascandolo et al., 2021)."""

    threshold: Annotated[float, Field(gt=0, le=1, examples=[1e-3]), Search(0.5, 1)] = 1.0
    """τ, the least size of the mean sign. At 1, all environments must agree."""

    def mask(self, grads: Tensor, agreement: Tensor) -> Tensor:
        return agreement.ge_(self.threshold)


class SANDMask(_Masking):
    """A smooth AND-mask, which also asks gradients to agree in size (Shahtalebi et al., 2021)."""

    threshold: Annotated[float, Field(ge=0, lt=1), Search(0, 0.99)] = 0.5
    """τ, the size of the mean sign up to which a gradient is dropped."""
    sharpness: Annotated[PositiveFloat, Search(1e-3, 1e5, log=True)] = 10.0
    """k: the mask is tanh(k × the agreement beyond τ ÷ the gradients' variance)."""

    def mask(self, grads: Tensor, agreement: Tensor) -> Tensor:
        variance = (grads - grads.mean(0)).square_().sum(0).div_(len(grads) - 1)
        excess = agreement.sub_(self.threshold).relu_().mul_(self.sharpness)
        return excess.div_(variance.clamp_(min=1e-30)).tanh_()


class _Masked(Configured[_Masking]):
    min_envs = 2

    def update(self, net: Network, batch: Batch, step: Step) -> None:
        risks = [self.losses(net, env).mean() for env in batch.by_env()]
        masked, shares = [], []
        for grads in step.grads(risks):
            mask = self.method.mask(grads, grads.sign().mean(0).abs_())
            shares.append(mask.mean())
            masked.append(grads.mean(0).mul_(mask).div_(shares[-1] + 1e-10))
        step.apply(masked)
        step.log(kept=torch.stack(shares).mean())
