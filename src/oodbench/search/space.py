"""The settings that a search varies."""

import math
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Range:
    low: float
    high: float
    log: bool = False
    integer: bool = False
    complement: bool = False
    """Whether 1 − value is on a log scale."""
    unit: int = 1
    """Integers are multiples of this, as a batch is of the training domains."""
    default: Any = None
    """The value in trial 0, which may lie outside. None if there is no such trial."""
    floor: float | None = None
    """How far below `low` the search may move. None is not at all."""
    ceiling: float | None = None

    def at(self, quantile: float) -> float:
        """Return the value at a quantile in [0, 1) of the prior, which is uniform on its scale."""
        low, high = self._ends()
        return self.nearest(self.unscaled(low + (high - low) * quantile))

    def quantile(self, value: float) -> float:
        """Invert `at`. An integer lies in the middle of the stretch that gives it."""
        low, high = self._ends()
        middle = (self.scaled(value) + self.scaled(value + self.integer * self.unit)) / 2
        return (middle - low) / (high - low)

    def _ends(self) -> tuple[float, float]:
        return self.scaled(self.low), self.scaled(self.high + self.integer * self.unit)

    def nearest(self, value: float) -> float:
        value = min(max(value, self.low), self.high)
        # A power of ten may come back from its logarithm a hair short.
        return math.floor(value / self.unit + 1e-9) * self.unit if self.integer else value

    def count(self) -> float:
        return (self.high - self.low) // self.unit + 1 if self.integer else math.inf

    def scaled(self, value: float) -> float:
        if self.complement:
            return -math.log10(1 - value)
        return math.log10(value) if self.log else value

    def unscaled(self, position: float) -> float:
        if self.complement:
            return 1 - 10**-position
        return 10**position if self.log else position

    def stride(self) -> float:
        """Return the first step past an end, on its scale: a decade, or half of a linear range."""
        return 1.0 if self.log or self.complement else (self.high - self.low) / 2


@dataclass(frozen=True)
class Choices:
    choices: tuple[Any, ...]
    default: Any = None

    def at(self, quantile: float) -> Any:
        return self.choices[int(quantile * len(self.choices))]

    def quantile(self, value: Any) -> float:
        return (self.choices.index(value) + 0.5) / len(self.choices)

    def nearest(self, value: Any) -> Any:
        return value if value in self.choices else self.choices[0]

    def count(self) -> float:
        return len(self.choices)


Space = dict[str, Range | Choices]
Values = dict[str, Any]
"""A value for each setting of a space, by dotted key."""


def count_points(space: Space) -> float:
    """Return how many different trials a space holds: 1 if it is empty, often infinity."""
    return math.prod(dimension.count() for dimension in space.values())


def nearest(space: Space, values: Values) -> Values:
    return {key: dimension.nearest(values[key]) for key, dimension in space.items()}


def defaults(space: Space) -> Values | None:
    """Return trial 0, if the space has one. In a finite space it is one of the points."""
    if all(dimension.default is None for dimension in space.values()):
        return None
    values = {key: d.at(0) if d.default is None else d.default for key, d in space.items()}
    return values if count_points(space) == math.inf else nearest(space, values)
