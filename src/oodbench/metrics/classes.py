"""Measures of a classifier, by scikit-learn's conventions.

They run on every split at every checkpoint, where that library's checks of its arguments would
take longer than a small trial's training. Labels are [examples], numbered from 0.
"""

import math

import numpy as np
from numpy.typing import NDArray

CALIBRATION_BINS = 15


def top_share(labels: NDArray) -> float:
    """Return the share of the commonest label: 1 for a constant predictor."""
    return float(np.bincount(labels - labels.min()).max() / len(labels))


def balanced_accuracy(correct: NDArray, targets: NDArray) -> float:
    """Return the mean recall of the classes that have examples."""
    sizes = np.bincount(targets)
    return float((np.bincount(targets, correct)[sizes > 0] / sizes[sizes > 0]).mean())


def macro_f1(predictions: NDArray, targets: NDArray) -> float:
    """Return the mean F1 of the classes that have examples or are predicted."""
    sizes = np.bincount(np.concatenate([predictions, targets]))
    hits = np.bincount(targets, predictions == targets, len(sizes))
    return float((2 * hits[sizes > 0] / sizes[sizes > 0]).mean())


def auroc(evidence: NDArray, targets: NDArray) -> float:
    """Return the mean area under each class's ROC curve against the rest. Ties count half.

    `evidence` is [examples, classes], and grows with the probability. Classes without examples
    are left out, and it is NaN if only one has any.
    """
    sizes = np.bincount(targets)
    present = np.flatnonzero(sizes)
    if len(present) < 2 or np.isnan(evidence).any():
        return math.nan
    ordered = np.sort(evidence.T, axis=1)
    order = np.argsort(targets, kind="stable")
    own, ends = evidence[order, targets[order]], np.cumsum(sizes)
    total = 0.0
    for label in present.tolist():
        size, end = int(sizes[label]), int(ends[label])
        column, positives = ordered[label], own[end - size : end]
        below = (column.searchsorted(positives) + column.searchsorted(positives, "right")).sum()
        total += (below - size**2) / (2 * size * (len(targets) - size))
    return float(total / len(present))


def calibration_error(confidence: NDArray, correct: NDArray) -> float:
    """Return the expected gap between confidence and accuracy, over bins of equal width.

    `confidence` is [examples]: the probability of each predicted class (Guo et al., 2017).
    """
    if np.isnan(confidence).any():
        return math.nan
    bins = np.minimum((confidence * CALIBRATION_BINS).astype(np.int64), CALIBRATION_BINS - 1)
    return float(np.abs(np.bincount(bins, confidence - correct)).sum() / len(correct))
