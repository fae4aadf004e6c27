"""Metrics as values, and the scores that name them."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from oodbench.data.rows import Rows

if TYPE_CHECKING:
    from oodbench.api.tasks import Task

SHARE = "share"
"""The unit of a metric that lies in [0, 1], and is shown in percent."""
_PER_ROW = ("predictions", "scores", "losses", "confidence")


@dataclass(frozen=True, eq=False)
class Predicted:
    """A network's outputs on a whole split, on the CPU. Each array has a row per example."""

    task: "Task"
    outputs: Tensor
    rows: Rows

    @property
    def targets(self) -> NDArray:
        return self.rows.targets

    @cached_property
    def predictions(self) -> NDArray:
        return self.task.predict(self.outputs).numpy()

    @cached_property
    def scores(self) -> NDArray:
        """Whether each prediction is right, or its squared error."""
        return self.task.scores(self.outputs, self.rows)

    @cached_property
    def losses(self) -> Tensor:
        return self.task.losses(self.outputs, torch.from_numpy(self.targets))

    @cached_property
    def probabilities(self) -> NDArray:
        """[examples, classes]."""
        return self.task.probabilities(self.outputs.double()).numpy()

    @cached_property
    def confidence(self) -> NDArray:
        """The probability of each predicted class."""
        if not self.task.classes:
            return np.full(len(self.rows), np.nan)
        return self.probabilities.max(1)

    def condensed(self) -> Self:
        """Return only the arrays that have one number a row. Many classes make the others huge."""
        result = replace(self, outputs=self.outputs.new_empty((len(self.rows), 0)))
        vars(result).update({name: getattr(self, name) for name in _PER_ROW})
        return result

    def select(self, positions: NDArray, rows: Rows) -> Self:
        """Return the part at these positions, which is `rows`."""
        result = replace(self, outputs=self.outputs[torch.from_numpy(positions)], rows=rows)
        vars(result).update({name: values[positions] for name, values in self._known().items()})
        return result

    def split(self, parts: Sequence[Rows]) -> list[Self]:
        """Undo `join`, having computed for all rows at once what needs only their targets."""
        names = ["predictions", "losses", "confidence"]
        names += ["probabilities"] if self.task.classes else []
        whole, start, results = {name: getattr(self, name) for name in names}, 0, []
        for rows in parts:
            span = slice(start, start := start + len(rows))
            results.append(replace(self, outputs=self.outputs[span], rows=rows))
            vars(results[-1]).update({name: values[span] for name, values in whole.items()})
        return results

    @classmethod
    def join(cls, parts: Sequence[Self], rows: Rows) -> Self:
        """Return the parts one after another, which is `rows`."""
        if len(parts) == 1:
            return parts[0]
        result = cls(parts[0].task, torch.cat([part.outputs for part in parts]), rows)
        for name, first in parts[0]._known().items():
            join: Any = torch.cat if torch.is_tensor(first) else np.concatenate
            vars(result)[name] = join([getattr(part, name) for part in parts])
        return result

    def _known(self) -> dict[str, Any]:
        return {name: values for name, values in vars(self).items() if name in _PER_ROW}


@dataclass(frozen=True)
class Metric:
    """One measure of a whole split, and how to read it."""

    name: str
    function: Callable[[Predicted], float]
    higher_is_better: bool = True
    unit: str = SHARE
    reads_outputs: bool = True
    """False if it needs neither `outputs` nor `probabilities`, which then need not be kept."""

    def prefers(self, value: float, other: float) -> bool:
        return value > other if self.higher_is_better else value < other

    def cost(self, value: float) -> float:
        """Return what a search minimises: below 1, the cost of a trial that diverges."""
        if self.higher_is_better and self.unit == SHARE:
            return 1 - value
        error = -value if self.higher_is_better else value
        return 1 - 1 / (1 + math.log1p(error)) if error >= 0 else -math.log1p(-error)

    def format(self, value: float) -> str:
        return f"{value:.1%}" if self.unit == SHARE else f"{value:.4g}"


LOSS = Metric("loss", lambda split: split.losses.mean().item(), False, "loss", False)


@dataclass(frozen=True)
class Score:
    """A metric's unweighted mean over splits. Both default to what the task and role imply."""

    metric: str | Metric | None = None
    splits: tuple[str, ...] | None = None
    pooled: bool = False
    """Measure the splits' rows as one split, so that each row counts equally."""
