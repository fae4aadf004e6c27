"""Image files as inputs: checked once, decoded once if they fit in the cache, else ahead of use."""

import copy
import hashlib
import math
import os
import shutil
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, Self, TypeVar

import numpy as np
import PIL
import torch
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor

from oodbench.data.cache import cache_root, is_cached, read_cached
from oodbench.data.images.augment import BY_NAME, Draws
from oodbench.data.images.decoding import decode, read_file
from oodbench.data.images.survey import Survey, in_parallel, read_each
from oodbench.data.images.transform import Transform
from oodbench.data.inputs import Array, Inputs
from oodbench.data.pinned import host_tensor
from oodbench.data.progress import progress
from oodbench.data.rows import Rows
from oodbench.util.errors import UserError
from oodbench.util.hashing import digest

T = TypeVar("T")
_View = Callable[[int], NDArray]
"""From a row to its [rows, columns, 3] bytes."""

_CACHE_GB = 16
_PIXELS_PER_PASS = {"cpu": 8 * 224**2, "cuda": 256 * 224**2}
"""Augmentation's temporaries then fit a CPU's cache, or stay small beside a batch of thousands."""


@dataclass(frozen=True)
class _Packed:
    """A training batch on the host."""

    pixels: Tensor
    numbers: Tensor


class Images(Inputs):
    """Image files, which reach the network as [rows, 3, size, size] floats in [0, 1].

    `names` are paths relative to `root`, or absolute. Every file is read here, the first time
    it is seen, and `UserError` names those that cannot be.
    """

    slow = True

    def __init__(self, root: Path, names: Sequence[str] | NDArray, transform: Transform) -> None:
        self.root, self.transform = root, transform
        self.names = np.asarray(names, dtype=object)
        self.augments = transform.augment is not None
        self._survey = Survey.of(root, self.names, transform.upright)
        self._scale = self._survey.scale()
        self._cache_key: str | None = None
        self._always_augments = False

    def __len__(self) -> int:
        return len(self.names)

    @property
    def fingerprint(self) -> str:
        shown = [] if self._survey.is_plain else ["on a ground", self._scale]
        return digest(self._survey.content, repr(self.transform), self._always_augments, *shown)

    def row_keys(self, index: NDArray) -> NDArray[np.uint64]:
        return self._survey.keys[index]

    @property
    def row_size(self) -> float:
        return 3 * self.transform.size**2

    def legend(self) -> dict[str, Any]:
        legend = {"resize": self.transform.resize or [self.transform.size] * 2}
        return legend | ({"range": list(self._scale)} if self._scale else {})

    def fitted(self, train: Rows) -> Self:
        if not isinstance(train.inputs, Images):
            return self
        scale = train.inputs._survey.scale(train.index)
        return self if scale == self._scale else self._with(_scale=scale)

    def with_augmentation(self, name: str) -> Self:
        if name == "auto" or BY_NAME[name] == self.transform.augment:
            return self
        transform = replace(self.transform, augment=BY_NAME[name])
        twin = self._with(transform=transform, augments=name != "none")
        if self._cache_key:
            twin.preload()
        return twin

    def augmented(self) -> Self:
        """Return the same images, which evaluation sees under one fixed augmentation each."""
        return self._with(_always_augments=self.augments)

    def preload(self) -> None:
        """Decode every image into the cache, if there is room. Batches are the same either way."""
        sizes = replace(self.transform, augment=None), self.transform.working_side
        key = f"pixels-{digest(self._survey.content, self._scale, sizes, PIL.__version__)}"
        if len(self) and (is_cached(key, self._write_cache) or self._fits_cache()):
            self._cache_key = read_cached(key, self._write_cache, lambda _: key)

    def load(self, index: NDArray, rng: np.random.Generator | None) -> Tensor | _Packed:
        augment, transform = self.transform.augment, self.transform
        if augment is None or (rng is None and not self._always_augments):
            return self._reading(
                False, lambda view: _stack(in_parallel(view, index), len(index), transform.size)
            )
        if rng is None:
            draws = Draws.concat([augment.draw(1, np.random.default_rng(row)) for row in index])
        else:
            draws = augment.draw(len(index), rng)

        def crop(view: _View, position: int) -> NDArray:
            pixels = view(index[position])
            box = augment.box(pixels.shape[0], pixels.shape[1], draws.crops[position])
            return transform.for_transfer(pixels[box])

        def pack(view: _View) -> _Packed:
            crops = list(in_parallel(partial(crop, view), range(len(index))))
            return _Packed(*augment.pack(crops, draws, transform.size))

        return self._reading(transform.crops, pack)

    def finish(self, loaded: Tensor | _Packed, device: torch.device) -> Tensor:
        if isinstance(loaded, Tensor):
            return loaded.to(device, non_blocking=True) / 255
        augment, size = self.transform.augment, self.transform.size
        assert augment
        pixels, numbers = (part.to(device, non_blocking=True) for part in vars(loaded).values())
        step = math.ceil(_PIXELS_PER_PASS[device.type] / size**2)
        if len(pixels) <= step:
            return augment.apply(pixels, numbers, size)
        x = torch.empty((len(pixels), 3, size, size), device=device)
        for part in (slice(start, start + step) for start in range(0, len(x), step)):
            x[part] = augment.apply(pixels[part], numbers[part], size)
        return x

    def _with(self, **changes: Any) -> Self:
        twin = copy.copy(self)
        vars(twin).update(changes, _cache_key=None)
        return twin

    def _reading(self, for_crops: bool, use: Callable[[_View], T]) -> T:
        """Return what `use` copies out of the pictures, from the cache if they are there."""
        transform = self.transform
        if self._cache_key is None or (for_crops and not transform.working_side):
            view = transform.for_training if for_crops else transform.for_evaluation
            return use(lambda row: view(self._open(row)))

        def read(folder: Path) -> T:
            # Mapped anew for each batch, so that pages once read do not stay in this process.
            pixels = np.memmap(folder / "pixels.bin", mode="r").view(np.ndarray)
            places = np.memmap(folder / "places.bin", np.int64, "r").view(np.ndarray)
            places = places.reshape(len(self), -1, 3)[:, int(for_crops)]

            def view(row: int) -> NDArray:
                start, rows, columns = places[row].tolist()
                return pixels[start : start + rows * columns * 3].reshape(rows, columns, 3)

            return use(view)

        return read_cached(self._cache_key, self._write_cache, read)

    def _open(self, row: int) -> Image.Image:
        path = self.root / self.names[row]
        try:
            return decode(read_file(path), self.transform.upright, self._scale)
        except UserError as error:
            raise UserError(f"{path} can no longer be read: {error}.") from None

    def _fits_cache(self) -> bool:
        try:
            limit = float(os.environ.get("OODBENCH_CACHE_GB") or _CACHE_GB) * 1e9
        except ValueError:
            raise UserError("OODBENCH_CACHE_GB must be a number, such as 16.") from None
        side = self.transform.working_side or 0
        expected = len(self) * 3 * (self.transform.size**2 + side**2 * 4 / 3)
        cache_root().mkdir(parents=True, exist_ok=True)
        return expected <= min(limit, shutil.disk_usage(cache_root()).free / 2)

    def _write_cache(self, folder: Path) -> None:
        transform, content = self.transform, hashlib.sha256()
        views = [transform.for_evaluation] + [transform.for_training] * bool(transform.working_side)

        def render(data: bytes) -> tuple[bytes, list[NDArray]]:
            image = decode(data, transform.upright, self._scale)
            return hashlib.sha256(data).digest(), [view(image) for view in views]

        rendered = read_each(self.root, self.names, render)
        with (
            (folder / "pixels.bin").open("wb") as out,
            (folder / "places.bin").open("wb") as places,
        ):
            for file_hash, pictures in progress(rendered, "Decoding", " images", len(self)):
                content.update(file_hash)
                for pixels in pictures:
                    places.write(np.array([out.tell(), *pixels.shape[:2]], np.int64).tobytes())
                    out.write(pixels.tobytes())
        if content.hexdigest() != self._survey.content:
            raise UserError(f"An image in {self.root} has changed since the images were checked.")


def new_images(root: Path, names: Sequence[str] | NDArray, legend: Mapping[str, Any]) -> Inputs:
    """Return a few files as an exported model takes them. `legend` is its `model.json`."""
    resize, size = legend["resize"], legend["shape"][-1]
    transform = Transform(size, resize if isinstance(resize, int) else tuple(resize))

    def render(data: bytes) -> NDArray:
        return transform.for_evaluation(decode(data, True, legend.get("range")))

    return Array(_stack(read_each(root, names, render), len(names), size))


def _stack(pictures: Iterable[NDArray], count: int, size: int) -> Tensor:
    """Return [count, 3, size, size] bytes, with the channels last in memory."""
    batch = host_tensor((count, 3, size, size), (3 * size * size, 1, 3 * size, 3), torch.uint8)
    places = batch.numpy().transpose(0, 2, 3, 1)
    for position, picture in enumerate(pictures):
        places[position] = picture
    return batch
