"""Scores by group."""

import numpy as np
from numpy.typing import NDArray


def group_sizes(groups: NDArray, count: int) -> NDArray:
    """Return [count]: the number of examples in each group.

    `groups` is [examples] of group numbers from 0, or, where groups overlap, an
    [examples, count] mask. An example may then be in several groups or in none.
    """
    return _group_sums(np.ones(len(groups)), groups, count).astype(np.int64)


def group_means(scores: NDArray, groups: NDArray, count: int) -> dict[int, float]:
    """Return each group's mean score, by its number. An empty group has none, and is left out.

    `scores` is [examples], and `groups` is as for `group_sizes`.
    """
    sums, sizes = _group_sums(scores, groups, count), group_sizes(groups, count)
    return {int(group): float(sums[group] / sizes[group]) for group in np.flatnonzero(sizes)}


def group_quantile(scores: NDArray, groups: NDArray, q: float) -> float:
    """Return the q-th quantile of the groups' mean scores.

    `scores` and `groups` are both [examples]. Groups count equally whatever their size. With 0/1
    scores, q=0 is worst-group accuracy and q=0.1 over users is the WILDS Amazon metric, which
    interpolates linearly.
    """
    _, index = np.unique(groups, return_inverse=True)
    means = np.bincount(index, weights=scores) / np.bincount(index)
    return float(np.quantile(means, q))


def _group_sums(values: NDArray, groups: NDArray, count: int) -> NDArray:
    if groups.ndim == 2:
        examples, groups = np.nonzero(groups)
        values = values[examples]
    return np.bincount(groups, weights=values, minlength=count)
