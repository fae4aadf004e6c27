from typing import Annotated, ClassVar

import torch
from pydantic import Field

from oodbench.api import Network, Optimizer, Search


class Adagrad(Optimizer):
    """Divide each step by the root of all squared gradients so far (Duchi et al., 2011)."""

    adaptive: ClassVar[bool] = True

    lr: Annotated[float, Field(gt=0), Search(1e-3, 1, log=True)] = 0.1
    """The learning rate."""

    def build(self, net: Network) -> torch.optim.Optimizer:
        return torch.optim.Adagrad(net.parameters(), self.lr)
