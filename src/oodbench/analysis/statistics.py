"""Statistics on arrays. scipy.special has all they need, and imports faster than scipy.stats."""

import math
from typing import NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike, NDArray
from scipy import special

ALPHA = 0.05


class Estimate(NamedTuple):
    """A mean, its standard error, its 95% t interval, and the two-sided p value against 0."""

    mean: float = math.nan
    se: float = math.nan
    low: float = math.nan
    high: float = math.nan
    p: float = math.nan


def estimate(values: ArrayLike) -> Estimate:
    """Summarise independent repeats. One value has a mean and nothing else."""
    values = np.asarray(values, float)
    values = values[~np.isnan(values)]
    n = len(values)
    if n < 2:
        return Estimate(*values)
    mean, se = values.mean(), values.std(ddof=1) / math.sqrt(n)
    if se <= 1e-12 * max(abs(mean), 1e-3):
        if abs(mean) < 1e-12:
            return Estimate(0.0, 0.0, 0.0, 0.0, 1.0)
        # Accuracies move in whole examples, so two or three can be equal by chance; t is then
        # infinite, and would claim certainty.
        return Estimate(mean, 0.0) if n < 4 else Estimate(mean, 0.0, mean, mean, 0.0)
    half = special.stdtrit(n - 1, 1 - ALPHA / 2) * se
    return Estimate(mean, se, mean - half, mean + half, 2 * special.stdtr(n - 1, -abs(mean) / se))


def holm(p_values: ArrayLike) -> NDArray[np.float64]:
    """Return Holm's adjusted p values. NaN stands for a test that was not made."""
    p = np.asarray(p_values, float)
    order = np.argsort(p)[: np.isfinite(p).sum()]
    adjusted = np.full(len(p), np.nan)
    adjusted[order] = np.maximum.accumulate(p[order] * np.arange(len(order), 0, -1)).clip(max=1)
    return adjusted


def probability_of_improvement(x: NDArray, y: NDArray) -> NDArray[np.float64]:
    """Return P(X > Y) + ½P(X = Y) over all pairs of runs (Agarwal et al., 2021).

    Runs lie along the last axis, and NaN stands for none. Without runs it is ½.
    """
    signs = np.sign(x[..., None] - y[..., None, :])
    pairs = np.maximum(1, np.isfinite(signs).sum((-2, -1)))
    return (np.nansum(signs, (-2, -1)) / pairs + 1) / 2


def line(x: NDArray, y: NDArray) -> tuple[float, float, float]:
    """Return the least-squares slope, intercept and R². Under three points fit nothing."""
    if len(x) < 3 or np.ptp(x) == 0:
        return math.nan, math.nan, math.nan
    (xx, xy), (_, yy) = np.cov(x, y)
    return xy / xx, y.mean() - xy / xx * x.mean(), xy**2 / (xx * yy) if np.ptp(y) else math.nan


def spearman(x: ArrayLike, y: ArrayLike, alpha: float = ALPHA) -> tuple[float, float, float]:
    """Return the rank correlation and its interval (Bonett and Wright, 2000)."""
    rank_x, rank_y = (pd.Series(np.asarray(values)).rank().to_numpy() for values in (x, y))
    n = len(rank_x)
    if n < 4 or not np.ptp(rank_x) or not np.ptp(rank_y):
        return math.nan, math.nan, math.nan
    rho = float(np.corrcoef(rank_x, rank_y)[0, 1])
    z = math.atanh(rho * (1 - 1e-12))
    half = special.ndtri(1 - alpha / 2) * math.sqrt((1 + rho**2 / 2) / (n - 3))
    return rho, math.tanh(z - half), math.tanh(z + half)


def curvature(x: NDArray, y: NDArray, draws: int = 2000) -> tuple[float, float, float]:
    """Return c of y = a + bx + cx², and its 95% percentile bootstrap interval."""
    if len(np.unique(x)) < 3:
        return math.nan, math.nan, math.nan
    n, scale = len(x), x.std()
    powers = np.vander((x - x.mean()) / scale, 5, increasing=True)
    terms = np.hstack([powers, powers[:, :3] * y[:, None]])
    # A resample's normal equations need only its sums of these eight terms.
    generator, sums = np.random.default_rng(0), [terms.sum(0, keepdims=True)]
    for chunk in np.array_split(np.arange(draws), min(draws, 1 + draws * n // 200_000)):
        picks = generator.integers(n, size=(len(chunk), n)) + n * np.arange(len(chunk))[:, None]
        sums.append(np.bincount(picks.ravel(), minlength=picks.size).reshape(-1, n) @ terms)
    total = np.vstack(sums)
    normal = total[:, np.add.outer(range(3), range(3))]
    solvable = np.linalg.det(normal / n) > 1e-12
    if not solvable[0] or solvable.sum() < 2:
        return math.nan, math.nan, math.nan
    c = np.linalg.solve(normal[solvable], total[solvable, 5:, None])[:, 2, 0] / scale**2
    c[np.abs(c) * scale**2 <= 1e-9 * y.std()] = 0  # rounding error on an exact line
    low, high = np.quantile(c[1:], [ALPHA / 2, 1 - ALPHA / 2])
    return c[0], low, high


def expected_best(by: NDArray, values: NDArray, budgets: NDArray) -> NDArray[np.float64]:
    """Return the expected value of the trial that is highest `by`, among n drawn at random.

    From Dodge et al. (2019), for each n in `budgets`. Tied trials share their weight.
    """
    _, tie, sizes = np.unique(by, return_inverse=True, return_counts=True)
    below = np.concatenate([[0], np.cumsum(sizes)]) / len(by)
    return np.diff(below ** budgets[:, None]) @ (np.bincount(tie, values) / sizes)
