"""Tiny tasks that any sound method learns, and a tiny model for any input."""

import math
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from oodbench.api import (
    Binary,
    Classification,
    Model,
    Network,
    Regression,
    Rows,
    Task,
    domain_splits,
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

_ROWS, _CLASSES, _WIDTH = 600, 4, 32
_NOISE = 0.1


@dataclass(frozen=True)
class Probe:
    name: str
    task: Task
    rows: Rows

    def workload(self, model: Model) -> Workload:
        rows = self.rows
        rows = Rows(model.encode(rows.inputs), rows.index, rows.targets, rows.env)
        splits = tuple(domain_splits(rows, ("a", "b"), seed=0))
        train = Rows.concat([split.rows for split in splits if split.role == "train"])
        return Workload(self.task, splits, train, self.name)

    def is_learnt(self, score: float) -> bool:
        """Tell whether a validation score is about halfway from chance to the best possible."""
        if self.task.classes:
            return score >= (1 / self.task.classes + 1 - _NOISE) / 2
        return score <= self.rows.targets.var() / 2


def probes() -> Iterator[Probe]:
    """Yield one task in five forms.

    It has two environments, a shortcut that is stronger in one, and wrong labels, so that a
    method's settings have something to act on.
    """
    rng, env = np.random.default_rng(0), np.arange(_ROWS) % 2

    def sometimes_wrong(labels: NDArray, rate: Any) -> NDArray:
        return (labels + (rng.random(_ROWS) < rate) * rng.integers(1, _CLASSES, _ROWS)) % _CLASSES

    cause = rng.integers(_CLASSES, size=_ROWS)
    labels = sometimes_wrong(cause, _NOISE)
    shortcut = sometimes_wrong(labels, 0.2 + 0.4 * env)
    marks = np.eye(_CLASSES)
    x = np.hstack([4 * marks[cause], marks[shortcut]]) + rng.normal(0, 0.7, (_ROWS, 2 * _CLASSES))
    x, shape = x.astype(np.float32), x.shape[1:]
    yield Probe("vectors", Classification(shape=shape, outputs=_CLASSES), Rows.of(x, labels, env))

    tiles = torch.from_numpy(x @ rng.normal(0, 0.3, (*shape, 48))).float().view(-1, 3, 4, 4)
    images = nn.functional.interpolate(tiles, scale_factor=8.0).tanh()
    task = Classification(shape=(3, 32, 32), outputs=_CLASSES)
    yield Probe("images", task, Rows.of(images, labels, env))

    texts = [
        " ".join(rng.choice(WORDS[kind] * 4 + WORDS[-1], rng.integers(4, 10))) for kind in cause
    ]
    yield Probe(
        "text", Classification(shape=(), outputs=_CLASSES), Rows.of(Texts(texts), labels, env)
    )

    yield Probe("one logit", Binary(shape=shape), Rows.of(x, labels % 2, env))
    targets = cause - cause.mean() + rng.normal(0, 0.2 + 0.3 * env)
    yield Probe("regression", Regression(shape=shape), Rows.of(x, targets, env))


class ProbeModel(Model):
    """One hidden layer, over a vector, a thumbnail or a bag of words."""

    def build(self, task: Task) -> Network:
        layers: list[nn.Module]
        if task.modality == "text":
            layers, width = [_BagOfWords(512, _WIDTH)], _WIDTH
        elif task.modality == "image":
            layers = [nn.AdaptiveAvgPool2d(8), nn.Conv2d(task.shape[0], 8, 3), nn.Flatten()]
            width = 8 * 6 * 6
        else:
            layers, width = [nn.Flatten()], math.prod(task.shape)
        features = nn.Sequential(*layers, nn.Linear(width, _WIDTH), nn.ReLU())
        return Network(features, nn.Linear(_WIDTH, task.outputs))


class _BagOfWords(nn.Module):
    def __init__(self, buckets: int, width: int) -> None:
        super().__init__()
        self.bag = nn.EmbeddingBag(buckets, width)

    def forward(self, texts: list[str]) -> Tensor:
        words = [text.split() for text in texts]
        ids = [zlib.crc32(word.encode()) % self.bag.num_embeddings for w in words for word in w]
        starts = np.cumsum([0, *map(len, words[:-1])])
        return self.bag(torch.tensor(ids, dtype=torch.long), torch.from_numpy(starts))
