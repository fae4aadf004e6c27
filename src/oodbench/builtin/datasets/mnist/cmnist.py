"""The IRM paper's Colored MNIST, and the recipe that it shares with CBMNIST."""

from abc import abstractmethod
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Annotated, ClassVar, Literal

import numpy as np
import torch
from numpy.typing import NDArray
from pydantic import Field

from oodbench.api import Binary, Dataset, Protocol, Rows, Source, Split, Task
from oodbench.api.images import ImageArray
from oodbench.builtin.datasets.mnist.digits import HALVES, colorize
from oodbench.builtin.datasets.mnist.files import MNIST, read_mnist

TEST = 2
"""The test set's number, after the training environments 0 and 1."""


class ShortcutMNIST(Dataset):
    """MNIST's training file as two environments and a test set, where a shortcut fails."""

    steps: ClassVar[int]
    anneal: ClassVar[int]

    size: Annotated[int, Field(ge=2, le=50_000)] = 50_000
    """Training images, both environments and `validation` together."""
    test_size: Annotated[int, Field(ge=1, le=10_000)] = 10_000
    """Test images."""
    validation: Annotated[float, Field(ge=0, lt=1)] = 0.0
    """Share of `size` held out of training to validate on: 0 as published, 0.2 in a search."""

    @abstractmethod
    def paint(
        self, raw: Path, images: NDArray, digits: NDArray, env: NDArray, rng: np.random.Generator
    ) -> Rows:
        """Add the shortcut. The column `shuffled` marks training rows that go against it."""

    def protocol(self) -> Protocol:
        irm = {"weight": 91257.18613115903, "anneal": self.anneal, "estimator": "square"}
        return Protocol(
            model={"name": "mlp", "width": 390, "init": "xavier"},
            train={"steps": self.steps, "batch_size": "full", "l2": 0.00110794568, "clip": 0.0},
            defaults={
                "adam": {"lr": 4.898536566546834e-4},
                "irm": irm | {"rescale": True, "reset_optimizer": False},
            },
            when_searching={"validation": 0.2},
        )

    def sources(self) -> Sequence[Source]:
        return [MNIST]

    def prepare(self, raw: Path, seed: int) -> Iterator[Split]:
        images, digits = read_mnist(raw, "train")
        rng = np.random.default_rng(seed)
        cut = len(digits) * 5 // 6  # the first 50,000 of 60,000
        train, test = rng.permutation(cut)[: self.size], np.arange(cut, len(digits))
        test = test[: self.test_size]
        source = np.concatenate([train, test])
        env = np.concatenate([np.arange(len(train)) % 2, np.full(len(test), TEST)])
        rows = self.paint(raw, images[source], digits[source], env, rng)
        rows = rows.assign(name=np.char.add("train/", source.astype(str)))
        held = round(self.validation * len(train))
        yield from _by_environment(rows[held : len(train)])
        if held:
            yield Split("validation", "val", rows[:held])
        yield Split("test", "test", rows[len(train) :], "test")


def _by_environment(rows: Rows) -> Iterator[Split]:
    """Yield each environment in two parts, so that a study records how it is made up."""
    shuffled = rows.columns["shuffled"]
    for env in (0, 1):
        for kind, members in {"typical": ~shuffled, "shuffled": shuffled}.items():
            if len(part := rows[members & (rows.env == env)]):
                yield Split(f"env{env}/{kind}", "train", part, f"env{env}")


class CMNIST(ShortcutMNIST):
    """MNIST with noisy binary labels and a colour that predicts them (Arjovsky et al., 2019)."""

    steps: ClassVar[int] = 901
    anneal: ClassVar[int] = 190

    resolution: Literal[7, 14, 28] = 14
    """Pixels a side. 14 keeps every second row and column."""
    label_noise: Annotated[float, Field(ge=0, le=0.5)] = 0.25
    """Share of labels flipped. Shape alone scores 1 minus this."""
    grayscale: bool = False
    """Sum the two channels. ERM is then the oracle, which cannot see the colour."""

    def task(self) -> Task:
        return Binary(
            shape=(1 if self.grayscale else 2, self.resolution, self.resolution), class_names=HALVES
        )

    def paint(
        self, raw: Path, images: NDArray, digits: NDArray, env: NDArray, rng: np.random.Generator
    ) -> Rows:
        stride = 28 // self.resolution
        small = torch.from_numpy(images[:, ::stride, ::stride].copy())
        flips = np.array([0.2, 0.1, 0.9])[env]
        colored, labels, colors = colorize(small, digits, self.label_noise, flips, rng)
        return Rows.of(
            ImageArray(small[:, None] if self.grayscale else colored),
            labels,
            env,
            shuffled=colors != labels,
            shuffled_by_digit=colors != (digits < 5),
        )
