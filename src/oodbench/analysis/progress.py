"""Scores over time: over the trials of a search, and over the steps of a trial."""

import heapq

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from oodbench.analysis.labels import groups
from oodbench.analysis.selection import searches, sign, take
from oodbench.analysis.statistics import estimate, expected_best
from oodbench.store.results import LABELS, READING, Results

TOP = 10
CURVES = {"train": "train_score", "id": "id_score", "ood": "ood_score"}


def budget(results: Results, points: pd.DataFrame) -> pd.DataFrame:
    """Return what the first n trials of each cell reach, as a mean over its seeds.

    `id_best`, `id_top10` and `id_mean` rank by ID score, and their OOD namesakes by OOD score.
    `ood_selected` is what selection delivers, and `ood_expected` the same over random reorderings,
    for a random search only. A cell ends with its shortest seed.
    """
    paths: dict[str, list[dict[str, NDArray]]] = {}
    for cell, _, rows, leaders in searches(results, points):
        n = np.arange(1, len(rows) + 1)
        path = {"ood_selected": take(points, "ood_score", leaders)}
        for name in ("id", "ood"):
            [up] = sign(results.cells.loc[[cell]], f"{name}_score")
            values = up * take(points, f"{name}_score", rows)
            path[f"{name}_best"] = up * np.fmax.accumulate(values)
            path[f"{name}_top{TOP}"] = up * _running_top_mean(values, TOP)
            path[f"{name}_mean"] = up * _running_top_mean(values, len(values))
        path["ood_expected"] = np.full(len(rows), np.nan)
        if str(results.cells.search[cell]) == "random" and (scored := rows[rows >= 0]).size:
            shown = n[: len(scored)][:: 1 + len(scored) // 200]
            path["ood_expected"][shown - 1] = expected_best(
                take(points, "merit", scored), take(points, "ood_score", scored), shown
            )
        paths.setdefault(cell, []).append(path)
    frames = []
    for cell, seeds in paths.items():
        length = min(len(path["id_best"]) for path in seeds)
        means = {key: np.mean([path[key][:length] for path in seeds], 0) for key in seeds[0]}
        counts = {"trials": np.arange(1, length + 1), "seeds": len(seeds)}
        frames.append(pd.DataFrame(results.cells.loc[cell, LABELS].to_dict() | counts | means))
    return pd.concat(frames, ignore_index=True)


def _running_top_mean(values: NDArray, k: int) -> NDArray[np.float64]:
    top: list[float] = []
    total, means = 0.0, []
    for value in values.tolist():
        if value == value:
            heapq.heappush(top, value)
            total += value - (heapq.heappop(top) if len(top) > k else 0)
        means.append(total / len(top) if top else np.nan)
    return np.array(means)


def curves(results: Results, points: pd.DataFrame, top: int, rank: str) -> pd.DataFrame:
    """Return every checkpoint of each cell's `top` trials by the score `rank`, over all seeds."""
    order = (points[CURVES[rank]] * sign(points, CURVES[rank])).dropna()
    place = order.groupby(points.cell_id).rank(method="first", ascending=False).astype(int)
    chosen = points[[*LABELS, "trial_id", "seed"]].join(
        place[place <= top].rename("rank"), how="inner"
    )
    steps = results.checkpoints[["trial", "step", *CURVES.values()]]
    return chosen.join(steps[steps.trial.isin(chosen.index)].set_index("trial"))


def stopping(results: Results, early: pd.DataFrame) -> pd.DataFrame:
    """Return, per trial, what stopping at its checkpoint in `early` changes.

    `stop` is that step as a share of the last one; the deltas are early minus last. Trials with one
    checkpoint, or without a validation set, are left out.
    """
    last = results.checkpoints.drop_duplicates("trial", keep="last").set_index("trial")
    several = np.bincount(results.checkpoints.trial, minlength=len(results.trials)) > 1
    early = early[several[early.index] & early.val_score.notna()]
    last = last.loc[early.index]
    return (
        early[[*LABELS, "trial_id", "seed", "step", *READING]]
        .assign(
            stop=early.step / last.step,
            delta_id=early.id_score - last.id_score,
            delta_ood=early.ood_score - last.ood_score,
        )
        .dropna(subset=["delta_id", "delta_ood"])
    )


def stopping_summary(trials: pd.DataFrame) -> pd.DataFrame:
    """Summarise `stopping` by cell. The interval of ΔOOD is over the seeds' means."""
    rows = []
    for cell, part in groups(trials, [*LABELS, *READING]):
        means = part[["delta_id", "delta_ood"]].groupby(part.seed).mean()
        ood = estimate(means.delta_ood)
        q1, median, q3 = np.quantile(part.stop, [0.25, 0.5, 0.75])
        rows.append(
            cell
            | {"trials": len(part), "seeds": len(means), "stop_median": median}
            | {"stop_q1": q1, "stop_q3": q3, "stopped_early": (part.stop < 1).mean()}
            | {"delta_id": means.delta_id.mean(), "delta_ood": ood.mean}
            | {"delta_ood_low": ood.low, "delta_ood_high": ood.high}
        )
    return pd.DataFrame(rows)
