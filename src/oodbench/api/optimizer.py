"""The kind of plugin that turns gradients into steps."""

import typing
from abc import abstractmethod
from collections.abc import Callable
from typing import ClassVar

import torch
from torch import Tensor

from oodbench.api.network import Network, State
from oodbench.plugin.settings import Plugin


class Optimizer(Plugin):
    """Builds the torch optimizer that takes every step of a trial."""

    kind: ClassVar[str] = "optimizer"
    adaptive: ClassVar[bool | None] = None
    """Whether it scales steps by gradient statistics. Reports compare the two families."""
    needs_closure: ClassVar[bool] = False
    """Whether `step` takes several gradients, as SAM does. That rules out fp16."""

    @abstractmethod
    def build(self, net: Network) -> torch.optim.Optimizer: ...

    def step(self, opt: torch.optim.Optimizer, closure: Callable[[], Tensor]) -> None:
        """Make one update, if `needs_closure`. Each call of `closure` recomputes the gradients.

        Only its first call in a step changes BatchNorm statistics and the objective's state.
        """
        opt.step(typing.cast("Callable[[], float]", closure))

    def weights(self, opt: torch.optim.Optimizer, net: Network) -> State:
        """Return the weights to evaluate, leaving the network as it is."""
        return net.state_dict()
