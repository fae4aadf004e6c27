"""How far a gap between two contenders would move under other seeds.

Three seeds give a variance two degrees of freedom, which is too few to decide anything. More are
borrowed from two places, each only as far as the scores bear it out: from held-out domains whose
luck is independent, and from other contenders that are about as noisy.
`benchmarks/verdicts.py` measures the error rates that result.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy import special

_OUTLIER = 0.35  # the chance of needlessly keeping a contender out of the pool, at `_TRUSTED_DF`
_BY_CHANCE = 1.4  # a design effect under this is partly put down to chance
_LENDERS = 3  # other contenders whose degrees of freedom a pair can borrow
_TRUSTED_DF = 6  # with fewer, a noisy pair can pass for a quiet one, and so borrows less


class Noise(NamedTuple):
    """[pairs] each: the variance of an estimate, and the degrees of freedom of that variance."""

    variance: NDArray
    df: NDArray


def gap_weights(gaps: NDArray, weights: NDArray) -> NDArray[np.float64]:
    """Return each gap's weight in its pair's mean. `gaps` is [pairs, contexts, seeds], or NaN.

    A context has its weight however many seeds it has, and none if it has none.
    """
    present = np.isfinite(gaps)
    seeds = present.sum(2, keepdims=True)
    parts = present * weights[:, None] / np.maximum(seeds, 1)
    return parts / parts.sum((1, 2), keepdims=True)


def fewest_seeds(gaps: NDArray) -> NDArray[np.int64]:
    """Return [pairs]: the seeds of the context that has fewest, among those that have any."""
    seeds = np.isfinite(gaps).sum(2)
    return np.where(seeds > 0, seeds, gaps.shape[2]).min(1)


def seed_noise(
    gaps: NDArray, weights: NDArray, blocks: NDArray, pairs: NDArray | None = None
) -> Noise:
    """Return the noise of each pair's mean gap, or NaN if a context has just one seed.

    Contexts with the same number in `blocks` may share a seed's luck. `pairs` is [pairs, 2], the
    numbers of the two contenders; without it, no pair borrows from another.
    """
    seeds, parts = fewest_seeds(gaps), gap_weights(gaps, weights)
    counts = np.isfinite(gaps).sum(2, keepdims=True)
    gaps = np.nan_to_num(gaps)
    residuals = gaps - gaps.sum(2, keepdims=True) / np.maximum(counts, 1)
    residuals *= parts * np.sqrt(counts / np.maximum(counts - 1, 1))
    order = np.argsort(blocks)
    _, starts = np.unique(blocks[order], return_index=True)
    by_block = np.add.reduceat(residuals[:, order], starts, 1)
    each = (by_block**2).sum(2)
    variance, df = np.where(seeds > 1, each.sum(1), np.nan), seeds - 1.0
    variance[variance < 1e-24] = 0  # rounding error on equal gaps

    noisy = variance > 0
    if noisy.any():
        each, own, least = each[noisy], variance[noisy], df[noisy]
        shared = _design_effect(by_block[noisy], own)
        df[noisy] = np.maximum(least, _across_blocks(each / own[:, None], least) / shared)
        contenders = 2
        if pairs is not None:
            contenders = len(np.unique(pairs[noisy]))
            variance[noisy], df[noisy] = _pooled(Noise(own, df[noisy]), pairs[noisy])
        if each.shape[1] > 1:  # the design effect is itself known from the seeds alone
            df = np.minimum(df, (contenders - 1) * (seeds + 1))
        variance *= shared
    return Noise(variance, df)


def detectable_deviations(pairs: NDArray, blocks: int, seeds: int, alpha: float) -> float:
    """Return the gap, in standard deviations of one search, that is found four times in five."""
    generator, smallest = np.random.default_rng(0), []
    for _ in range(max(1, 400 // len(pairs))):
        scores = generator.normal(size=(pairs.max() + 1, blocks, seeds))
        gaps = scores[pairs[:, 0]] - scores[pairs[:, 1]]
        variance, df = seed_noise(gaps, np.ones(blocks), np.arange(blocks), pairs)
        half = np.sqrt(variance) * special.stdtrit(df, 1 - alpha / 2)
        smallest += [half + gaps.mean((1, 2)), half - gaps.mean((1, 2))]
    return float(np.quantile(smallest, 0.8))


def _design_effect(by_block: NDArray, variance: NDArray) -> float:
    """Return Kish's factor: above 1 if a seed that is lucky in one block is so in the others."""
    effect = np.mean((by_block.sum(1) ** 2).sum(1) / variance)
    return max(1, min(effect, 2 * effect - _BY_CHANCE))


def _across_blocks(parts: NDArray, df: NDArray) -> NDArray:
    """Return Satterthwaite's degrees of freedom, given each block's part of a pair's variance."""
    own = np.minimum((df + 2) / (parts**2).sum(1) - 2, df * (parts > 0).sum(1))  # less their bias
    # A noisy block that one pair's few seeds happen to miss still shows in the other pairs.
    return np.minimum(own, df / (parts.mean(0) ** 2).sum()) if len(parts) > 1 else own


def _pooled(own: Noise, pairs: NDArray) -> Noise:
    """Lend degrees of freedom among like pairs. No pair's variance is lowered."""
    alike = _alike(own, pairs)
    pool, df = own.variance[alike].mean(), own.df[alike].mean()
    lenders = min(len(np.unique(pairs[alike])) - 2, _LENDERS)
    trust = min(1, (df - 1) / (_TRUSTED_DF - 1)) * np.minimum(1, pool / own.variance) ** 2
    return Noise(
        np.where(alike, np.maximum(own.variance, pool), own.variance),
        own.df + alike * df * lenders * trust,
    )


def _alike(own: Noise, pairs: NDArray) -> NDArray[np.bool_]:
    """Mark the pairs that remain once each clearly noisier contender is set aside, by an F test."""
    alike, df = np.ones(len(pairs), bool), own.df.mean()
    # A pair with few degrees of freedom of its own loses most by being left alone.
    level = _OUTLIER * min(1, df / _TRUSTED_DF) ** 2
    while (n := len(left := np.unique(pairs[alike]))) > 2:
        ends, variance = pairs[alike].ravel(), own.variance[alike]
        sums, counts = np.bincount(ends, variance.repeat(2))[left], np.bincount(ends)[left]
        with np.errstate(invalid="ignore", divide="ignore"):  # one may be in every pair
            ratio = np.nan_to_num(
                sums / counts / ((variance.sum() - sums) / (len(variance) - counts)), posinf=0
            )
        # From the variance of its pairs to that of its distance from the others' mean.
        f = max(0, (2 * (n - 1) * ratio.max() - (n - 2)) / n)
        if special.fdtrc(df, df * (n - 2), f) >= level / n:
            break
        alike &= (pairs != left[ratio.argmax()]).all(1)
    return alike
