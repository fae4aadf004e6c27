"""A table's raw values as a network's first layer, fitted on the training rows alone."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from oodbench.builtin.datasets.table.columns import Kind

_MOST_LEVELS = 256  # of one column
_FEWEST_ROWS = 2  # of one level
_CYCLES = (365.2425, 7, 1)  # days
_QUANTILES = np.linspace(0, 1, 33)
_SAMPLE = 20_000  # rows, for quantiles


@dataclass(frozen=True, eq=False)
class Encoding:
    """Encoded rows hold every column standardised, then flags for levels, then waves for dates.

    A level is a category, or the absence of a value. What training has not met is encoded as the
    average training row is, by zeros.
    """

    mean: NDArray
    gain: NDArray
    """[columns]: 0 for categories, and for a column that never varies, which must sway no test."""
    levels: NDArray
    """[flags, 3]: a column, its value (-inf for none), and the share of rows that have it."""
    waves: NDArray
    """[waves, 3]: a column, the radians in a day, and a phase."""
    quantiles: NDArray
    """[columns, 33]: of the standardised values, for a model that bins them."""

    @classmethod
    def fit(cls, x: NDArray, kinds: Sequence[Kind]) -> Self:
        mean, gain = np.zeros((2, len(kinds)), np.float32)
        quantiles = np.zeros((len(kinds), len(_QUANTILES)), np.float32)
        levels, waves = [], []
        for column, (kind, cells) in enumerate(zip(kinds, x.T, strict=True)):
            known = cells[~np.isnan(cells)].astype(np.float64)
            if kind == "category":
                levels += _levels(column, np.nan_to_num(cells, nan=-np.inf), len(x))
                continue
            if _FEWEST_ROWS <= len(x) - len(known) < len(x):
                levels.append((column, -np.inf, 1 - len(known) / len(x)))
            mean[column] = known.mean() if len(known) else 0
            if len(known) and np.ptp(known):
                gain[column] = 1 / known.std()
                quantiles[column] = (_quantiles(known) - mean[column]) * gain[column]
                waves += _waves(column, known) if kind == "date" else []
        return cls(mean, gain, np.reshape(levels, (-1, 3)), np.reshape(waves, (-1, 3)), quantiles)

    @property
    def width(self) -> int:
        return len(self.mean) + len(self.levels) + len(self.waves)


class Encoder(nn.Module):
    mean: Tensor
    gain: Tensor
    levels: Tensor
    waves: Tensor

    def __init__(self, encoding: Encoding) -> None:
        super().__init__()
        for name in ("mean", "gain", "levels", "waves"):
            values = torch.tensor(getattr(encoding, name), dtype=torch.float32)
            self.register_buffer(name, values, persistent=len(values) > 0)

    def forward(self, x: Tensor) -> Tensor:
        parts = [((x - self.mean) * self.gain).nan_to_num()]
        if len(self.levels):
            columns, values, shares = self.levels.unbind(1)
            columns = columns.long()
            cells = x.masked_fill(x.isnan(), -math.inf).index_select(1, columns)
            flags = (cells == values).to(x.dtype)
            met = torch.zeros_like(x).index_add(1, columns, flags)
            parts.append(flags - shares * met.index_select(1, columns))
        if len(self.waves):
            columns, radians, phases = self.waves.unbind(1)
            days = x.index_select(1, columns.long())
            parts.append((days * radians + phases).sin().nan_to_num())
        return torch.cat(parts, 1) if len(parts) > 1 else parts[0]


def _quantiles(cells: NDArray) -> NDArray:
    """Count a common value for little, or a column that is mostly 0 would get a single bin."""
    values, counts = np.unique(cells[:: len(cells) // _SAMPLE + 1], return_counts=True)
    weights = np.minimum(counts, (counts.sum() - counts.max()) / len(_QUANTILES) + 1)
    return np.quantile(values, _QUANTILES, method="inverted_cdf", weights=weights)


def _levels(column: int, cells: NDArray, rows: int) -> list[tuple[int, float, float]]:
    values, counts = np.unique(cells, return_counts=True)
    commonest = np.argsort(-counts, kind="stable")[:_MOST_LEVELS]
    kept = [level for level in commonest if _FEWEST_ROWS <= counts[level] < rows]
    return [(column, values[level], counts[level] / rows) for level in kept]


def _waves(column: int, days: NDArray) -> list[tuple[int, float, float]]:
    """Return a sine and a cosine for each cycle that training spans and that its dates vary in."""
    cycles = [cycle for cycle in _CYCLES if np.ptp(days) > 0.9 * cycle and np.ptp(days % cycle)]
    return [(column, math.tau / cycle, phase) for cycle in cycles for phase in (0, math.pi / 2)]
