"""MNIST digits on CIFAR-10 backgrounds (Mishra and Liu, 2022)."""

from collections.abc import Sequence
from pathlib import Path
from typing import ClassVar, Literal

import numpy as np
from numpy.typing import NDArray

from oodbench.api import Classification, Rows, Source, Task
from oodbench.api.images import ImageArray
from oodbench.builtin.datasets.mnist import cifar
from oodbench.builtin.datasets.mnist.cmnist import TEST, ShortcutMNIST
from oodbench.builtin.datasets.mnist.digits import DIGITS

# The background, as a CIFAR-10 class, of each digit.
USUAL = np.array([8, 7, 5, 4, 0, 9, 1, 6, 3, 2])
ALTERNATE = np.array([5, 8, 3, 2, 4, 1, 7, 9, 6, 0])
AT_TEST = np.array([4, 9, 6, 1, 2, 0, 8, 7, 5, 3])
OTHERS = np.array([np.setdiff1d(range(10), pair) for pair in zip(USUAL, AT_TEST, strict=True)])


class CBMNIST(ShortcutMNIST):
    """MNIST where each digit has its own background in training, and another one at test."""

    steps: ClassVar[int] = 701
    anneal: ClassVar[int] = 200

    variant: Literal["I", "II", "III"] = "I"
    """I shuffles the background of 1% and 2% of the two environments, to any of eight others.
    II shuffles as many, to one alternate for each digit. III is I with 10% and 20%."""
    grouping: Literal["A", "B"] = "A"
    """A is those two environments. B regroups the same images: every shuffled one in the second."""
    resolution: Literal[8, 16, 32] = 32
    """Pixels a side. 16 keeps every second row and column."""
    backgrounds: Path | None = None
    """A folder of ten images to use, in the order of their names. Default: CIFAR-10's."""

    def sources(self) -> Sequence[Source]:
        return [*super().sources(), *([] if self.backgrounds else [cifar.BACKGROUNDS])]

    def fetch(self, raw: Path) -> None:
        for source in super().sources() if _has_only_batch(raw) else self.sources():
            source.ensure(raw)

    def task(self) -> Task:
        return Classification(
            shape=(3, self.resolution, self.resolution), outputs=10, class_names=DIGITS
        )

    def paint(
        self, raw: Path, images: NDArray, digits: NDArray, env: NDArray, rng: np.random.Generator
    ) -> Rows:
        rates = np.array([0.1, 0.2, 0] if self.variant == "III" else [0.01, 0.02, 0])
        shuffled = rng.random(len(digits)) < rates[env]
        other = OTHERS[digits, rng.integers(8, size=len(digits))]
        other = ALTERNATE[digits] if self.variant == "II" else other
        background = np.select([env == TEST, shuffled], [AT_TEST[digits], other], USUAL[digits])
        if self.grouping == "B":
            env = np.where(env == TEST, TEST, shuffled)
        stride = cifar.SIDE // self.resolution
        ink = np.pad(images, ((0, 0), (2, 2), (2, 2)))[:, None, ::stride, ::stride]
        scenes = np.rint(0.8 * self._scenes(raw)[:, :, ::stride, ::stride]).astype(np.uint8)
        pictures = scenes[background]
        np.minimum(pictures, 255 - ink, out=pictures)  # so that the sum stops at white
        pictures += ink
        return Rows.of(ImageArray(pictures), digits, env, shuffled=shuffled, background=background)

    def _scenes(self, raw: Path) -> NDArray:
        if self.backgrounds is None and _has_only_batch(raw):
            return cifar.read_batch(raw / cifar.BATCH)
        return cifar.read_folder(self.backgrounds or raw / cifar.BACKGROUNDS.folder)


def _has_only_batch(raw: Path) -> bool:
    return (raw / cifar.BATCH).is_file() and bool(cifar.BACKGROUNDS.missing(raw))
