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
    weights: int = 0
    """Parameters of the cell's model."""
    row_size: float = math.inf
    """Numbers in one row, as that model encodes it."""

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
        size = cell.trial().train.batch_size
        values = (self.train_rows if size == "full" else size) * self.row_size
        return self.weights <= _SMALL_WEIGHTS and values <= _SMALL_BATCH and not is_reshaped(cell)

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
