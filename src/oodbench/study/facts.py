"""What preparing its data and its model has taught about a cell."""

import itertools
import math
from dataclasses import dataclass
from typing import Any, Self

from oodbench.api import Metric, Role, Split, Task
from oodbench.data.checks import Note
from oodbench.engine.trainer.scoring import Reading
from oodbench.metrics.classes import top_share
from oodbench.search import Choices, Space
from oodbench.spec import Cell

_SMALL_WEIGHTS = 2_000_000
_SMALL_BATCH = 2**19
_HEAVY_WORK = 2**27
_TOKENS = 64


@dataclass(frozen=True)
class SplitFacts:
    """A row of `splits`."""

    split: str
    role: Role
    domain: str | None
    size: int
    published: int | None
    majority: float | None

    @classmethod
    def of(cls, split: Split, task: Task) -> Self:
        size = len(split.rows)
        majority = top_share(split.rows.targets) if task.classes is not None and size else None
        return cls(split.name, split.role, split.domain, size, split.published, majority)


@dataclass(frozen=True, order=True)
class ModelSize:
    weights: int = 0
    row_size: float = math.inf
    """Numbers in one row, as the model encodes it. Text has no limit."""
    convolves: bool = False

    @property
    def work(self) -> float:
        """Roughly, the multiply-adds of one row: a weight is used at each token or place."""
        uses = _TOKENS if self.row_size == math.inf else self.row_size / 32 * self.convolves
        return self.weights * max(1, uses)


@dataclass(frozen=True)
class Facts:
    """One cell under one seed."""

    task: Task
    fingerprint: str
    data_fingerprint: str
    """Under seed 0, so that it tells whether other seeds' trials saw the same data."""
    train_rows: int
    environments: int
    """Of the training rows."""
    splits: tuple[SplitFacts, ...]
    readings: dict[str, Reading]
    """Of the scores "val", "id" and "ood"."""
    notes: tuple[Note, ...] = ()
    size: ModelSize = ModelSize()

    @property
    def val_metric(self) -> Metric:
        return self.readings["val"].metric

    @property
    def validates(self) -> bool:
        return any(split.role == "val" and split.size for split in self.splits)

    def steps(self, cell: Cell, values: dict[str, Any] | None = None) -> int:
        return cell.trial(values).train.total_steps(self.train_rows)

    def is_small(self, cell: Cell) -> bool:
        """Tell whether a step leaves a GPU waiting on Python, so that several trials fit on it."""
        few = self._batch_rows(cell) * self.size.row_size <= _SMALL_BATCH
        return few and self.size.weights <= _SMALL_WEIGHTS and not is_reshaped(cell)

    def is_heavy(self, cell: Cell) -> bool:
        """Tell whether a step gains from bf16 on a CPU. It would round measurements to 3 digits."""
        work = self._batch_rows(cell) * self.size.work
        return work >= _HEAVY_WORK and self.task.modality != "vector"

    def _batch_rows(self, cell: Cell) -> int:
        size = cell.trial().train.batch_size
        return self.train_rows if size == "full" else size

    def space(self, cell: Cell) -> Space:
        """Return the cell's space. A range that ends at a share of steps fits every trial."""
        space = cell.space(steps=0)
        keys = [key for key in ("train.steps", "train.epochs", "train.batch_size") if key in space]
        ends = [
            d.choices if isinstance(d := space[key], Choices) else (d.low, d.high) for key in keys
        ]
        corners = (dict(zip(keys, corner, strict=True)) for corner in itertools.product(*ends))
        return cell.space(min(self.steps(cell, corner) for corner in corners))


def is_reshaped(cell: Cell) -> bool:
    """Tell whether a cell's search varies the model or the size of a batch."""
    return any(key.startswith(("model.", "train.batch")) for key in cell.searched)
