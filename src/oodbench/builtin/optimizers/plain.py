"""The non-adaptive family."""

from typing import ClassVar

import torch

from oodbench.api import Network
from oodbench.builtin.optimizers.base import Descent, MomentumFactor, trainable


class SGD(Descent):
    """Stochastic gradient descent."""

    adaptive: ClassVar[bool] = False

    def build(self, net: Network) -> torch.optim.Optimizer:
        return torch.optim.SGD(trainable(net), self.lr, weight_decay=self.weight_decay, fused=True)


class Momentum(SGD):
    """SGD with heavy-ball momentum."""

    lookahead: ClassVar[bool] = False

    momentum: MomentumFactor = 0.9
    """γ."""

    def build(self, net: Network) -> torch.optim.Optimizer:
        opt = torch.optim.SGD(
            trainable(net),
            self.lr,
            self.momentum,
            weight_decay=self.weight_decay,
            nesterov=self.lookahead and self.momentum > 0,  # at 0 both are SGD, and torch objects
            fused=True,
        )
        # The fused kernel leaves new buffers uninitialised if loss scaling skips the first step.
        for parameter in trainable(net):
            opt.state[parameter]["momentum_buffer"] = torch.zeros_like(parameter)
        return opt


class Nesterov(Momentum):
    """SGD with Nesterov's momentum."""

    lookahead: ClassVar[bool] = True
