"""What every pretrained image model needs around it."""

from collections.abc import Callable, Sequence
from typing import Self

import numpy as np
import torch
from torch import Tensor, nn

from oodbench.api import Inputs, Network
from oodbench.api.images import fixed_backbone


class ImageFeatures(nn.Module):
    """Normalises images in [0, 1] as the backbone expects, and returns its pooled features."""

    mean: Tensor
    std: Tensor

    def __init__(
        self,
        backbone: nn.Module,
        mean: Sequence[float],
        std: Sequence[float],
        keep_statistics: bool,
        dropout: float = 0.0,
    ) -> None:
        super().__init__()
        self.backbone, self.dropout = backbone, nn.Dropout(dropout)
        self.keep_statistics = keep_statistics
        self.register_buffer("mean", torch.tensor(mean)[:, None, None])
        self.register_buffer("std", torch.tensor(std)[:, None, None])
        self.train()

    def forward(self, x: Tensor) -> Tensor:
        return self.dropout(self.backbone((x - self.mean) / self.std))

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        for module in self.modules() if self.keep_statistics else ():
            if isinstance(module, nn.modules.batchnorm._BatchNorm):
                module.training = False
        return self


def image_shape(inputs: Inputs) -> tuple[int, ...]:
    return tuple(inputs.read(np.arange(1)).shape[1:])


def with_frozen_backbone(
    backbone: Callable[[], nn.Module], net: Network, inputs: Inputs
) -> tuple[nn.Module, tuple[Tensor, ...]]:
    """Return what `Model.portable` does, for a network that trained on frozen features."""
    return nn.Sequential(fixed_backbone(backbone), net), (torch.zeros(2, *image_shape(inputs)),)
