"""DomainBed's Rotated and Colored MNIST, and the same two on scikit-learn's 8×8 digits."""

import math
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from functools import cache
from importlib.metadata import distribution
from pathlib import Path
from typing import Annotated, Any, ClassVar

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from pydantic import Field
from torch import Tensor

from oodbench.api import (
    Classification,
    Dataset,
    Protocol,
    Rows,
    Source,
    Split,
    Task,
    domain_splits,
)
from oodbench.api.files import digest
from oodbench.api.images import ImageArray
from oodbench.builtin.datasets.mnist.files import MNIST, read_mnist

DIGITS = tuple("0123456789")
HALVES = ("5 to 9", "0 to 4")
ANGLES = (0, 15, 30, 45, 60, 75)
COLOR_FLIPS = {"+90%": 0.1, "+80%": 0.2, "-90%": 0.9}


class _Digits(Dataset):
    """Shuffles a pool of digits and deals them out to the domains in turn."""

    side: ClassVar[int]
    recipe: ClassVar[dict[str, Any]]
    held_out: ClassVar[str]

    @abstractmethod
    def pool(self, raw: Path) -> tuple[NDArray, NDArray]:
        """Return [n, side, side] bytes and their digits."""

    @abstractmethod
    def shift(
        self, images: Tensor, digits: NDArray, env: NDArray, rng: np.random.Generator
    ) -> Rows:
        """Give each image the look, and the label, of its domain."""

    def protocol(self) -> Protocol:
        return Protocol(**self.recipe, test=self.held_out, batch_per_domain=64)

    def prepare(self, raw: Path, seed: int) -> Iterator[Split]:
        images, digits = self.pool(raw)
        rng = np.random.default_rng(seed)
        order = rng.permutation(len(digits))
        env = np.arange(len(order)) % len(self.domains())
        rows = self.shift(torch.from_numpy(images[order]), digits[order], env, rng)
        return domain_splits(rows, self.domains(), seed)


class _MNIST(_Digits):
    side: ClassVar[int] = 28
    recipe: ClassVar[dict[str, Any]] = {
        "model": {"name": "convnet"},
        "train": {"steps": 5001, "eval_every": 100},
    }

    def sources(self) -> Sequence[Source]:
        return [MNIST]

    def pool(self, raw: Path) -> tuple[NDArray, NDArray]:
        images, digits = zip(read_mnist(raw, "train"), read_mnist(raw, "t10k"), strict=True)
        return np.concatenate(images), np.concatenate(digits)


class _Bundled(_Digits):
    side: ClassVar[int] = 8
    recipe: ClassVar[dict[str, Any]] = {
        "model": {"name": "mlp", "width": 128},
        "train": {"steps": 501, "eval_every": 50},
    }

    def pool(self, raw: Path) -> tuple[NDArray, NDArray]:
        return _bundled_digits()


@cache
def _bundled_digits() -> tuple[NDArray, NDArray]:
    # The file behind `load_digits`. Importing scikit-learn would cost each process a second.
    path = distribution("scikit-learn").locate_file("sklearn/datasets/data/digits.csv.gz")
    table = np.loadtxt(str(path), np.int64, delimiter=",")
    return np.rint(table[:, :-1] * 255 / 16).astype(np.uint8).reshape(-1, 8, 8), table[:, -1]


class _Rotated(_Digits):
    held_out: ClassVar[str] = "0"

    def domains(self) -> Sequence[str]:
        return [str(angle) for angle in ANGLES]

    def task(self) -> Task:
        return Classification(shape=(1, self.side, self.side), outputs=10, class_names=DIGITS)

    def shift(
        self, images: Tensor, digits: NDArray, env: NDArray, rng: np.random.Generator
    ) -> Rows:
        fingerprint = digest("rotated", images.numpy())
        for position, angle in enumerate(ANGLES):
            images[env == position] = rotate(images[env == position], angle)
        return Rows.of(ImageArray(images[:, None], fingerprint), digits, env)


class _Colored(_Digits):
    held_out: ClassVar[str] = "-90%"

    label_noise: Annotated[float, Field(ge=0, le=0.5)] = 0.25
    """Share of labels flipped. Shape alone scores 1 minus this."""

    def domains(self) -> Sequence[str]:
        return list(COLOR_FLIPS)

    def task(self) -> Task:
        return Classification(shape=(2, self.side, self.side), outputs=2, class_names=HALVES)

    def shift(
        self, images: Tensor, digits: NDArray, env: NDArray, rng: np.random.Generator
    ) -> Rows:
        flips = np.array(list(COLOR_FLIPS.values()))[env]
        colored, labels, colors = colorize(images, digits, self.label_noise, flips, rng)
        return Rows.of(ImageArray(colored), labels, env, shuffled=colors != labels)


class RotatedMNIST(_Rotated, _MNIST):
    """MNIST in six domains, rotated by 0° to 75°."""


class ColoredMNIST(_Colored, _MNIST):
    """MNIST with noisy binary labels, and a colour that agrees with them 90%, 80% or 10%."""


class RotatedDigits(_Rotated, _Bundled):
    """`rotated-mnist` on scikit-learn's 1,797 bundled digits. It needs no download."""


class ColoredDigits(_Colored, _Bundled):
    """`colored-mnist` on scikit-learn's 1,797 bundled digits. It needs no download."""


def rotate(images: Tensor, degrees: float) -> Tensor:
    """Turn [n, side, side] bytes counter-clockwise, bilinearly, filling with zeros."""
    cos, sin = math.cos(math.radians(degrees)), math.sin(math.radians(degrees))
    turn = torch.tensor([[[cos, -sin, 0], [sin, cos, 0]]])
    grid = F.affine_grid(turn, [1, 1, *images.shape[1:]], align_corners=False)
    # The images pass as the channels of one picture, so they share the grid.
    return F.grid_sample(images[None].float(), grid, align_corners=False)[0].round().byte()


def colorize(
    images: Tensor, digits: NDArray, label_noise: float, flips: NDArray, rng: np.random.Generator
) -> tuple[Tensor, NDArray, NDArray]:
    """Return [n, 2, side, side] images, their labels and their colours.

    The label says whether the digit is below 5, apart from noise. The colour, which is the
    channel that holds the digit, equals the label except with each row's probability in `flips`.
    """
    labels = (digits < 5) ^ (rng.random(len(digits)) < label_noise)
    colors = labels ^ (rng.random(len(digits)) < flips)
    channels = torch.from_numpy(np.stack([~colors, colors], axis=1))
    return images[:, None] * channels[:, :, None, None], labels, colors
