"""Tiny tasks that any sound method learns, and a tiny model for any input."""

import math
import zlib
from dataclasses import dataclass, replace
from functools import cache, cached_property
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from oodbench.api import (
    Array,
    Binary,
    Classification,
    Model,
    Network,
    Regression,
    Role,
    Rows,
    Split,
    Task,
)
from oodbench.data.text import Texts
from oodbench.engine.workload import Workload

WORDS = (
    ("cat", "dog", "horse"),
    ("red", "green", "blue"),
    ("one", "two", "three"),
    ("bread", "rice", "milk"),
    ("the", "and", "with"),
)
"""Those of each class, then those of none."""

_PARTS: dict[Role, slice] = {
    "train": slice(360),
    "val": slice(360, 500),
    "unlabeled": slice(500, 560),
}
_CLASS_SHARES, _ENV_SHARES = (0.34, 0.28, 0.22, 0.16), (0.42, 0.33, 0.25)
_ROWS, _CLASSES, _WIDTH = 560, len(_CLASS_SHARES), 32
_NOISE = 0.1


@dataclass(frozen=True)
class Exercise:
    name: str
    task: Task
    rows: Rows

    @cached_property
    def splits(self) -> tuple[Split, ...]:
        return tuple(Split(role, role, self.rows[part]) for role, part in _PARTS.items())

    def workload(self, model: Model) -> Workload:
        inputs = model.encode(self.rows.inputs)
        splits = tuple(replace(s, rows=replace(s.rows, inputs=inputs)) for s in self.splits)
        return Workload(self.task, splits, splits[0].rows, self.name)

    def is_learnt(self, score: float) -> bool:
        """Tell whether a validation score is about halfway from a constant's to the best."""
        targets = self.rows.targets
        if self.task.classes:
            return score >= (np.bincount(targets).max() / len(targets) + 1 - _NOISE) / 2
        return score <= targets.var() / 2


@cache
def exercises() -> tuple[Exercise, ...]:
    """Return one task in five forms.

    So that any method has something to act on, it has unequal environments, classes and groups,
    a shortcut whose strength differs among them, wrong labels, and rows without labels.
    """
    rng = np.random.default_rng(0)
    env = rng.choice(len(_ENV_SHARES), _ROWS, p=_ENV_SHARES)

    def sometimes_wrong(labels: NDArray, rate: Any) -> NDArray:
        return (labels + (rng.random(_ROWS) < rate) * rng.integers(1, _CLASSES, _ROWS)) % _CLASSES

    def rows(inputs: Any, targets: NDArray) -> Rows:
        classes = targets if targets.dtype.kind == "i" else 0
        return Rows.of(inputs, targets, env, group=classes * len(_ENV_SHARES) + env)

    cause = rng.choice(_CLASSES, _ROWS, p=_CLASS_SHARES)
    labels = sometimes_wrong(cause, _NOISE)
    shortcut = sometimes_wrong(labels, 0.2 + 0.2 * env)
    marks = np.eye(_CLASSES)
    x = np.hstack([4 * marks[cause], marks[shortcut]]) + rng.normal(0, 0.7, (_ROWS, 2 * _CLASSES))
    x, shape = x.astype(np.float32), x.shape[1:]
    tiles = torch.from_numpy(x @ rng.normal(0, 0.3, (*shape, 48))).float().view(-1, 3, 4, 4)
    images = _Dimmed(nn.functional.interpolate(tiles, scale_factor=8.0).tanh())
    texts = [
        " ".join(rng.choice(WORDS[kind] * 4 + WORDS[-1], rng.integers(4, 10))) for kind in cause
    ]
    amounts = cause - cause.mean() + rng.normal(0, 0.2 + 0.15 * env)
    return (
        Exercise("vectors", Classification(shape=shape, outputs=_CLASSES), rows(x, labels)),
        Exercise(
            "images", Classification(shape=(3, 32, 32), outputs=_CLASSES), rows(images, labels)
        ),
        Exercise("text", Classification(shape=(), outputs=_CLASSES), rows(Texts(texts), labels)),
        Exercise("one logit", Binary(shape=shape), rows(x, labels % 2)),
        Exercise("regression", Regression(shape=shape), rows(x, amounts)),
    )


class _Dimmed(Array):
    """Images that training sees at a random brightness, for methods that compare views."""

    augments = True

    def load(self, index: NDArray, rng: np.random.Generator | None) -> Any:
        gains = rng.uniform(0.8, 1, len(index)) if rng else np.ones(len(index))
        return super().load(index, rng), torch.from_numpy(gains).float()

    def finish(self, loaded: Any, device: torch.device) -> Tensor:
        return super().finish(loaded[0], device).mul_(loaded[1].to(device).view(-1, 1, 1, 1))


class TinyModel(Model):
    """One hidden layer, over a vector, a thumbnail or a bag of words."""

    def build(self, task: Task) -> Network:
        layers: list[nn.Module]
        if task.modality == "text":
            layers, width = [_BagOfWords(512, _WIDTH)], _WIDTH
        elif task.modality == "image":
            blocks = [nn.Conv2d(task.shape[0], 8, 3), nn.Conv2d(8, 8, 2, stride=2)]
            layers, width = [nn.AdaptiveAvgPool2d(8), *blocks, nn.Flatten()], 8 * 3 * 3
        else:
            layers, width = [nn.Flatten()], math.prod(task.shape)
        features = nn.Sequential(*layers, nn.Linear(width, _WIDTH), nn.ReLU())
        return Network(features, nn.Linear(_WIDTH, task.outputs))


class _BagOfWords(nn.Module):
    """The mean of a text's embeddings. Unlike `EmbeddingBag` it has second derivatives."""

    def __init__(self, buckets: int, width: int) -> None:
        super().__init__()
        self.embeddings = nn.Parameter(torch.randn(buckets, width))

    def forward(self, texts: list[str] | list[tuple[str, str]]) -> Tensor:
        counts = np.zeros((len(texts), len(self.embeddings)), np.float32)
        for row, text in zip(counts, texts, strict=True):
            for word in (text if isinstance(text, str) else " ".join(text)).split():
                row[zlib.crc32(word.encode()) % len(row)] += 1
        return torch.from_numpy(counts / counts.sum(1, keepdims=True).clip(1)) @ self.embeddings
