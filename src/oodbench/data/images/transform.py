"""Resizing a decoded picture, as DomainBed and torchvision do."""

from dataclasses import dataclass
from typing import Annotated

import numpy as np
from numpy.typing import NDArray
from PIL import Image
from pydantic import Field

from oodbench.data.images.augment import Augment

ImageSize = Annotated[int, Field(ge=8, le=2048)]

_LARGEST_ZOOM = 1.5


@dataclass(frozen=True)
class Transform:
    """How a picture becomes [3, size, size] in [0, 1]. A pretrained model normalises that."""

    size: int = 224
    resize: int | tuple[int, int] | None = None
    """Evaluation resizes the shorter side, or both, to this and crops the centre."""
    augment: Augment | None = None
    """Without it, training sees what evaluation does."""
    upright: bool = True
    """Turn photographs as their EXIF data says. The benchmarks' own code does not."""

    @property
    def crops(self) -> bool:
        """Whether training takes crops of its own, and not the view that evaluation has."""
        return self.augment is not None and self.augment.scale is not None

    @property
    def working_side(self) -> int | None:
        """The shorter side that leaves every crop `size` pixels, unless crops are too deep."""
        if not (self.augment and self.crops) or self.augment.zoom > _LARGEST_ZOOM:
            return None
        return int(np.ceil(self.size * self.augment.zoom))

    def for_evaluation(self, image: Image.Image) -> NDArray:
        """Return [size, size, 3] bytes."""
        wanted = self.resize or (self.size, self.size)
        if isinstance(wanted, int):
            width, height = (int(wanted * side / min(image.size)) for side in image.size)
        else:
            height, width = wanted
        top, left = (round((side - self.size) / 2) for side in (height, width))
        resized = np.asarray(image.resize((width, height), Image.Resampling.BILINEAR))
        return resized[top : top + self.size, left : left + self.size]

    def for_training(self, image: Image.Image) -> NDArray:
        """Return the [rows, columns, 3] bytes that crops are taken from."""
        if self.working_side and (shrink := self.working_side / min(image.size)) < 1:
            shape = (round(image.width * shrink), round(image.height * shrink))
            # The sharpest filter, as each crop is resampled once more.
            image = image.resize(shape, Image.Resampling.LANCZOS)
        return np.asarray(image)

    def for_transfer(self, crop: NDArray) -> NDArray:
        """Return a crop that is small enough to pad into a batch and send to the device."""
        if self.working_side or not self.crops:
            return crop
        shape = (self.size, self.size)
        return np.asarray(Image.fromarray(crop).resize(shape, Image.Resampling.BILINEAR))
