"""The adaptive family."""

from typing import ClassVar

import torch

from oodbench.api import Network
from oodbench.builtin.optimizers.base import Decay, Descent, Epsilon, MomentumFactor, trainable


class RMSprop(Descent):
    """Steps divided by the gradient's running root mean square, with momentum."""

    adaptive: ClassVar[bool] = True

    momentum: MomentumFactor = 0.0
    """γ."""
    alpha: Decay = 0.99
    """α, the decay of the mean square."""
    eps: Epsilon = 1e-8
    """ε, added outside the root."""

    def build(self, net: Network) -> torch.optim.Optimizer:
        return torch.optim.RMSprop(trainable(net), **self.model_dump(), foreach=True)


class Adam(Descent):
    """Adam (Kingma and Ba, 2015), with weight decay in the gradient."""

    adaptive: ClassVar[bool] = True

    beta1: Decay = 0.9
    """β₁, the decay of the mean gradient."""
    beta2: Decay = 0.999
    """β₂, the decay of the mean square."""
    eps: Epsilon = 1e-8
    """ε, added outside the root."""

    def build(self, net: Network) -> torch.optim.Optimizer:
        betas = (self.beta1, self.beta2)
        return torch.optim.Adam(
            trainable(net), self.lr, betas, self.eps, self.weight_decay, fused=True
        )
