"""The shape that every model has."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

State = dict[str, Tensor]
Visit = Callable[[int, Tensor], Tensor | None]


class Network(nn.Module):
    """`features` maps inputs to [rows, width], and `head` maps those to [rows, outputs].

    A subclass's `forward` is what trains, is scored and is exported. Under AMP only `features`
    runs in low precision. Its result, and all that follows, is fp32.
    """

    context_rows: int | None = None
    """For a network whose prediction depends on the other rows of a pass. It is then evaluated on
    passes of this many rows of one split, in a fixed random order."""

    def __init__(
        self, features: nn.Module, head: nn.Module, taps: Sequence[nn.Module] | None = None
    ) -> None:
        """`taps` are the modules that end the blocks of `features`, from the input on.

        Those of a `Sequential` are found without help.
        """
        super().__init__()
        self.features = features
        self.head = head
        self.taps = tuple(_block_ends(features) if taps is None else taps)

    def forward(self, x: Any) -> Tensor:
        return self.head(self.features(x))

    @property
    def learns_features(self) -> bool:
        """False for a linear or a frozen model, where only the head trains."""
        return any(parameter.requires_grad for parameter in self.features.parameters())

    def with_features(self, x: Any) -> tuple[Tensor, Tensor]:
        """Return the features and the outputs of one pass."""
        if type(self).forward is Network.forward:
            features = self.features(x)
            return features, self.head(features)
        seen: list[Tensor] = []
        with self.features.register_forward_hook(lambda _, __, result: seen.append(result)):
            outputs = self(x)
        return (seen[-1] if seen else self.features(x)), outputs

    def from_features(self, features: Tensor) -> Tensor:
        """Return the outputs for features that a method has changed."""
        if type(self).forward is Network.forward:
            return self.head(features)
        own, self.features = self.features, nn.Identity()
        try:
            return self(features)
        finally:
            self.features = own

    @contextmanager
    def tapping(self, visit: Visit) -> Iterator[None]:
        """Call `visit(position, values)` with each tap's result, in fp32, in passes made inside.

        A tensor that it returns takes the result's place. On text a batch may take several passes.
        """
        with ExitStack() as hooks:
            for position, tap in enumerate(self.taps):
                hooks.enter_context(tap.register_forward_hook(partial(_visit, visit, position)))
            yield


def _visit(visit: Visit, position: int, module: nn.Module, inputs: Any, result: Any) -> Any:
    values = result[0] if isinstance(result, tuple) else result
    with torch.autocast(values.device.type, enabled=False):
        changed = visit(position, values.float())
    if changed is None:
        return None
    changed = changed.to(values.dtype)
    return (changed, *result[1:]) if isinstance(result, tuple) else changed


def _block_ends(features: nn.Module) -> list[nn.Module]:
    """A block is a layer with a matrix of weights, and what follows it up to any pooling."""
    ends: list[nn.Module] = []
    is_open = False
    for layer in _in_sequence(features):
        if any(parameter.ndim > 1 for parameter in layer.parameters()):
            ends.append(layer)
            is_open = True
        elif isinstance(layer, nn.Flatten) or "Pool" in type(layer).__name__:
            is_open = False
        elif is_open:
            ends[-1] = layer
    return ends


def _in_sequence(module: nn.Module) -> Iterator[nn.Module]:
    if not isinstance(module, nn.Sequential):
        yield module
        return
    for child in module:
        yield from _in_sequence(child)
