"""Metrics of a whole split's predictions."""

import numpy as np
from numpy.typing import NDArray


def group_quantile(scores: NDArray, groups: NDArray, q: float) -> float:
    """Return the q-th quantile of the groups' mean scores.

    `scores` and `groups` are both [examples]. Groups count equally whatever their size. With 0/1
    scores, q=0 is worst-group accuracy and q=0.1 over users is the WILDS Amazon metric, which
    interpolates linearly.
    """
    _, index = np.unique(groups, return_inverse=True)
    means = np.bincount(index, weights=scores) / np.bincount(index)
    return float(np.quantile(means, q))


def top_share(labels: NDArray) -> float:
    """Return the share of the commonest label: 1 for a constant predictor."""
    return float(np.unique(labels, return_counts=True)[1].max() / len(labels))
