"""Networks that take a context: a mean over rows of the same environment."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from oodbench.api import InapplicableError, Network
from oodbench.builtin.algorithms.shared import head_of

Pool = Callable[[Tensor], Tensor]
"""From a summary of each row to each row's context, both [rows, ...]."""


def over_pass(values: Tensor) -> Tensor:
    return values.mean(0, keepdim=True).expand_as(values)


class ContextInHead(Network):
    """The head reads each row's features, and beside them the context of their summaries."""

    def __init__(self, net: Network, summarise: Callable[[int], nn.Module]) -> None:
        super().__init__(net.features, head_of(net), net.taps)
        layer = first_layer(head := self.head.get_submodule("head"))
        if not isinstance(layer, nn.Linear) or layer.weight is not next(head.parameters()):
            raise InapplicableError("it adds inputs to the head, which must begin with nn.Linear.")
        self.summary = summarise(layer.in_features)
        _add_inputs(layer, layer.in_features)

    def forward(self, x: Any, pool: Pool = over_pass) -> Tensor:
        features = self.features(x)
        return self.head(torch.cat([features, pool(self.summary(features))], 1))


class ContextInImage(Network):
    """The first convolution reads the context of the images' summaries as one more channel."""

    def __init__(self, net: Network, layer: nn.Conv2d, summary: nn.Module) -> None:
        super().__init__(net.features, head_of(net), net.taps)
        self.summary = summary
        self._entry = next(name for name, part in net.features.named_modules() if part is layer)
        _add_inputs(layer, 1)

    def forward(self, x: Tensor, pool: Pool = over_pass) -> Tensor:
        def with_context(layer: nn.Module, images: tuple[Tensor, ...]) -> Tensor:
            return torch.cat([*images, pool(self.summary(*images))], 1)

        # A model may first normalise its images, which it can do only for their own channels.
        with self.features.get_submodule(self._entry).register_forward_pre_hook(with_context):
            return self.head(self.features(x))


def first_layer(module: nn.Module) -> nn.Module | None:
    """Return the first convolution or linear layer."""
    return next((m for m in module.modules() if isinstance(m, nn.Conv2d | nn.Linear)), None)


def _add_inputs(layer: nn.Linear | nn.Conv2d, count: int) -> None:
    """Their weights start at 0, so that a pretrained network starts as it was."""
    padding = [0, 0] * (layer.weight.ndim - 2) + [0, count]
    layer.weight = nn.Parameter(F.pad(layer.weight.detach(), padding))
    if isinstance(layer, nn.Linear):
        layer.in_features += count
    else:
        layer.in_channels += count
