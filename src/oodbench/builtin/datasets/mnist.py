"""Reading MNIST's four files, packed or not (LeCun, Cortes and Burges)."""

import gzip
import math
import zlib
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from oodbench.api import UserError

URL = "https://ossci-datasets.s3.amazonaws.com/mnist/"
FILES = {
    "train-images-idx3-ubyte": "f68b3c2dcbeaaa9fbdd348bbdeb94873",
    "train-labels-idx1-ubyte": "d53e105ee54ea40749a09fcbcd1e9432",
    "t10k-images-idx3-ubyte": "9fb629c4189551a2d022fa330f9573f3",
    "t10k-labels-idx1-ubyte": "ec29112dd5afa0611ce80d1b7f02629c",
}


def fetch_mnist(raw: Path) -> None:
    import pooch

    folder = raw / "MNIST" / "raw"
    for name, md5 in FILES.items():
        if not (folder / name).exists() and not (folder / f"{name}.gz").exists():
            try:
                pooch.retrieve(f"{URL}{name}.gz", f"md5:{md5}", f"{name}.gz", folder)
            except (OSError, ValueError) as error:
                raise UserError(f"MNIST could not be downloaded into {folder}: {error}") from None


def read_mnist(raw: Path, part: str) -> tuple[NDArray, NDArray]:
    """Return the [n, 28, 28] bytes and [n] digits of "train" or "t10k"."""
    folder = raw / "MNIST" / "raw"
    images = _read_idx(folder / f"{part}-images-idx3-ubyte", dimensions=3)
    labels = _read_idx(folder / f"{part}-labels-idx1-ubyte", dimensions=1)
    if len(images) != len(labels):
        raise UserError(f"{folder} has {len(images)} {part} images and {len(labels)} labels.")
    return images, labels.astype(np.int64)


def _read_idx(path: Path, dimensions: int) -> NDArray:
    packed = not path.exists()
    path = path.with_name(f"{path.name}.gz") if packed else path
    try:
        data = gzip.decompress(path.read_bytes()) if packed else path.read_bytes()
        magic, *shape = np.frombuffer(data, ">u4", 1 + dimensions).tolist()
        values = np.frombuffer(data, np.uint8, offset=4 * (1 + dimensions))
        if magic != 2048 + dimensions or len(values) != math.prod(shape):
            raise ValueError("its header does not match its length")
    except (EOFError, ValueError, gzip.BadGzipFile, zlib.error) as error:
        raise UserError(f"{path} is damaged ({error}). Delete it to download it again.") from None
    return values.reshape(shape).copy()
