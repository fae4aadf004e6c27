"""The non-adaptive family."""

from typing import Annotated, ClassVar

import torch
from pydantic import Field

from oodbench.api import Network, Search, Under
from oodbench.builtin.optimizers.base import STUDY_RATES, Descent, MomentumFactor, trainable


class SGD(Descent):
    """Stochastic gradient descent."""

    adaptive: ClassVar[bool] = False

    lr: Annotated[
        float,
        Field(gt=0),
        Search(1e-4, 1e-1, log=True),
        Under("scratch", "frozen", search=Search(1e-2, 3, log=True), default=0.1),
        STUDY_RATES,
    ] = 1e-3
    """η, the learning rate."""

    def build(self, net: Network) -> torch.optim.Optimizer:
        return torch.optim.SGD(trainable(net), self.lr, weight_decay=self.weight_decay, fused=True)


class Momentum(SGD):
    """SGD with heavy-ball momentum."""

    lookahead: ClassVar[bool] = False

    lr: Annotated[
        float,
        Field(gt=0),
        Search(1e-5, 1e-2, log=True),
        Under("scratch", "frozen", search=Search(1e-3, 1, log=True), default=0.03),
        STUDY_RATES,
    ] = 1e-3
    """η, the learning rate."""
    momentum: Annotated[MomentumFactor, Search(0.5, 0.99, complement=True)] = 0.9
    """γ."""

    def build(self, net: Network) -> torch.optim.Optimizer:
        return torch.optim.SGD(
            trainable(net),
            self.lr,
            self.momentum,
            weight_decay=self.weight_decay,
            nesterov=self.lookahead and self.momentum > 0,  # at 0 both are SGD, and torch objects
            fused=True,
        )


class Nesterov(Momentum):
    """SGD with Nesterov's momentum."""

    lookahead: ClassVar[bool] = True
