"""Which splits make each score of a checkpoint."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from statistics import fmean

import numpy as np
import torch
from numpy.typing import NDArray

from oodbench.api import Metric, Metrics, Predicted, Rows, Score, Split, Task
from oodbench.engine.workload import random_parts
from oodbench.store.records import Scores
from oodbench.util.errors import UserError, suggest
from oodbench.util.hashing import derive_seed

Outputs = Mapping[str, Predicted]
"""By split."""


@dataclass(frozen=True, eq=False)
class Pool:
    """The rows of one or more splits, measured together and stored under one name."""

    name: str
    splits: tuple[Split, ...]

    @cached_property
    def rows(self) -> Rows:
        first = self.splits[0].rows
        return Rows.concat([replace(split.rows, inputs=first.inputs) for split in self.splits])

    def of(self, predicted: Outputs) -> Predicted:
        return Predicted.join([predicted[split.name] for split in self.splits], self.rows)


@dataclass(frozen=True)
class Reading:
    """A score, as the mean of one metric under these names."""

    metric: Metric
    names: tuple[str, ...]

    def of(self, metrics: Metrics) -> float | None:
        found = (metrics.get(name, {}).get(self.metric.name) for name in self.names)
        values = [value for value in found if value is not None]
        return fmean(values) if values and all(map(math.isfinite, values)) else None


class Scoring:
    def __init__(self, task: Task, splits: Sequence[Split], seed: int = 0) -> None:
        self.task, self._seed = task, seed
        self.splits = [s for s in splits if s.role not in ("train", "unlabeled") and len(s.rows)]
        self.pools = {split.name: Pool(split.name, (split,)) for split in self.splits}
        self.val = self._reading(task.val, "val")
        self.id = self._reading(task.id, "val")
        self.ood = self._reading(task.ood, "test")
        self._oracle = self._reading(replace(task.ood, splits=None), "oracle")
        self._train = Reading(task.metric_of(Score()), ("train",))

    def scores(self, metrics: Metrics, outputs: Outputs) -> Scores:
        halves = [self._measure_half(half, outputs) for half in self._halves] or [{}, {}]
        return Scores(
            *(one.of(metrics) for one in (self.val, self.id, self.ood, self._train, self._oracle)),
            *(one.of(half) for one in (self.val, self.id) for half in halves),
        )

    def check(self) -> None:
        """Refuse a score that names a metric or a split that no checkpoint will have."""
        if type(self.task).derived is not Task.derived:
            return  # it may add any
        for reading in (self.val, self.id, self.ood):
            pools = [self.pools[name] for name in reading.names if name in self.pools]
            if reading.names and not pools:
                hint = suggest(reading.names[0], self.pools)
                raise UserError(f'a score names the split "{reading.names[0]}". {hint}')
            if pools and (name := reading.metric.name) not in self.task.declared():
                rows = min(pools, key=lambda pool: len(pool.rows)).rows
                rows = rows[:: 1 + len(rows) * self.task.outputs // 2**22]
                blank = torch.zeros(len(rows), self.task.outputs)
                if name not in (known := self.task.metrics(blank, rows)):
                    raise UserError(f'a score names the metric "{name}". {suggest(name, known)}')

    def _reading(self, score: Score, role: str) -> Reading:
        names = score.splits or tuple(split.name for split in self.splits if split.role == role)
        wanted = set(names)
        members = tuple(split for split in self.splits if split.name in wanted)
        if score.pooled and len(members) > 1:
            name = "+".join(names) if score.splits else f"all {role}"
            self.pools[name], names = Pool(name, members), (name,)
        return Reading(self.task.metric_of(score), names)

    @cached_property
    def _halves(self) -> list[dict[str, tuple[NDArray, Rows]]]:
        """Two random halves of the validation rows, if the ID score would be flattered by them."""
        val, own = (
            {s.name for name in one.names if name in self.pools for s in self.pools[name].splits}
            for one in (self.val, self.id)
        )
        if not val & own:
            return []
        rng = np.random.default_rng(derive_seed(self._seed, "halves"))
        halved = {split.name: split.rows for split in self.splits if split.name in val | own}
        first = dict(zip(halved, random_parts(list(halved.values()), 0.5, rng), strict=True))
        sides: dict[str, NDArray] = {
            name: np.concatenate([first[split.name] for split in self.pools[name].splits])
            for name in (*self.val.names, *self.id.names)
            if name in self.pools
        }
        return [
            {
                name: (
                    np.flatnonzero(side == half),
                    self.pools[name].rows[side == half],
                )
                for name, side in sides.items()
                if (side == half).any()
            }
            for half in (True, False)
        ]

    def _measure_half(self, half: Mapping[str, tuple[NDArray, Rows]], outputs: Outputs) -> Metrics:
        wanted = {one.metric.name: one.metric for one in (self.val, self.id)}
        metrics = {}
        for name, (positions, rows) in half.items():
            split = self.pools[name].of(outputs).select(positions, rows)
            try:
                metrics[name] = {key: float(one.function(split)) for key, one in wanted.items()}
            except Exception:  # a task's own metric may need a class or group that a half lacks
                return {}
        return metrics
