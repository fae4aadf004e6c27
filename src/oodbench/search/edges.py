"""Moving past the end of a range, when results say that the best setting lies beyond it."""

import math
from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from statistics import StatisticsError, correlation

from oodbench.search.space import Range, Space, Values

MIN_RESULTS = 4
OUTER = 0.25
"""The share of a range, at each end, in which the best trial counts as near that end."""
MIN_TREND = 1.5
"""In standard errors: the rank correlation by which costs must fall towards that end."""


@dataclass(frozen=True)
class _End:
    key: str
    side: int
    """−1 for the low end, 1 for the high one."""


class Edges:
    """Proposes the best trial again with one setting past an end, and moves that end out."""

    def __init__(self, space: Space) -> None:
        self.space = space
        self._results: list[tuple[Values, float]] = []
        self._weighed = 0
        self._wins: dict[_End, int] = {}
        self._lost_from: dict[_End, float] = {}
        self._pending: dict[_End, float] = {}

    def tell(self, values: Values, cost: float | None) -> None:
        cost = math.inf if cost is None else cost
        for end in [end for end, value in self._pending.items() if values[end.key] == value]:
            self._move(end, self._pending.pop(end), all(cost <= c for _, c in self._results))
        self._results.append((values, cost))

    def _move(self, end: _End, tried: float, is_best: bool) -> None:
        """Move an end out to a trial that did well, and otherwise a third of the way."""
        span = self._range(end.key)
        now = span.high if end.side > 0 else span.low
        if is_best:
            self._wins[end] = self._wins.get(end, 0) + 1
        else:
            self._lost_from[end] = now
            tried = span.unscaled((2 * span.scaled(now) + span.scaled(tried)) / 3)
        moved = replace(span, low=min(span.low, tried), high=max(span.high, tried))
        self.space = self.space | {end.key: moved}

    def ask(self) -> Values | None:
        """Return a trial beyond an end, if the results since the last ask call for one."""
        count = len(self._results)
        if count < max(MIN_RESULTS, self._weighed + 1 + count // 32):
            return None
        self._weighed = count
        best, least = min(self._results, key=lambda result: result[1])
        ends = dict(self._open_ends())
        if least > 0 and all(cost == least for _, cost in self._results):
            # Nothing has learnt, or all has diverged, so each end is tried in turn.
            likely = -1 if least == math.inf else 1
            order = sorted(ends, key=lambda end: (self._wins.get(end, 0), end.side != likely))
        else:
            trends = {end: self._trend(end) for end in ends if self._is_near(best, end)}
            order = sorted((e for e in trends if trends[e] >= MIN_TREND), key=lambda e: -trends[e])
        if not order:
            return None
        self._pending[order[0]] = ends[order[0]]
        return best | {order[0].key: ends[order[0]]}

    def _open_ends(self) -> Iterator[tuple[_End, float]]:
        """Yield each end that can move, and where to. On a log scale the strides double."""
        for key, span in self.space.items():
            if not isinstance(span, Range):
                continue
            for side, now, limit in ((-1, span.low, span.floor), (1, span.high, span.ceiling)):
                end = _End(key, side)
                if limit is not None and limit != now and end not in self._pending:
                    stride = span.stride() * 2 ** self._wins.get(end, 0)
                    beyond = span.unscaled(span.scaled(now) + side * stride)
                    yield end, min(beyond, limit) if side > 0 else max(beyond, limit)

    def _is_near(self, best: Values, end: _End) -> bool:
        span, value = self._range(end.key), best[end.key]
        if span.log and value <= 0:  # a default that turns the setting off
            return False
        if end in self._lost_from:  # only a best trial on the ground gained since is news
            return end.side * (value - self._lost_from[end]) > 0
        return end.side * (span.quantile(span.nearest(value)) - 0.5) >= 0.5 - OUTER

    def _trend(self, end: _End) -> float:
        values = _ranks([end.side * values[end.key] for values, _ in self._results])
        merits = _ranks([-cost for _, cost in self._results])
        try:
            return correlation(values, merits) * math.sqrt(len(values) - 1)
        except StatisticsError:  # one of them is constant
            return 0.0

    def _range(self, key: str) -> Range:
        span = self.space[key]
        assert isinstance(span, Range)
        return span


def _ranks(numbers: Sequence[float]) -> list[int]:
    ordered = sorted(numbers)
    return [bisect_left(ordered, number) + bisect_right(ordered, number) for number in numbers]
