"""A user's new images, for `oodbench predict`."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from oodbench.api import Dataset, NewRows, UserError
from oodbench.api.images import ALL_EXTENSIONS, list_images, new_images

_PIXELS_AT_ONCE = 64 * 224**2


class ImageDataset(Dataset):
    """A dataset whose model takes ordinary image files."""

    def read_new(self, path: Path, legend: Mapping[str, Any]) -> Iterator[NewRows]:
        return read_new_images(path, legend)


def read_new_images(path: Path, legend: Mapping[str, Any]) -> Iterator[NewRows]:
    """Yield one image, or all that a folder holds. Folders named as classes give the targets."""
    if not path.exists():
        raise UserError(f"There is no file or folder {path}.")
    root = path if path.is_dir() else path.parent
    names = list_images(root, ".", ALL_EXTENSIONS) if path.is_dir() else [path.name]
    if not names:
        raise UserError(f"{path} has no files that end in {', '.join(ALL_EXTENSIONS)}.")
    targets = _targets(root.resolve().name, names, legend.get("classes", ()))
    step = min(1024, max(1, _PIXELS_AT_ONCE // legend["shape"][-1] ** 2))
    for part in (slice(start, start + step) for start in range(0, len(names), step)):
        inputs = new_images(root, names[part], legend)
        yield NewRows(names[part], inputs, None if targets is None else targets[part])


def _targets(top: str, names: Sequence[str], classes: Sequence[str]) -> NDArray | None:
    """Read classes off the level of folders that names the most images, or else the deepest."""
    numbers = {name: number for number, name in enumerate(classes)}
    levels = np.full((2 + max(name.count("/") for name in names), len(names)), -1, np.int32)
    for row, name in enumerate(names):
        for level, folder in enumerate([top, *name.split("/")[:-1]]):
            levels[level, row] = numbers.get(folder, -1)
    best = max(levels[::-1], key=lambda level: (level >= 0).sum())
    return best.astype(np.int64) if (best >= 0).any() else None
