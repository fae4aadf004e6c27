import numpy as np
import pytest
from PIL import Image
from sklearn.datasets import load_digits


@pytest.fixture(scope="session")
def raw(tmp_path_factory):
    """A data folder with 1,200 8×8 digits blown up as MNIST, and ten plain backgrounds."""
    folder, digits = tmp_path_factory.mktemp("raw"), load_digits()
    images = np.pad(np.kron(digits.images[:1200] * 15, np.ones((3, 3))), ((0, 0), (2, 2), (2, 2)))
    (folder / "MNIST/raw").mkdir(parents=True)
    for part in ("train", "t10k"):
        for name, values in {"images-idx3": images, "labels-idx1": digits.target[:1200]}.items():
            header = np.array([2048 + values.ndim, *values.shape], ">u4").tobytes()
            content = header + values.astype(np.uint8).tobytes()
            (folder / f"MNIST/raw/{part}-{name}-ubyte").write_bytes(content)
    (folder / "cifar10-backgrounds").mkdir()
    for label in range(10):
        colour = (25 * label, 250 - 25 * label, 100 * (label % 3))
        Image.new("RGB", (32, 32), colour).save(folder / f"cifar10-backgrounds/{label}.png")
    return folder
