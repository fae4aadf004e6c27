"""Ten background pictures: one of each CIFAR-10 class (Krizhevsky, 2009), or a user's own."""

import pickle
import shutil
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps

from oodbench.api import Remote, Source, UserError
from oodbench.api.images import EXTENSIONS, decode

SIDE = 32
BATCH = Path("cifar-10-batches-py", "data_batch_1")
"""Where CIFAR-10's archive, and torchvision, put the first 10,000 training images."""

_ARRAY_PARTS = {
    ("numpy", "ndarray"),
    ("numpy", "dtype"),
    ("numpy._core.multiarray", "_reconstruct"),
    ("numpy._core.numeric", "_frombuffer"),
    ("_codecs", "encode"),
}


def read_folder(folder: Path) -> NDArray:
    """Return [10, 3, 32, 32] bytes: a folder's ten pictures, in the order of their names."""
    if not folder.is_dir():
        raise UserError(f"backgrounds: there is no folder {folder}.")
    paths = sorted(path for path in folder.glob("[!.]*") if path.suffix.lower() in EXTENSIONS)
    if len(paths) != 10:
        raise UserError(f"{folder} must hold exactly ten background images, not {len(paths)}.")
    pictures = []
    for path in paths:
        try:
            picture = decode(path.read_bytes(), upright=True)
        except (OSError, UserError) as error:
            raise UserError(f"{path} cannot be read as an image ({error}). Replace it.") from None
        pictures.append(np.asarray(ImageOps.fit(picture, (SIDE, SIDE))))
    return np.stack(pictures).transpose(0, 3, 1, 2)


def read_batch(path: Path) -> NDArray:
    """Return [10, 3, 32, 32] bytes: the first image of each class in a CIFAR-10 batch."""
    try:
        with path.open("rb") as file:
            content = _ArrayUnpickler(file, encoding="bytes").load()
        batch = {key.decode() if isinstance(key, bytes) else key: v for key, v in content.items()}
        firsts = [list(batch["labels"]).index(label) for label in range(10)]
        return np.asarray(batch["data"], np.uint8)[firsts].reshape(10, 3, SIDE, SIDE)
    except (pickle.PickleError, EOFError, AttributeError, LookupError, TypeError, ValueError) as e:
        raise UserError(f"{path} is not a CIFAR-10 batch ({e}). Get it again.") from None


class _ArrayUnpickler(pickle.Unpickler):
    """Builds plain values and arrays. A pickle could otherwise call anything."""

    def find_class(self, module: str, name: str) -> Any:
        module = module.replace("numpy.core.", "numpy._core.")
        if (module, name) not in _ARRAY_PARTS:
            raise pickle.UnpicklingError(f"it asks for {module}.{name}")
        return super().find_class(module, name)


def _keep_ten(folder: Path) -> None:
    if (folder / BATCH).is_file():
        for label, picture in enumerate(read_batch(folder / BATCH)):
            Image.fromarray(picture.transpose(1, 2, 0)).save(folder / f"{label}.png")
        shutil.rmtree(folder / BATCH.parent)


BACKGROUNDS = Source(
    "cifar10",
    "cifar10-backgrounds",
    expects=tuple(f"{label}*.png" for label in range(10)),
    files=(
        Remote(
            "https://www.cs.toronto.edu/~kriz/cifar-10-python.tar.gz",
            checksum="md5:c58f30108f718f92721af3b95e74349a",
        ),
    ),
    size=170_000_000,
    terms="Ten images of CIFAR-10 are kept. For ten of your own, set the dataset's `backgrounds`.",
    arrange=_keep_ten,
)
