"""Selected models' results by class and by group, over seeds."""

import pandas as pd

from oodbench.analysis.labels import ALL, groups
from oodbench.analysis.statistics import estimate
from oodbench.store.results import LABELS, SHARE, Results

_CONFUSIONS = """
SELECT cell_id, seed, target::BIGINT AS target, prediction::BIGINT AS prediction, count(*) AS rows
FROM predictions JOIN chosen USING (trial_id, step) JOIN parts USING (cell_id, seed, split)
WHERE isfinite(prediction) GROUP BY ALL ORDER BY ALL
"""
# A group's value is stored as the metric "accuracy/<group>".
_GROUPS = """
SELECT cell_id, role, split, own AS metric, metric[length(own) + 2:] AS "group", value
FROM metrics JOIN chosen USING (trial_id, stage, step) JOIN splits USING (cell_id, seed, split)
WHERE role IN ('val', 'test') AND (metric = own OR starts_with(metric, own || '/'))
ORDER BY position, role, split, metric, seed
"""


def by_class(results: Results, winners: pd.DataFrame) -> pd.DataFrame:
    """Return each class's recall and precision on the test rows of each cell of `winners`."""
    chosen = winners.loc[winners.classes.notna(), ["trial_id", "step", "cell_id", "seed"]]
    parts = results.score_parts[results.score_parts.score == "ood"]
    if chosen.empty or parts.empty:
        return pd.DataFrame()
    rows = []
    found = results.query(_CONFUSIONS, chosen=chosen, parts=parts)
    for cell_id, counts in found.groupby("cell_id"):
        cell = results.cells.loc[cell_id]
        names, wrong = dict(enumerate(cell.class_names)), counts.target != counts.prediction
        sizes = counts.groupby(["target", "seed"]).rows.sum()
        right = counts.rows.mask(wrong, 0).groupby([counts.target, counts.seed]).sum()
        said = counts.groupby(["prediction", "seed"]).rows.sum().reindex(sizes.index)
        mistakes = counts[wrong].groupby(["target", "prediction"]).rows.sum()
        rival = dict(mistakes.groupby("target").idxmax().tolist())
        each = pd.DataFrame({"rows": sizes, "recall": right / sizes, "precision": right / said})
        for target, seeds in each.groupby("target"):
            recall, other = estimate(seeds.recall), rival.get(target)
            rows.append(
                {**cell[[*LABELS, "position"]], "class": names.get(target, str(target))}
                | {"rows": seeds.rows.mean(), "recall": recall.mean, "recall_low": recall.low}
                | {"recall_high": recall.high, "precision": seeds.precision.mean()}
                | {"taken_for": None if other is None else names.get(other, str(other))}
                | {"seeds": len(seeds), "unit": SHARE}
            )
    table = pd.DataFrame(rows)
    return table.sort_values("position", kind="stable").drop(columns="position") if rows else table


def by_group(results: Results, winners: pd.DataFrame) -> pd.DataFrame:
    """Return the score on each test and validation split, whole and in each of its groups."""
    if winners.empty:
        return pd.DataFrame()
    chosen = winners[["trial_id", "step", "cell_id", "seed", "position"]].assign(
        stage=winners.final_stage,
        own=results.metric or winners.classes.isna().map({True: "mse", False: "accuracy"}),
    )
    rows = []
    found = results.query(_GROUPS, chosen=chosen)
    for keys, seeds in groups(found, ["cell_id", "role", "split", "metric", "group"]):
        cell, score = results.cells.loc[keys.pop("cell_id")], estimate(seeds.value)
        unit = cell.unit if results.metric else SHARE * (keys["metric"] == "accuracy")
        rows.append(
            {**cell[LABELS], **keys, "group": keys["group"] or ALL, "score": score.mean}
            | {"score_low": score.low, "score_high": score.high, "seeds": len(seeds), "unit": unit}
        )
    return pd.DataFrame(rows)
