"""What the engine offers an objective that makes its own update."""

from collections.abc import Sequence
from typing import Any, Protocol

from torch import Tensor, nn


class Descent(Protocol):
    """Steps of the study's own optimizer, with its schedule, clipping and loss scaling.

    Gradients come as a list, a tensor for each trainable parameter of `parts`, in their order.
    """

    def minimise(self, loss: Tensor, *parts: nn.Module) -> None:
        """Take a step down `loss` in `parts`: by default the network and the objective."""

    def grads(
        self, losses: Tensor | Sequence[Tensor], *parts: nn.Module, create_graph: bool = False
    ) -> list[Tensor]:
        """Return each loss's gradient in `parts`, by default the network.

        One loss gives the parameters' own shapes, and several give [losses, *shape]. Each costs a
        pass back through its graph, so losses of `batch.by_env()` are cheaper than `env_means`.
        """

    def apply(self, grads: Sequence[Tensor], *parts: nn.Module) -> None:
        """Take a step as if these were the gradients in `parts`, by default the network."""


class Inner(Descent, Protocol):
    """A copy to take inner steps on, which has an optimizer of its own."""

    net: Any

    def merge(self, share: float) -> None:
        """Move the original's weights and statistics this share of the way to the copy's."""


class Step(Descent, Protocol):
    """One call of `Objective.update`."""

    def inner(self, net: nn.Module, fresh: bool = False) -> Inner:
        """Return a copy that has `net`'s weights. `fresh` also clears its optimizer's state."""

    def log(self, **terms: Tensor | float) -> None:
        """Record terms of the loss, as `Objective.log` does."""
