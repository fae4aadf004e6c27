"""How OOD scores depend on ID scores, over the trials of a panel."""

from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from scipy.special import ndtr, ndtri

from oodbench.analysis.labels import ALL, PANEL, groups
from oodbench.analysis.selection import is_accuracy, sign
from oodbench.analysis.statistics import curvature, estimate, line, spearman
from oodbench.store.results import LABELS

BINS = 10
MEASURES = {"id_score": "ID", "ood_score": "OOD", "gap": "ID − OOD"}
MIN_TRIALS = 20  # for naming the type of return
_ASSUMED_EXAMPLES = 10_000


def with_probits(points: pd.DataFrame, splits: pd.DataFrame) -> pd.DataFrame:
    """Add `id_probit` and `ood_probit`, and whether either score was `clipped`.

    Scores are kept half an example from 0 and 1. A split of unknown size counts as 10,000.
    """
    points = points.assign(clipped=False)
    for name, role in (("id", "val"), ("ood", "test")):
        sizes = splits[splits.role == role].groupby(["cell_id", "seed"])["size"].sum()
        n = points.cell_id.map(sizes[sizes > 0].groupby("cell_id").max()).astype(float)
        margin, scores = 0.5 / n.fillna(_ASSUMED_EXAMPLES), points[f"{name}_score"]
        inside = scores.clip(margin, 1 - margin)
        points[f"{name}_probit"] = ndtri(inside)
        points["clipped"] |= inside != scores
    return points


def fits(points: pd.DataFrame, baseline: str | None = None) -> pd.DataFrame:
    """Fit a probit line to each panel, and to each optimizer in it.

    Effective robustness is the mean OOD accuracy above the line of the `baseline` optimizer, or of
    the whole panel. Its interval is over the seeds' means, with the line taken as given.
    """
    rows = []
    for panel, trials in groups(points, PANEL):
        basis = trials if baseline is None else trials[trials.optimizer == baseline]
        slope, intercept, _ = line(basis.id_probit.to_numpy(), basis.ood_probit.to_numpy())
        trials = trials[["optimizer", "seed", "id_probit", "ood_probit"]].assign(
            above=trials.ood_score - ndtr(slope * trials.id_probit + intercept)
        )
        parts = list(trials.groupby("optimizer", sort=False))
        for optimizer, part in [(ALL, trials), *parts] if len(parts) > 1 else parts:
            fit = line(part.id_probit.to_numpy(), part.ood_probit.to_numpy())
            above = estimate(part.above.groupby(part.seed).mean())
            rows.append(
                panel
                | {"optimizer": optimizer, "trials": len(part)}
                | dict(zip(["slope", "intercept", "r2"], fit, strict=True))
                | {"effective_robustness": above.mean, "low": above.low, "high": above.high}
            )
    return pd.DataFrame(rows)


def returns(points: pd.DataFrame) -> pd.DataFrame:
    """Name each panel's type of return on linear axes and, for accuracies, on probit axes.

    A straight line on one pair of axes is a curve on the other. `points` is `with_probits`.
    """
    rows = []
    for panel, trials in groups(points, PANEL):
        x, y = (trials[s].to_numpy() * sign(trials, s) for s in ("id_score", "ood_score"))
        row = panel | {"trials": len(trials)} | _returns(x, y)
        if (is_accuracy(trials) & is_accuracy(trials, "id_")).all():
            probit = _returns(trials.id_probit.to_numpy(), trials.ood_probit.to_numpy())
            row |= {f"probit_{key}": probit[key] for key in probit if "spearman" not in key}
        rows.append(row)
    return pd.DataFrame(rows)


def _returns(x: NDArray, y: NDArray) -> dict[str, Any]:
    rho, c = (spearman(x, y), curvature(x, y)) if len(x) >= MIN_TRIALS else [(np.nan,) * 3] * 2
    kind = np.select(
        [rho[2] < 0, np.isnan(c[0]) or np.isnan(rho[0]), c[1] > 0, c[2] < 0],
        ["inverse", "undetermined", "increasing", "diminishing"],
        "linear",
    )
    return (
        {"returns": str(kind)}
        | dict(zip(["curvature", "curvature_low", "curvature_high"], c, strict=True))
        | dict(zip(["spearman", "spearman_low", "spearman_high"], rho, strict=True))
    )


def binned(points: pd.DataFrame) -> pd.DataFrame:
    """Add each trial's bin of ID accuracy, [`id_low`, `id_high`). The last bin is closed."""
    # Rounded first, as a mean of accuracies can fall a rounding error short of an edge.
    index = np.floor((points.id_score * BINS).round(9)).clip(0, BINS - 1)
    return points.assign(id_low=index / BINS, id_high=(index + 1) / BINS)


def bins(points: pd.DataFrame) -> pd.DataFrame:
    """Return each cell's mean OOD accuracy in each bin of ID accuracy."""
    return (
        binned(points)
        .sort_values(["position", "id_low"])
        .groupby([*LABELS, "id_low", "id_high"], sort=False)
        .ood_score.agg(ood_score="mean", trials="size")
        .reset_index()
    )


def boxes(points: pd.DataFrame) -> pd.DataFrame:
    """Return each cell's quartiles, its whiskers within 1.5 IQR, and the outliers beyond them."""
    rows = []
    for cell, trials in groups(points.assign(gap=points.id_score - points.ood_score), LABELS):
        for measure in MEASURES:
            values = trials[measure].to_numpy()
            q1, median, q3 = np.quantile(values, [0.25, 0.5, 0.75])
            near = (values >= q1 - 1.5 * (q3 - q1)) & (values <= q3 + 1.5 * (q3 - q1))
            rows.append(
                cell
                | {"measure": measure, "trials": len(values), "mean": values.mean()}
                | {"low": min(values[near].min(), q1), "q1": q1, "median": median, "q3": q3}
                | {"high": max(values[near].max(), q3), "outliers": values[~near].tolist()}
            )
    return pd.DataFrame(rows)
