"""Finding image files in folders, in the order of torchvision's ImageFolder."""

import os
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from oodbench.util.errors import UserError

EXTENSIONS = (".jpg", ".jpeg", ".png", ".ppm", ".bmp", ".pgm", ".tif", ".tiff", ".webp")
"""Those that torchvision lists, and so the benchmarks."""
ALL_EXTENSIONS = (*EXTENSIONS, ".avif", ".gif", ".heic", ".heif", ".jfif", ".jp2", ".pbm", ".pnm")


def subfolders(folder: Path) -> list[str]:
    """Return the names of the visible folders in `folder`, in string order."""
    with os.scandir(folder) as entries:
        return sorted(entry.name for entry in entries if entry.is_dir() and _visible(entry.name))


def list_classes(
    root: Path, folder: str, classes: Sequence[str], extensions: tuple[str, ...] = EXTENSIONS
) -> tuple[NDArray, NDArray]:
    """List `root`/`folder`/class/…/image in the order of torchvision's ImageFolder.

    Returns the paths relative to `root`, and the position in `classes` of each one's class.
    """
    present = set(subfolders(root / folder))
    groups = [
        list_images(root, f"{folder}/{name}", extensions) if name in present else []
        for name in classes
    ]
    if not any(groups):
        raise UserError(
            f"{root / folder} has no images in class folders. Lay it out as class/image, "
            f"with files that end in {', '.join(extensions)}."
        )
    names = np.array([name for group in groups for name in group], object)
    return names, np.repeat(np.arange(len(classes)), [len(group) for group in groups])


def list_images(root: Path, folder: str, extensions: tuple[str, ...]) -> list[str]:
    """Return the paths, relative to `root`, of the images at any depth in `root`/`folder`."""
    found = []
    for parent, folders, files in os.walk(root / folder, onerror=_refuse, followlinks=True):
        place = Path(parent)
        if place.is_symlink() and place.parent.resolve().is_relative_to(place.resolve()):
            raise UserError(f"{place} links to a folder that holds it. Remove the link.")
        folders[:] = filter(_visible, folders)
        found.append((place.relative_to(root).as_posix(), files))
    return [
        f"{parent}/{name}".removeprefix("./")
        for parent, files in sorted(found)
        for name in sorted(files)
        if _visible(name) and name.lower().endswith(extensions)
    ]


def _visible(name: str) -> bool:
    return not name.startswith(".") and name not in ("__MACOSX", "@eaDir")


def _refuse(error: OSError) -> None:
    """Keep a folder that cannot be listed from passing for an empty one."""
    raise error
