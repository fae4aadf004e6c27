"""Augmentation with a draw for each image, distributed as torchvision's, run on the device.

Every draw is made on the host from the step's generator, so a batch is the same on any device.
The host turns the draws into one row of numbers for each image, so that the device runs the same
few operators on the whole batch.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from oodbench.data.pinned import host_tensor

_RATIOS = (3 / 4, 4 / 3)
_ATTEMPTS = 10
_LUMA = np.tile([0.299, 0.587, 0.114], (3, 1))
_BRIGHTNESS, _CONTRAST, _SATURATION, _HUE = range(4)
_TURNS = 6
"""Brightness, contrast and saturation may all come before hue, or all after it."""
_MATRICES = 2 * _TURNS + 2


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


@dataclass(frozen=True)
class Augment:
    """RandomResizedCrop, RandomHorizontalFlip, ColorJitter and RandomGrayscale, in that order."""

    scale: tuple[float, float] | None
    """The range of a crop's share of the image's area. None takes what evaluation sees."""
    jitter: float = 0.0
    """ColorJitter's brightness, contrast, saturation and hue."""
    grey: float = 0.0
    """The probability of losing all colour."""

    @property
    def zoom(self) -> float:
        """The most that an image's shorter side can exceed a crop's."""
        return 1 / math.sqrt(self.scale[0] * _RATIOS[0]) if self.scale else 1.0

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
        if self.scale is None:
            return slice(0, height), slice(0, width)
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

    def pack(self, crops: Sequence[NDArray], draws: Draws, size: int) -> tuple[Tensor, Tensor]:
        """Return the two host tensors that `apply` takes: the crops' bytes, and their numbers."""
        shapes = np.array([crop.shape[:2] for crop in crops])
        count, side = len(crops), int(shapes.max())
        # [images, columns × 3, rows], transposed by its strides alone. Padding gets no weight.
        pixels = host_tensor((count, 3 * side, side), (3 * side * side, 1, 3 * side), torch.uint8)
        places = pixels.numpy().transpose(0, 2, 1).reshape(count, side, side, 3)
        for place, crop in zip(places, crops, strict=True):
            place[: crop.shape[0], : crop.shape[1]] = crop
        parts = [*_filter_positions(shapes, draws.flips, side, size), *_colour_numbers(draws)]
        rows = np.concatenate([part.reshape(count, -1) for part in parts], axis=1)
        numbers = host_tensor(rows.shape, (rows.shape[1], 1), torch.float32)
        numbers.numpy()[:] = rows
        return pixels, numbers

    def apply(self, pixels: Tensor, numbers: Tensor, size: int) -> Tensor:
        """Return [images, 3, size, size] floats in [0, 1], from what `pack` returned."""
        count, _, side = pixels.shape
        shapes = [(2, side, 1), (2, 1, size), (_MATRICES, 3, 3), (3, 1)]
        sources, centres, matrices, phases = _fields(numbers, shapes)
        # Pillow's bilinear weights, which widen against aliasing. Dividing also mends their sign.
        weights = (sources - centres).abs_().clamp_(max=1).sub_(1)
        down, across = weights.div_(weights.sum(2, keepdim=True)).unbind(1)
        x = torch.bmm(pixels / 255, down)  # [images, columns × 3, size]
        x = x.as_strided((count, 3 * size, side), (3 * size * side, 1, 3 * size))
        x = torch.bmm(x, across).view(count, 3, size * size)
        *turns, differences, grey = matrices.unbind(1)
        for turn in range(_TURNS if self.jitter else 0):
            if turn == _TURNS // 2:
                x = _turn_hue(x, differences, phases)
            shift = torch.bmm(turns[_TURNS + turn], x.mean(2, keepdim=True))
            x = torch.baddbmm(shift, turns[turn], x).clamp_(0, 1)
        x = torch.bmm(grey, x) if self.grey else x
        return x.clamp_(0, 1).view(count, 3, size, size)


DOMAINBED = Augment(scale=(0.7, 1.0), jitter=0.3, grey=0.1)
IMAGENET = Augment(scale=(0.08, 1.0))
BY_NAME = {
    "none": None,
    "flip": Augment(scale=None),
    "crop": Augment(scale=DOMAINBED.scale),
    "domainbed": DOMAINBED,
}
"""The choices of `train.augment`."""


def _fields(numbers: Tensor, shapes: Sequence[tuple[int, ...]]) -> list[Tensor]:
    """View consecutive columns of [images, numbers] as [images, *shape], at one operator each."""
    fields, offset = [], int(numbers.storage_offset())
    for shape in shapes:
        strides = [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
        fields.append(
            numbers.as_strided((len(numbers), *shape), (numbers.stride(0), *strides), offset)
        )
        offset += math.prod(shape)
    return fields


def _filter_positions(shapes: NDArray, flips: NDArray, side: int, size: int) -> list[NDArray]:
    """Return where the old and the new pixels lie on both axes, in half-widths of the filter."""
    lengths = shapes[:, :, None]
    sources = np.where(np.arange(side) < lengths, np.arange(side) + 0.5, np.inf)
    centres = (np.arange(size) + 0.5) * lengths / size
    centres[flips, 1] = centres[flips, 1, ::-1]
    return [positions / np.maximum(lengths / size, 1) for positions in (sources, centres)]


def _colour_numbers(draws: Draws) -> list[NDArray]:
    """Return the 3×3 matrices that `apply` multiplies colours by, and the phases of hue.

    A turn maps a pixel to one matrix × itself + another × its image's mean. Spare turns do nothing.
    """
    count, identity = len(draws.order), np.eye(3)
    on_pixel = np.tile(identity, (count, _TURNS, 1, 1))
    on_mean = np.zeros_like(on_pixel)
    places = draws.order.argsort(1)
    for which in (_BRIGHTNESS, _CONTRAST, _SATURATION):
        offset = places[:, which] - places[:, _HUE]
        turn = np.arange(count), _TURNS // 2 + offset - (offset > 0)
        factor = draws.amounts[:, which, None, None]
        on_pixel[turn] = factor * identity + (which == _SATURATION) * (1 - factor) * _LUMA
        on_mean[turn] = (which == _CONTRAST) * (1 - factor) * _LUMA
    differences = np.tile(np.roll(identity, 1, 1) - np.roll(identity, 2, 1), (count, 1, 1))
    grey = np.where(draws.greys[:, None, None], _LUMA, identity)
    return [on_pixel, on_mean, differences, grey, 6 * draws.amounts[:, _HUE, None] + [0, 4, 2]]


def _turn_hue(x: Tensor, differences: Tensor, phases: Tensor) -> Tensor:
    """Turn the hue of [images, 3, pixels], keeping HSV's saturation and value."""
    value, largest = x.max(1, keepdim=True)
    least = x.amin(1, keepdim=True)
    chroma = (value - least).clamp_(min=1e-12)
    # In sixths of the circle, from each channel's own place on it.
    hue = torch.addcdiv(phases, torch.bmm(differences, x).gather(1, largest), chroma)
    distance = hue.add_(largest, alpha=2).remainder_(6).sub_(3).abs_()
    return torch.lerp(least, value, distance.sub_(1).clamp_(0, 1))
