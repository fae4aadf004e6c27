from typing import Annotated, ClassVar

import torch
from pydantic import Field

from oodbench.api import Network, Optimizer, Search, Under


class Lion(Optimizer):
    """Step by the sign of a momentum (Chen et al., 2023).

    Every weight moves by the full rate, so the rate is lower than AdamW's and the decay higher.
    """

    adaptive: ClassVar[bool] = True

    lr: Annotated[
        float,
        Field(gt=0),
        Search(1e-5, 1e-2, log=True),
        Under("fine-tuning", search=Search(1e-7, 1e-4, log=True), default=1e-5),
    ] = 1e-4
    """η, the learning rate."""
    weight_decay: Annotated[float, Field(ge=0), Search(1e-3, 3, log=True)] = 0.0
    """λ: each step multiplies θ by 1 − ηλ."""
    beta1: Annotated[float, Field(ge=0, lt=1), Search(0.8, 0.99, complement=True)] = 0.9
    """β₁, the momentum's share against the gradient's, under the sign."""
    beta2: Annotated[float, Field(ge=0, lt=1), Search(0.9, 0.999, complement=True)] = 0.99
    """β₂, the decay of the momentum."""

    def build(self, net: Network) -> torch.optim.Optimizer:
        from pytorch_optimizer import Lion

        return Lion(net.parameters(), self.lr, (self.beta1, self.beta2), self.weight_decay)
