"""Methods side by side, the rounds of environment inference, and regrouping (Mishra and Liu)."""

import json

import numpy as np
import pandas as pd

from oodbench.api.reports import LABELS, PANEL, Results, describe, estimate, grid_text, groups

MAKE_UP = [f"env{env}/{kind}" for env in (0, 1) for kind in ("typical", "shuffled")]
"""The training splits of `cbmnist`."""
_GROUPING = "dataset.grouping"
_ROUNDS = """
SELECT trial_id, step AS round, replace(split, '-', '_') || '_' ||
    CASE WHEN split IN ('majority', 'minority', 'previous-minority')
        AND NOT regexp_matches(metric, '^(size|recall|precision)') THEN 'score' ELSE metric END
    AS measure, value
FROM metrics
WHERE stage = 'inference' AND split <> 'result' AND trial_id IN (SELECT unnest(?))
"""


def by_method(cells: pd.DataFrame) -> pd.DataFrame:
    """Return each cell's panel labels and `method`: its algorithm, with that one's grid point."""
    own, rest = grid_text(cells, "algorithm.")
    methods = cells.algorithm.where(own == "", cells.algorithm + " (" + own + ")")
    return cells[PANEL].assign(algorithm="", variant=rest, method=methods)


def seed_scores(winners: pd.DataFrame) -> pd.DataFrame:
    """Return each cell and seed's OOD score, beside the cell's mean, spread and interval's end."""
    scores = winners.dropna(subset="ood_score")[[*LABELS, "cell_id", "seed", "ood_score"]]
    by_cell = scores.groupby("cell_id").ood_score
    return scores.assign(
        ood_mean=by_cell.transform("mean"),
        ood_std=by_cell.transform("std"),
        ood_high=by_cell.transform(lambda seeds: estimate(seeds).high),
    )


def rounds(results: Results, winners: pd.DataFrame) -> pd.DataFrame:
    """Return what each selected trial recorded in each round, such as `minority_recall`."""
    found = results.query(_ROUNDS, [winners.trial_id.tolist()])
    if found.empty:
        return found
    wide = found.pivot(index=["trial_id", "round"], columns="measure", values="value")
    wide["minority_share"] = wide.minority_size / (wide.minority_size + wide.majority_size)
    return winners[[*LABELS, "cell_id", "seed", "trial_id"]].merge(wide.reset_index())


def distinct_rounds(data: pd.DataFrame, panels: pd.DataFrame) -> pd.DataFrame:
    """Name each cell's `series`, and drop one that repeats another, as EIIL does REIIL's start."""
    measures = list(data.columns[data.columns.get_loc("round") :])
    named = data.join(panels.method, on="cell_id")
    labels = ["method", "optimizer"] if data.optimizer.nunique() > 1 else ["method"]
    kept = []
    for _, cells in groups(panels.loc[data.cell_id.unique()], PANEL):
        seen: set[tuple[object, ...]] = set()
        for rows in sorted((named[named.cell_id == c] for c in cells.index), key=len, reverse=True):
            points = set(rows[["seed", *measures]].fillna(np.inf).itertuples(index=False))
            if not points <= seen:
                kept.append(rows.assign(series=describe(rows.iloc[0], labels)))
                seen |= points
    return pd.concat(kept).drop(columns="method")


def regrouped(cells: pd.DataFrame) -> pd.DataFrame:
    """Return the cells that come under both groupings, each with the panel labels of A's."""
    cells = cells.assign(
        grouping=[definition.get(_GROUPING) for definition in cells.definition],
        others=[json.dumps(d | {_GROUPING: None}, sort_keys=True) for d in cells.definition],
    )
    pairs = []
    for _, same in groups(cells.dropna(subset="grouping"), ["others", "algorithm", "optimizer"]):
        pair = same.drop_duplicates("grouping").sort_values("grouping")
        if len(pair) == 2:
            labels = pair[PANEL].iloc[0].to_dict()
            labels["variant"] = grid_text(pair, _GROUPING)[1].iloc[0]
            pairs.append(pair[["grouping"]].assign(**labels))
    return pd.concat(pairs) if pairs else cells.iloc[:0][["grouping", *PANEL]]


def with_make_up(results: Results, scores: pd.DataFrame) -> pd.DataFrame:
    """Add the number of typical and of shuffled images in each training environment."""
    sizes = results.splits.pivot(index=["cell_id", "seed"], columns="split", values="size")
    return scores.join(sizes.reindex(columns=MAKE_UP).fillna(0).astype(int), on=["cell_id", "seed"])
