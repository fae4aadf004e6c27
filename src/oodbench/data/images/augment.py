"""Augmentation with a draw for each image, distributed as torchvision's, run on the device.

Every draw is made on the host from the step's generator, so a batch is the same on any device.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

_RATIOS = (3 / 4, 4 / 3)
_ATTEMPTS = 10


@dataclass(frozen=True)
class Draws:
    """The random choices for a batch. Each array has one row an image."""

    crops: NDArray
    """[images, attempts, 4], uniform in [0, 1): area, aspect ratio, top and left."""
    flips: NDArray
    amounts: NDArray
    """[images, 4]: the factors of brightness, contrast and saturation, and the turn of hue."""
    order: NDArray
    """[images, 4]: the order in which those four are applied."""
    greys: NDArray

    @classmethod
    def concat(cls, parts: Sequence["Draws"]) -> "Draws":
        return cls(*map(np.concatenate, zip(*(vars(part).values() for part in parts), strict=True)))

    def __getitem__(self, part: slice) -> "Draws":
        return Draws(*(values[part] for values in vars(self).values()))


@dataclass(frozen=True)
class Augment:
    """RandomResizedCrop, RandomHorizontalFlip, ColorJitter and RandomGrayscale, in that order."""

    scale: tuple[float, float]
    """The range of a crop's share of the image's area."""
    jitter: float = 0.0
    """ColorJitter's brightness, contrast, saturation and hue."""
    grey: float = 0.0
    """The probability of losing all colour."""

    @property
    def zoom(self) -> float:
        """The most that an image's shorter side can exceed a crop's."""
        return 1 / math.sqrt(self.scale[0] * _RATIOS[0])

    def draw(self, images: int, rng: np.random.Generator) -> Draws:
        return Draws(
            crops=rng.random((images, _ATTEMPTS, 4)),
            flips=rng.random(images) < 0.5,
            amounts=rng.uniform(-self.jitter, self.jitter, (images, 4)) + np.array([1, 1, 1, 0]),
            order=rng.random((images, 4)).argsort(1),
            greys=rng.random(images) < self.grey,
        )

    def box(self, height: int, width: int, attempts: NDArray) -> tuple[slice, slice]:
        """Return the rows and columns of the first attempt that fits, or else a central crop."""
        (least, most), (narrow, wide) = self.scale, _RATIOS
        for share, shape, top, left in attempts.tolist():
            area = height * width * (least + share * (most - least))
            ratio = narrow * (wide / narrow) ** shape
            rows, columns = round(math.sqrt(area / ratio)), round(math.sqrt(area * ratio))
            if 0 < rows <= height and 0 < columns <= width:
                top, left = int(top * (height - rows + 1)), int(left * (width - columns + 1))
                break
        else:
            rows, columns = min(height, round(width / narrow)), min(width, round(height * wide))
            top, left = (height - rows) // 2, (width - columns) // 2
        return slice(top, top + rows), slice(left, left + columns)

    def apply(self, crops: Tensor, shapes: NDArray, draws: Draws, size: int) -> Tensor:
        """Turn [n, rows, columns, 3] bytes into [n, 3, size, size] floats in [0, 1].

        `shapes` is [n, 2]: how much of each padded crop, from its top left, is the picture.
        """
        x = _resize(crops, shapes, size)
        if self.jitter:
            for turn in range(4):
                for which, adjust in enumerate((_brightness, _contrast, _saturation, _hue)):
                    chosen = draws.order[:, turn] == which
                    rows = _send(np.flatnonzero(chosen), x)
                    amounts = _send(draws.amounts[chosen, which].astype(np.float32), x)
                    x[rows] = adjust(x[rows], amounts[:, None, None, None]).clamp_(0, 1)
        greys, flips = (_send(np.flatnonzero(mask), x) for mask in (draws.greys, draws.flips))
        x[greys] = _luma(x[greys])
        x[flips] = x[flips].flip(3)
        return x


DOMAINBED = Augment(scale=(0.7, 1.0), jitter=0.3, grey=0.1)
IMAGENET = Augment(scale=(0.08, 1.0))


def _send(values: NDArray, like: Tensor) -> Tensor:
    return torch.from_numpy(values).to(like.device, non_blocking=True)


def _resize(crops: Tensor, shapes: NDArray, size: int) -> Tensor:
    """Resize each crop from its own shape, as two products with matrices of filter weights."""
    if (shapes == size).all():
        return crops[:, :size, :size].permute(0, 3, 1, 2) / 255
    images, rows, columns, _ = crops.shape
    heights, widths = _send(shapes.astype(np.float32), crops).unbind(1)
    x = _filter(heights, rows, size) @ (crops.flatten(2) / 255)
    x = x.view(images, size, columns, 3).permute(0, 3, 1, 2).reshape(images, 3 * size, columns)
    return (x @ _filter(widths, columns, size).mT).view(images, 3, size, size).clamp_(0, 1)


def _filter(lengths: Tensor, padded: int, size: int) -> Tensor:
    """Return [n, size, padded]: Pillow's bilinear weights, which widen against aliasing."""
    lengths = lengths[:, None, None]
    sources = torch.arange(padded, device=lengths.device) + 0.5
    centres = (torch.arange(size, device=lengths.device)[:, None] + 0.5) * (lengths / size)
    weights = (1 - (sources - centres).abs_() / (lengths / size).clamp(min=1)).clamp_(min=0)
    weights *= sources < lengths
    return weights.div_(weights.sum(2, keepdim=True))


def _luma(x: Tensor) -> Tensor:
    return 0.299 * x[:, :1] + 0.587 * x[:, 1:2] + 0.114 * x[:, 2:]


def _brightness(x: Tensor, factor: Tensor) -> Tensor:
    return x * factor


def _contrast(x: Tensor, factor: Tensor) -> Tensor:
    return torch.lerp(_luma(x).mean((2, 3), keepdim=True), x, factor)


def _saturation(x: Tensor, factor: Tensor) -> Tensor:
    return torch.lerp(_luma(x), x, factor)


def _hue(x: Tensor, turn: Tensor) -> Tensor:
    """Turn hue by a share of the circle, keeping HSV's saturation and value."""
    red, green, blue = x.split(1, dim=1)
    value = x.amax(1, keepdim=True)
    chroma = value - x.amin(1, keepdim=True)
    sixths = torch.where(
        value == red,
        green - blue,
        torch.where(value == green, blue - red + 2 * chroma, red - green + 4 * chroma),
    ) / chroma.clamp(min=1e-12)
    phases = torch.arange(5, 0, -2, device=x.device)[:, None, None]
    k = (sixths + 6 * turn + phases).remainder_(6)
    return value - chroma * torch.minimum(k, 4 - k).clamp_(0, 1)
