"""Small images that are held in memory, and are augmented as files are."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from oodbench.data.images.augment import BY_NAME, Augment
from oodbench.data.inputs import Array, Inputs
from oodbench.util.errors import UserError
from oodbench.util.hashing import digest


class ImageArray(Array):
    """[rows, channels, side, side] bytes, of up to three channels, which take `train.augment`."""

    def with_augmentation(self, name: str) -> Inputs:
        if name == "auto" or (augment := BY_NAME[name]) is None:
            return self
        if augment.jitter and self.values.shape[1] == 2:
            raise UserError(f'train.augment = "{name}" needs grey or RGB images. Use "crop".')
        return _Augmented(self, augment)


class _Augmented(Inputs):
    augments = True

    def __init__(self, plain: ImageArray, augment: Augment) -> None:
        self._plain, self._augment = plain, augment
        _, self._channels, self._side, _ = plain.values.shape

    def __len__(self) -> int:
        return len(self._plain)

    @property
    def fingerprint(self) -> str:
        return digest(self._plain.fingerprint, repr(self._augment))

    def load(
        self, index: NDArray, rng: np.random.Generator | None
    ) -> Tensor | tuple[Tensor, Tensor]:
        if rng is None:
            return self._plain.load(index, None)
        pictures = self._plain.values.numpy()[index].transpose(0, 2, 3, 1)
        pictures = pictures[..., np.arange(3) % self._channels]
        draws = self._augment.draw(len(index), rng)
        crops = [
            picture[self._augment.box(self._side, self._side, attempts)]
            for picture, attempts in zip(pictures, draws.crops, strict=True)
        ]
        return self._augment.pack(crops, draws, self._side)

    def finish(self, loaded: Tensor | tuple[Tensor, Tensor], device: torch.device) -> Tensor:
        if not isinstance(loaded, tuple):
            return self._plain.finish(loaded, device)
        pixels, numbers = (part.to(device, non_blocking=True) for part in loaded)
        return self._augment.apply(pixels, numbers, self._side)[:, : self._channels]
