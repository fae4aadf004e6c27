"""Finding and decoding single image files, as DomainBed and torchvision do."""

import io
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageFile, ImageOps
from pydantic import Field

from oodbench.data.images.augment import Augment
from oodbench.util.errors import UserError

ImageFile.LOAD_TRUNCATED_IMAGES = True  # VLCS has such files

EXTENSIONS = (".jpg", ".jpeg", ".png", ".ppm", ".bmp", ".pgm", ".tif", ".tiff", ".webp")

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
    def working_side(self) -> int | None:
        """The shorter side that leaves every crop `size` pixels, unless crops are too deep."""
        if self.augment is None or self.augment.zoom > _LARGEST_ZOOM:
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
        if self.working_side:
            return crop
        shape = (self.size, self.size)
        return np.asarray(Image.fromarray(crop).resize(shape, Image.Resampling.BILINEAR))


def decode(data: bytes, upright: bool = False, rough: bool = False) -> Image.Image:
    """Return a file's picture in RGB. `rough` is enough to know that it can be read."""
    image: Image.Image = Image.open(io.BytesIO(data))
    if rough:
        image.draft(None, (1, 1))
    if upright:
        ImageOps.exif_transpose(image, in_place=True)
    if image.mode.startswith("I;16"):  # Pillow would clip these to white
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    image.load()
    image.info.pop("transparency", None)
    return image if image.mode == "RGB" else image.convert("RGB")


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
        _list_images(root, f"{folder}/{name}", extensions) if name in present else []
        for name in classes
    ]
    if not any(groups):
        raise UserError(
            f"{root / folder} has no images in class folders. Lay it out as class/image, "
            f"with files that end in {', '.join(extensions)}."
        )
    names = np.array([name for group in groups for name in group], object)
    return names, np.repeat(np.arange(len(classes)), [len(group) for group in groups])


def _list_images(root: Path, folder: str, extensions: tuple[str, ...]) -> list[str]:
    found = []
    for parent, folders, files in os.walk(root / folder, onerror=_refuse, followlinks=True):
        place = Path(parent)
        if place.is_symlink() and place.parent.resolve().is_relative_to(place.resolve()):
            raise UserError(f"{place} links to a folder that holds it. Remove the link.")
        folders[:] = filter(_visible, folders)
        found.append((place.relative_to(root).as_posix(), files))
    return [
        f"{parent}/{name}"
        for parent, files in sorted(found)
        for name in sorted(files)
        if _visible(name) and name.lower().endswith(extensions)
    ]


def _visible(name: str) -> bool:
    return not name.startswith(".") and name not in ("__MACOSX", "@eaDir")


def _refuse(error: OSError) -> None:
    """Keep a folder that cannot be listed from passing for an empty one."""
    raise error
