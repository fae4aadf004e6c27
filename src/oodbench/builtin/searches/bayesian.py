"""Bayesian search: a Sobol design, and then whatever SMAC's model expects the most of."""

from typing import Literal

import numpy as np
from numpy.typing import NDArray
from scipy.stats.qmc import Sobol

from oodbench.api.search import Space, Values, defaults, nearest
from oodbench.builtin.searches.surrogates import Surrogate

MIN_RESULTS = 3
MAX_RESULTS = 64
"""The model sees no more, so that a proposal takes as long in a long search as in a short one."""
ANYWHERE, NEARBY = 64, 192
"""Candidates drawn from the whole space, and from around the leading trials."""
LEADERS = 3
STEPS = (0.1, 0.2, 0.4)
"""How far from a leader a candidate lies, as standard deviations in ranges."""

_GRID = 2**30

Point = tuple[float, ...]
"""Each setting's quantile in its range."""


class SmacSearch:
    """A later cost of the same values replaces the earlier one."""

    def __init__(
        self, space: Space, seed: int, initial: int, surrogate: Literal["gp", "forest"]
    ) -> None:
        self.space, self._initial = space, initial
        self._random = np.random.default_rng(seed)
        self._surrogate = Surrogate(space, seed, surrogate)
        self._costs: dict[Point, float] = {}
        self._tried: set[Point] = set()
        self._design = Sobol(len(space), rng=self._random)
        self._shift = np.zeros(len(space), np.int64)
        if start := defaults(space):
            # Flipping the same bits of each point keeps the design even, and starts it at trial 0.
            first = self._point(nearest(space, start))
            self._shift = _bits(self._design.random(1)[0]) ^ _bits(np.array(first))
            self._tried.add(first)

    def tell(self, values: Values, cost: float | None) -> None:
        self._tried.add(point := self._point(values))
        self._costs[point] = np.inf if cost is None else cost

    def ask(self) -> Values:
        if len(self._tried) < self._initial or len(self._costs) < MIN_RESULTS:
            # A result from before it began stands for a point.
            while self._design.num_generated < len(self._tried):
                self._design.random(1)
            candidates = (_bits(self._design.random(1)) ^ self._shift) / _GRID
        else:
            candidates = self._by_promise()
        for candidate in candidates:  # among choices and integers, many are one trial
            quantiles = zip(self.space.items(), candidate.tolist(), strict=True)
            values = {key: dimension.at(quantile) for (key, dimension), quantile in quantiles}
            if (point := self._point(values)) not in self._tried:
                break
        self._tried.add(point)
        return values

    def _by_promise(self) -> NDArray:
        """Return candidates [count, settings], the most promising first."""
        told, costs = list(self._costs), np.fromiter(self._costs.values(), float)
        kept = _thinned(np.argsort(costs, kind="stable"))
        points = np.array([told[index] for index in kept])
        self._surrogate.fit(points, costs[kept], len(told))
        random, shape = self._random, (NEARBY, len(self.space))
        moved = points[random.integers(LEADERS, size=NEARBY)]
        moved += random.choice(STEPS, (NEARBY, 1)) * random.normal(size=shape)
        reflected = 1 - abs(1 - moved % 2)
        candidates = np.vstack([reflected, random.random((ANYWHERE, len(self.space)))])
        # The last bits depend on the machine and its threads, and must not break a tie.
        promise = self._surrogate.promise(candidates).astype(np.float32)
        return candidates[np.argsort(-promise, kind="stable")]

    def _point(self, values: Values) -> Point:
        return tuple(dimension.quantile(values[key]) for key, dimension in self.space.items())


def _thinned(ranking: NDArray) -> NDArray:
    """Keep the best, and as many spread evenly over the rest."""
    if len(ranking) <= MAX_RESULTS:
        return ranking
    half = MAX_RESULTS // 2
    return ranking[np.r_[:half, np.linspace(half, len(ranking) - 1, half, dtype=int)]]


def _bits(quantiles: NDArray) -> NDArray:
    return np.minimum(quantiles * _GRID, _GRID - 1).astype(np.int64)
