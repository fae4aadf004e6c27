"""Models that train from scratch."""

import math
from typing import Annotated, Literal

from pydantic import Field
from torch import nn

from oodbench.api import Model, Network, Task, UserError

Width = Annotated[int, Field(gt=0, le=16_384)]
Depth = Annotated[int, Field(gt=0, le=100)]

_MOST_WEIGHTS = 10**9


class Linear(Model):
    """One linear layer on the flattened input."""

    bias: bool = True
    """Whether it has an intercept."""

    def build(self, task: Task) -> Network:
        return Network(nn.Flatten(), nn.Linear(input_width(task), task.outputs, self.bias))


class MLP(Model):
    """A ReLU network on the flattened input."""

    width: Width = 256
    """Units in each hidden layer."""
    depth: Depth = 2
    """Hidden layers."""
    dropout: Annotated[float, Field(ge=0, lt=1)] = 0.0
    """Share of each hidden layer's units that are dropped."""
    init: Literal["torch", "xavier"] = "torch"
    """`xavier` is Xavier-uniform weights and zero biases, as in the IRM paper."""

    def build(self, task: Task) -> Network:
        features = nn.Sequential(nn.Flatten())
        for inputs in layer_inputs(input_width(task), self.width, self.depth):
            features.extend([self._layer(inputs, self.width), nn.ReLU(), nn.Dropout(self.dropout)])
        return Network(features, self._layer(self.width, task.outputs))

    def _layer(self, inputs: int, outputs: int) -> nn.Linear:
        layer = nn.Linear(inputs, outputs)
        if self.init == "xavier":
            nn.init.xavier_uniform_(layer.weight)
            nn.init.zeros_(layer.bias)
        return layer


class ConvNet(Model):
    """DomainBed's MNIST network: four blocks of convolution, ReLU and GroupNorm."""

    width: Annotated[int, Field(gt=0, le=1024, multiple_of=8)] = 64
    """Channels of the first block. The others have twice as many."""

    def build(self, task: Task) -> Network:
        if task.modality != "image":
            raise UserError(f'"convnet" needs images, and this dataset has {task.modality} inputs.')
        features, channels, wide = nn.Sequential(), task.shape[0], 2 * self.width
        for width, stride in ((self.width, 1), (wide, 2), (wide, 1), (wide, 1)):
            convolution = nn.Conv2d(channels, width, 3, stride, padding=1)
            features.extend([convolution, nn.ReLU(inplace=True), nn.GroupNorm(8, width)])
            channels = width
        features.extend([nn.AdaptiveAvgPool2d(1), nn.Flatten()])
        return Network(features, nn.Linear(channels, task.outputs))


def input_width(task: Task) -> int:
    if task.modality == "text":
        raise UserError('This dataset has text inputs. Use model = { name = "transformers" }.')
    return math.prod(task.shape)


def layer_inputs(inputs: int, width: int, depth: int) -> list[int]:
    """Return each hidden layer's number of inputs, unless the network is too large to allocate."""
    widths = [inputs] + [width] * (depth - 1)
    if (weights := sum(widths) * width) > _MOST_WEIGHTS:
        raise UserError(
            f"This model would have {weights:,} weights, and the limit is {_MOST_WEIGHTS:,}. "
            "Lower its `width` or `depth`."
        )
    return widths
