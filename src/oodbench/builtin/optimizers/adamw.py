from typing import Annotated

import torch
from pydantic import Field

from oodbench.api import Network, Search
from oodbench.builtin.optimizers.adaptive import Adam
from oodbench.builtin.optimizers.base import trainable

# Decoupled decay is scaled by the learning rate alone, so it needs far larger values.
DecoupledDecay = Annotated[float, Field(ge=0), Search(1e-4, 1, log=True)]


class AdamW(Adam):
    """Adam with decoupled weight decay (Loshchilov and Hutter, 2019)."""

    weight_decay: DecoupledDecay = 0.01
    """λ: each step multiplies θ by 1 − ηλ."""
    decay_vectors: bool = True
    """False spares biases and normalisation layers, as WILDS does on text."""

    def build(self, net: Network) -> torch.optim.Optimizer:
        by_decay: dict[float, list[torch.Tensor]] = {}
        for parameter in trainable(net):
            decays = self.decay_vectors or parameter.ndim > 1
            by_decay.setdefault(self.weight_decay * decays, []).append(parameter)
        groups = [{"params": group, "weight_decay": decay} for decay, group in by_decay.items()]
        return torch.optim.AdamW(groups, self.lr, (self.beta1, self.beta2), self.eps, fused=True)
