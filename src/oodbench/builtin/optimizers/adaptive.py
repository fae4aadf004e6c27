"""The adaptive family."""

from typing import Annotated, ClassVar

import torch
from pydantic import Field

from oodbench.api import SMALL_IMAGES, Network, Search, Under
from oodbench.builtin.optimizers.base import (
    NOT_IN_DOMAINBED,
    STUDY_RATES,
    AdaptiveRate,
    Descent,
    Fraction,
    MomentumFactor,
    trainable,
)

Decay = Annotated[Fraction, Under("optimizer-study", search=Search(0, 0.999))]
SquareDecay = Annotated[Decay, Search(0.9, 0.9999, complement=True)]
Epsilon = Annotated[float, Field(gt=0), Search(1e-8, 1e-3, log=True), NOT_IN_DOMAINBED]


class RMSprop(Descent):
    """Steps divided by the gradient's running root mean square, with momentum."""

    adaptive: ClassVar[bool] = True

    lr: Annotated[
        float,
        Field(gt=0),
        Search(3e-5, 3e-2, log=True),
        Under("fine-tuning", search=Search(3e-7, 3e-4, log=True), default=2e-5),
        STUDY_RATES,
    ] = 1e-3
    """η, the learning rate."""
    momentum: Annotated[MomentumFactor, Search(0, 0.9, complement=True)] = 0.0
    """γ."""
    alpha: SquareDecay = 0.99
    """α, the decay of the mean square."""
    eps: Epsilon = 1e-8
    """ε, added outside the root."""

    def build(self, net: Network) -> torch.optim.Optimizer:
        return torch.optim.RMSprop(trainable(net), **self.model_dump(), foreach=True)


class Adam(Descent):
    """Adam (Kingma and Ba, 2015), with weight decay in the gradient."""

    adaptive: ClassVar[bool] = True

    lr: Annotated[
        AdaptiveRate,
        STUDY_RATES,
        Under("domainbed", search=Search(1e-5, 10**-3.5, log=True), default=5e-5),
        Under(
            "domainbed", search=Search(10**-4.5, 10**-2.5, log=True), default=1e-3, on=SMALL_IMAGES
        ),
    ] = 1e-3
    """η, the learning rate."""
    beta1: Annotated[Decay, Search(0.5, 0.99, complement=True)] = 0.9
    """β₁, the decay of the mean gradient."""
    beta2: SquareDecay = 0.999
    """β₂, the decay of the mean square."""
    eps: Epsilon = 1e-8
    """ε, added outside the root."""

    def build(self, net: Network) -> torch.optim.Optimizer:
        betas = (self.beta1, self.beta2)
        return torch.optim.Adam(
            trainable(net), self.lr, betas, self.eps, self.weight_decay, fused=True
        )
