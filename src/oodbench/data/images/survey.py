"""Reading every file of a set once, to know that it can be read and what it holds."""

import hashlib
import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import PIL
import torch
from numpy.typing import NDArray

from oodbench.data.cache import read_cached
from oodbench.data.images.decoding import parse, read_file
from oodbench.data.images.depth import Extent, Scale, common_scale
from oodbench.data.progress import progress
from oodbench.util.errors import UserError

T = TypeVar("T")

_DEEP = np.dtype([("row", np.int64), ("floats", bool), ("extent", np.float64, 4)])
_MOST_NAMED = 10


@dataclass(frozen=True, eq=False)
class Survey:
    content: str
    """A hash of the files' bytes."""
    is_plain: bool
    """Whether every picture is opaque and has 8 bits."""
    keys: NDArray[np.uint64]
    """A hash of each picture."""
    deep: NDArray
    """A record for each picture of more than 8 bits."""

    @classmethod
    def of(cls, root: Path, names: NDArray, upright: bool) -> "Survey":
        """Return it from the cache, unless a file's name, size or time has changed."""
        listing = hashlib.sha256(os.fsencode(f"{root}\0{upright}\0{PIL.__version__}"))
        for name in progress(names, "Listing", " images"):
            try:
                status = os.stat(f"{root}/{name}" if name[:1] != "/" else name)  # noqa: PTH116
                listing.update(os.fsencode(f"{name}\0{status.st_size}\0{status.st_mtime_ns}\0"))
            except (OSError, ValueError):
                listing.update(b"\0")  # reading it will fail too, and say why

        def read(folder: Path) -> Survey:
            with np.load(folder / "survey.npz") as file:
                return cls(file["content"].item(), bool(file["plain"]), file["keys"], file["deep"])

        build = partial(_write, root, names, upright)
        return read_cached(f"files-{listing.hexdigest()[:16]}", build, read)

    def scale(self, rows: NDArray | None = None) -> Scale | None:
        """Return the scale for the deep pictures among some rows, or all, if there are any."""
        deep = self.deep if rows is None else self.deep[np.isin(self.deep["row"], rows)]
        return common_scale(deep["extent"]) if len(deep) else None


def in_parallel(function: Callable[[Any], T], items: Sequence[Any] | NDArray) -> Iterator[T]:
    """Map in order on this process's share of the cores. Pillow releases the GIL."""
    threads = torch.get_num_threads()
    if threads == 1:
        yield from map(function, items)
        return
    with ThreadPoolExecutor(threads) as pool:
        for start in range(0, len(items), 16 * threads):
            yield from pool.map(function, items[start : start + 16 * threads])


def read_each(
    root: Path, names: Sequence[str] | NDArray, read: Callable[[bytes], T]
) -> Iterator[T]:
    """Yield what `read` makes of each file. At the end `UserError` names those that failed."""

    def attempt(name: str) -> T | UserError:
        try:
            return read(read_file(root / name))
        except UserError as error:
            return UserError(f"{root / name}: {error}")

    faults, unreadable = [], 0
    for result in in_parallel(attempt, names):
        if not isinstance(result, UserError):
            yield result
        elif (unreadable := unreadable + 1) <= _MOST_NAMED:
            faults.append(str(result))
    if unreadable:
        more = [f"and {unreadable - len(faults):,} more"] if unreadable > len(faults) else []
        head = f"{unreadable:,} of {len(names):,} images cannot be read. Replace or remove:"
        raise UserError("\n  ".join([head, *faults, *more]))


def _write(root: Path, names: NDArray, upright: bool, folder: Path) -> None:
    def inspect(data: bytes) -> tuple[bytes, bytes, bool, tuple[bool, Extent] | None]:
        picture = parse(data, upright)
        extent = picture.extent
        depth = (np.asarray(picture.colours).dtype.kind == "f", extent) if extent else None
        return hashlib.sha256(data).digest(), picture.key, picture.alpha is None, depth

    content, keys, plain, records = hashlib.sha256(), bytearray(), True, []
    found = progress(read_each(root, names, inspect), "Checking", " images", len(names))
    for row, (file_hash, key, opaque, depth) in enumerate(found):
        content.update(file_hash)
        keys += key
        plain = plain and opaque and not depth
        if depth:
            records.append((row, *depth))
    deep = np.array(records, _DEEP)
    _refuse_two_units(root, names, deep)
    numbers = np.frombuffer(keys, np.uint64)
    np.savez(
        folder / "survey.npz", content=content.hexdigest(), plain=plain, keys=numbers, deep=deep
    )


def _refuse_two_units(root: Path, names: NDArray, deep: NDArray) -> None:
    """Floats up to 1 would be black beside whole numbers up to 65,535."""
    kinds = [deep[deep["floats"]], deep[~deep["floats"]]]
    if not all(map(len, kinds)):
        return
    tops = [kind[kind["extent"][:, 2].argmax()] for kind in kinds]
    small, large = sorted(top["extent"][2] for top in tops)
    if large > 32 * small > 0:
        floats, whole = (f"{top['extent'][2]:g}, as in {root / names[top['row']]}" for top in tops)
        raise UserError(
            f"Some images hold floats up to {floats}, and others whole numbers up to {whole}. "
            "No one scale shows both. Save them all in the same units."
        )
