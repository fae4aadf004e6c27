"""From gaps and their noise to outcomes, and to the seeds that an undecided one needs."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy import special

from oodbench.analysis.statistics import ALPHA, holm
from oodbench.analysis.verdict.seed_noise import Noise

BETTER, WORSE, EQUIVALENT, UNDECIDED = "better", "worse", "equivalent", "undecided"
MIN_SEEDS = 3
MOST_SEEDS = 10_000  # that `seeds_needed` names
_POWER = 0.8


class Gaps(NamedTuple):
    """[pairs] each: a mean gap, the seeds behind it, and its two kinds of noise."""

    mean: NDArray
    seeds: NDArray
    of_seeds: Noise
    of_rows: Noise

    @classmethod
    def joined(cls, parts: Sequence["Gaps"]) -> "Gaps":
        mean, seeds, *noises = (np.concatenate(field, -1) for field in zip(*parts, strict=True))
        return cls(mean, seeds, *(Noise(*noise) for noise in noises))

    def at(self, index: NDArray) -> "Gaps":
        mean, seeds, *noises = (np.take(field, index, -1) for field in self)
        return Gaps(mean, seeds, *(Noise(*noise) for noise in noises))

    def half_width(self, alpha: ArrayLike = ALPHA) -> NDArray[np.float64]:
        variance, df = self.noise()
        return np.sqrt(variance) * special.stdtrit(df, 1 - np.divide(alpha, 2))

    def noise(self, seeds: ArrayLike | None = None) -> Noise:
        """Return the whole noise, or what it would be with another number of `seeds`."""
        seeds = self.seeds if seeds is None else np.asarray(seeds)
        own, rows = self.of_seeds.variance * self.seeds / seeds, self.of_rows.variance
        df = np.maximum(1, self.of_seeds.df * (seeds - 1) / np.maximum(self.seeds - 1, 1))
        # Accuracies move in whole rows, so two or three seeds can agree by chance.
        total = np.where((own == 0) & (rows == 0) & (seeds <= MIN_SEEDS), np.nan, own + rows)
        # Cochran and Cox's weights. Satterthwaite's trust a small variance from three seeds.
        part = np.divide(own, total, out=np.ones_like(total), where=total > 0)
        return Noise(total, 1 / (np.maximum(part / df + (1 - part) / self.of_rows.df, 1e-6)))


class Decision(NamedTuple):
    """[pairs] each. The interval excludes 0 exactly where `p_holm` is under 5%."""

    low: NDArray[np.float64]
    high: NDArray[np.float64]
    p: NDArray[np.float64]
    p_holm: NDArray[np.float64]
    outcome: NDArray[np.str_]
    seeds_needed: NDArray[np.float64]  # NaN if decided, or if the test rows are too few


def decide(
    gaps: Gaps, margin: float | NDArray, higher_is_better: bool | NDArray, alpha: float = ALPHA
) -> Decision:
    """Decide one question's pairs, so that the chance of any false claim is at most `alpha`."""
    (variance, df), size = gaps.noise(), np.abs(gaps.mean)
    se, tests = np.sqrt(variance), len(size)
    with np.errstate(divide="ignore", invalid="ignore"):
        t = np.where(size > 1e-12, size / se, 0 * se)
    p = 2 * special.stdtr(df, -t)
    p_holm = np.minimum(1, holm(p) * ALPHA / alpha)  # on the scale of the whole study's 5%
    # The intervals hold together (Bonferroni), and narrow where Holm's later steps find a gap.
    stepped = (p_holm < ALPHA) & (p * tests >= alpha)
    steps = np.where(stepped, tests - p.argsort().argsort(), tests)
    half = gaps.half_width(alpha / steps)
    outcome: NDArray = np.select(
        [size + half <= margin, ~(p_holm < ALPHA), (gaps.mean > 0) == higher_is_better],
        np.array([EQUIVALENT, UNDECIDED, BETTER]),
        WORSE,
    )
    needed = np.full(tests, np.nan)
    if (undecided := outcome == UNDECIDED).any():
        needed[undecided] = _seeds_needed(gaps, margin, alpha / tests)[undecided]
    return Decision(gaps.mean - half, gaps.mean + half, p, p_holm, outcome, needed)


def _seeds_needed(gaps: Gaps, margin: float | NDArray, alpha: float) -> NDArray[np.float64]:
    """Return the fewest seeds that would probably decide each pair, if its gap is as it seems."""
    size = np.abs(gaps.mean)
    room = np.maximum(size, margin - size)

    def settled(seeds: NDArray) -> NDArray[np.bool_]:
        variance, df = gaps.noise(seeds)
        # New seeds move the estimate. The test rows stay.
        drift = special.ndtri(_POWER) * np.sqrt(gaps.of_seeds.variance * gaps.seeds / seeds)
        return np.sqrt(variance) * special.stdtrit(df, 1 - alpha / 2) + drift <= room

    low, high = gaps.seeds, np.full(len(size), MOST_SEEDS)
    possible = settled(high)
    while (high - low > 1).any():
        middle = (low + high + 1) // 2
        enough = settled(middle)
        low, high = np.where(enough, low, middle), np.where(enough, middle, high)
    unknown = np.isnan(gaps.of_seeds.variance)  # one seed says nothing of the noise
    return np.where(possible, high, np.where(unknown, MIN_SEEDS, np.nan))


def stages(max_seeds: int | None) -> list[int]:
    """Return the numbers of seeds to which an undecided study grows: 5, 10 and 20 for 20."""
    if max_seeds is None:
        return []
    half = math.ceil(max_seeds / 2)
    return [*stages(half if half > MIN_SEEDS else None), max_seeds]


def alpha_per_look(max_seeds: int | None) -> float:
    """Return the part of the 5% that one look spends: at the spec's seeds, and at each stage."""
    return ALPHA / (1 + len(stages(max_seeds)))
