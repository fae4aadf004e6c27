"""How far a gap would move on another sample of test rows. Seeds share them, so cannot show it.

A score's error is, to first order, the sum of its rows' influences. Rows are summed into a fixed
number of bundles, an entity's rows into the same one, so that bundles are independent.
"""

from collections.abc import Callable

import numpy as np
import pandas as pd
from numpy.typing import NDArray

BUNDLES = 509


def bundled(influence: NDArray, entities: NDArray) -> NDArray:
    """Return [BUNDLES]: the summed influence of rows, given their entities or their own numbers."""
    return np.bincount(entities % BUNDLES, influence, BUNDLES)


def shared_variance(influence: NDArray) -> tuple[float, float]:
    """Return the variance of a mean gap that no number of seeds removes, and its df.

    `influence` is [seeds, BUNDLES], on that mean. Only what different seeds agree on is counted,
    as the rest is already in the spread between them.
    """
    seeds, total = len(influence), influence.sum(0)
    bundles = np.count_nonzero(influence.any(0))
    if seeds < 2 or bundles < 2:
        return 0.0, 1.0
    covariance = (total @ total - (influence**2).sum()) * seeds / (seeds - 1)
    return max(0.0, covariance * bundles / (bundles - 1)), bundles - 1.0


def influence(metric: str, rows: pd.DataFrame) -> NDArray[np.float64] | None:
    """Return each row's influence on a metric of `rows`, if `predictions` has what that takes."""
    return INFLUENCES[metric](rows) if metric in INFLUENCES else None


def _of_mean(values: NDArray, strata: NDArray | None = None) -> NDArray[np.float64]:
    """The influence on a mean, or on the plain mean of the strata's means."""
    if strata is None:
        return (values - values.mean()) / len(values)
    _, index, sizes = np.unique(strata, return_inverse=True, return_counts=True)
    return (values - (np.bincount(index, values) / sizes)[index]) / sizes[index] / len(sizes)


def _of_worst_group(rows: pd.DataFrame) -> NDArray[np.float64] | None:
    if rows.group.isna().any():
        return None
    means = rows.score.groupby(rows.group).mean()
    right = rows.confidence.notna().any()  # or else its scores are errors
    worst = (rows.group == (means.idxmin() if right else means.idxmax())).to_numpy(bool)
    scores = rows.score.to_numpy()
    return worst * (scores - scores[worst].mean()) / worst.sum()


def _of_macro_f1(rows: pd.DataFrame) -> NDArray[np.float64]:
    classes, index = np.unique(rows[["target", "prediction"]].to_numpy(), return_inverse=True)
    index, right = index.reshape(-1, 2), rows.score.to_numpy()
    sizes = np.bincount(index.ravel())
    f1 = 2 * np.bincount(index[:, 0], right, len(classes)) / sizes
    return ((right[:, None] - f1[index]) / sizes[index]).sum(1) / len(classes)


def _of_auroc(rows: pd.DataFrame) -> NDArray[np.float64] | None:
    """DeLong's placements. The confidence gives every probability only if there are two classes."""
    if set(rows.target) != {0, 1} or rows.prediction.max() > 1:
        return None
    positive = rows.target.to_numpy() == 1
    probability = rows.confidence.where(rows.prediction == 1, 1 - rows.confidence)
    others_below = (probability.rank() - probability.groupby(positive).rank()).to_numpy()
    placement = np.where(positive, others_below / (~positive).sum(), -others_below / positive.sum())
    return 2 * _of_mean(placement, positive)


INFLUENCES: dict[str, Callable[[pd.DataFrame], NDArray[np.float64] | None]] = {
    "accuracy": lambda rows: _of_mean(rows.score.to_numpy()),
    "mse": lambda rows: _of_mean(rows.score.to_numpy()),
    "mae": lambda rows: _of_mean((rows.prediction - rows.target).abs().to_numpy()),
    "balanced_accuracy": lambda rows: _of_mean(rows.score.to_numpy(), rows.target.to_numpy()),
    "macro_f1": _of_macro_f1,
    "auroc": _of_auroc,
    "worst_group_accuracy": _of_worst_group,
    "worst_group_mse": _of_worst_group,
}
