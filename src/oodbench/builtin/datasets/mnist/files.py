"""Reading MNIST's four files, packed or not (LeCun, Cortes and Burges)."""

import gzip
import math
import zlib
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from oodbench.api import Remote, Source, UserError

_URL = "https://ossci-datasets.s3.amazonaws.com/mnist"
_UNPACKED_MD5 = {
    "train-images-idx3-ubyte": "6bbc9ace898e44ae57da46a324031adb",
    "train-labels-idx1-ubyte": "a25bea736e30d166cdddb491f175f624",
    "t10k-images-idx3-ubyte": "2646ac647ad5339dbf082846283269ea",
    "t10k-labels-idx1-ubyte": "27ae3e4e09519cfbb04c329615203637",
}
MNIST = Source(
    "mnist",
    "MNIST/raw",
    expects=tuple(_UNPACKED_MD5),
    files=tuple(
        Remote(f"{_URL}/{name}.gz", checksum=f"md5:{md5}") for name, md5 in _UNPACKED_MD5.items()
    ),
    size=11_594_722,
    automatic=True,
)


def read_mnist(raw: Path, part: str) -> tuple[NDArray, NDArray]:
    """Return the [n, 28, 28] bytes and [n] digits of "train" or "t10k"."""
    folder = raw / MNIST.folder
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
