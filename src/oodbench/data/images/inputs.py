"""Image files as inputs: checked once, decoded once if they fit in the cache, else ahead of use."""

import copy
import hashlib
import itertools
import os
import shutil
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image, UnidentifiedImageError
from torch import Tensor

from oodbench.data.cache import cache_root, cached
from oodbench.data.images.augment import DOMAINBED, Draws
from oodbench.data.images.pictures import Transform, decode
from oodbench.data.inputs import Inputs
from oodbench.data.progress import progress
from oodbench.util.errors import UserError
from oodbench.util.hashing import digest

__all__ = ["DOMAINBED", "Images", "Transform"]

_FORMAT = 1
"""Part of every cache key. Raise it when the same files and transform give other pixels."""
_CACHE_GB = 16
_ROWS_PER_PASS = 64


@dataclass(frozen=True)
class _Crops:
    """A training batch on the host."""

    pixels: Tensor
    shapes: NDArray
    draws: Draws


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
        self._content = self._survey()
        self._cache: Path | None = None
        self._always_augments = False

    def __len__(self) -> int:
        return len(self.names)

    @property
    def fingerprint(self) -> str:
        return digest(self._content, repr(self.transform), self._always_augments)

    def augmented(self) -> Self:
        """Return the same images, which evaluation sees under one fixed augmentation each."""
        twin = copy.copy(self)
        twin._always_augments = self.augments
        return twin

    def preload(self) -> None:
        """Decode every image into the cache, if there is room. Batches are the same either way."""
        key = f"pixels-{digest(_FORMAT, self._content, repr(self.transform))}"
        if len(self) and ((cache_root() / key).is_dir() or self._fits_cache()):
            self._cache = cached(key, self._write_cache)

    def load(self, index: NDArray, rng: np.random.Generator | None) -> Tensor | _Crops:
        augment, transform = self.transform.augment, self.transform
        if augment is None or (rng is None and not self._always_augments):
            view = self._reader(training=False)
            return _stack(self._map(view, index), len(index), transform.size, transform.size)
        if rng is None:
            draws = Draws.concat([augment.draw(1, np.random.default_rng(row)) for row in index])
        else:
            draws = augment.draw(len(index), rng)
        view = self._reader(training=True)

        def crop(position: int) -> NDArray:
            pixels = view(index[position])
            box = augment.box(pixels.shape[0], pixels.shape[1], draws.crops[position])
            return transform.for_transfer(pixels[box])

        crops = list(self._map(crop, np.arange(len(index))))
        shapes = np.array([crop.shape[:2] for crop in crops])
        return _Crops(_stack(iter(crops), len(crops), *shapes.max(0)), shapes, draws)

    def finish(self, loaded: Tensor | _Crops, device: torch.device) -> Tensor:
        if isinstance(loaded, Tensor):
            return loaded.to(device, non_blocking=True).permute(0, 3, 1, 2) / 255
        augment, size, rows = self.transform.augment, self.transform.size, len(loaded.shapes)
        assert augment
        x = torch.empty((rows, 3, size, size), device=device, memory_format=torch.channels_last)
        # In passes, so that temporaries stay small beside a batch of thousands.
        step = _ROWS_PER_PASS * 4 if device.type == "cuda" else _ROWS_PER_PASS // 4
        for part in (slice(start, start + step) for start in range(0, rows, step)):
            pixels = loaded.pixels[part].to(device, non_blocking=True)
            x[part] = augment.apply(pixels, loaded.shapes[part], loaded.draws[part], size)
        return x

    def _reader(self, training: bool) -> Callable[[int], NDArray]:
        """Return a function from a row to its [rows, columns, 3] bytes."""
        transform = self.transform
        if self._cache is None or (training and not transform.working_side):
            view = transform.for_training if training else transform.for_evaluation
            return lambda row: view(self._open(row))
        # Mapped anew for each batch, so that pages once read do not stay in this process.
        pixels = np.memmap(self._cache / "pixels.bin", mode="r")
        places = np.memmap(self._cache / "places.bin", np.int64, "r").reshape(len(self), -1, 3)

        def read(row: int) -> NDArray:
            start, rows, columns = places[row, int(training)].tolist()
            return pixels[start : start + rows * columns * 3].reshape(rows, columns, 3)

        return read

    def _open(self, row: int) -> Image.Image:
        return decode((self.root / self.names[row]).read_bytes(), self.transform.upright)

    def _map(self, function: Callable[[int], Any], rows: NDArray | range) -> Iterator[Any]:
        """Map in order on this process's share of the cores. Pillow releases the GIL."""
        threads = torch.get_num_threads()
        if threads == 1:
            yield from map(function, rows)
            return
        with ThreadPoolExecutor(threads) as pool:
            for start in range(0, len(rows), 16 * threads):
                yield from pool.map(function, rows[start : start + 16 * threads])

    def _fits_cache(self) -> bool:
        try:
            limit = float(os.environ.get("OODBENCH_CACHE_GB") or _CACHE_GB) * 1e9
        except ValueError:
            raise UserError("OODBENCH_CACHE_GB must be a number, such as 16.") from None
        side = self.transform.working_side or 0
        expected = len(self) * 3 * (self.transform.size**2 + side**2 * 4 / 3)
        return expected <= min(limit, shutil.disk_usage(cache_root()).free / 2)

    def _write_cache(self, folder: Path) -> None:
        transform = self.transform
        views = [transform.for_evaluation] + [transform.for_training] * bool(transform.working_side)

        def render(row: int) -> list[NDArray]:
            image = self._open(row)
            return [view(image) for view in views]

        rendered = progress(self._map(render, range(len(self))), "Decoding", " images", len(self))
        with (
            (folder / "pixels.bin").open("wb") as out,
            (folder / "places.bin").open("wb") as places,
        ):
            for pixels in itertools.chain.from_iterable(rendered):
                places.write(np.array([out.tell(), *pixels.shape[:2]], np.int64).tobytes())
                out.write(pixels.tobytes())

    def _survey(self) -> str:
        """Return a hash of the files' content, read again only if their listing changes."""
        listing = hashlib.sha256(os.fsencode(self.root))
        for name in progress(self.names, "Listing", " images"):
            try:
                status = os.stat(f"{self.root}/{name}" if name[:1] != "/" else name)  # noqa: PTH116
                listing.update(os.fsencode(f"{name}\0{status.st_size}\0{status.st_mtime_ns}\0"))
            except (OSError, ValueError):
                listing.update(b"\0")  # reading it will fail too, and say why
        folder = cached(f"files-{listing.hexdigest()[:16]}", self._read_all)
        return (folder / "content.txt").read_text()

    def _read_all(self, folder: Path) -> None:
        content, faults, unreadable = hashlib.sha256(), [], 0
        results = self._map(self._inspect, range(len(self)))
        for result in progress(results, "Checking", " images", len(self)):
            if isinstance(result, bytes):
                content.update(result)
            elif (unreadable := unreadable + 1) <= 10:
                faults.append(result)
        if unreadable:
            more = [f"and {unreadable - len(faults):,} more"] if unreadable > len(faults) else []
            head = f"{unreadable:,} of {len(self):,} images cannot be read. Replace or remove:"
            raise UserError("\n  ".join([head, *faults, *more]))
        (folder / "content.txt").write_text(content.hexdigest())

    def _inspect(self, row: int) -> bytes | str:
        """Return a file's hash, or a line that says why it is no image."""
        path = self.root / self.names[row]
        try:
            data = path.read_bytes()
            decode(data, self.transform.upright, rough=True)
        except UnidentifiedImageError:
            return f"{path}: {'not an image' if data else 'an empty file'}"
        except Exception as error:  # Pillow's decoders raise many kinds
            return f"{path}: {getattr(error, 'strerror', None) or error}"
        return hashlib.sha256(data).digest()


def _stack(pictures: Iterator[NDArray], count: int, rows: int, columns: int) -> Tensor:
    """Return [count, rows, columns, 3] bytes, with each picture at the top left of its place."""
    pinned = torch.cuda.is_initialized()
    batch = torch.zeros((count, rows, columns, 3), dtype=torch.uint8, pin_memory=pinned)
    for place, picture in zip(batch.numpy(), pictures, strict=True):
        place[: picture.shape[0], : picture.shape[1]] = picture
    return batch
