"""Reading back what earlier runs have done."""

import json
from collections.abc import Sequence
from functools import reduce

from duckdb import DuckDBPyConnection

from oodbench.spec import Cell
from oodbench.study.lanes import Lane, Trial

_TRIALS = """
SELECT cell_id, seed, number, status, params, rungs, low, high
FROM trials JOIN cells USING (cell_id) LEFT JOIN (
    SELECT trial_id, min(val_score) AS low, max(val_score) AS high
    FROM checkpoints JOIN trials USING (trial_id) JOIN cells USING (cell_id)
    JOIN (SELECT trial_id, max(step) AS last FROM checkpoints GROUP BY ALL) USING (trial_id)
    WHERE select_before_penalty OR step >= least(coalesce(penalty_from, 0), last)
    GROUP BY trial_id
) USING (trial_id)
WHERE ran_in_format > 1
ORDER BY number
"""
# An interrupted trial counts too, so that it resumes in the precision in which it began.
_PRECISIONS = """
SELECT cell_id, arg_min("precision", (status = 'running', seed, number))
FROM trials JOIN cells USING (cell_id)
WHERE status <> 'failed' AND "precision" IS NOT NULL AND ran_in_format > 1
    AND json_extract_string(params, '$.train.precision') = 'auto'
GROUP BY cell_id
"""


def restore_trials(connection: DuckDBPyConnection, lanes: Sequence[Lane]) -> None:
    by_key = {(lane.cell.id, lane.seed): lane for lane in lanes}
    stored = connection.execute(_TRIALS).fetchall()
    for cell_id, seed, number, status, params, rungs, low, high in stored:
        if (lane := by_key.get((cell_id, seed))) is None:
            continue
        settings = json.loads(params)
        values = {key: reduce(dict.__getitem__, key.split("."), settings) for key in lane.space}
        trial = Trial(lane, number, values, stored=True, rungs=json.loads(rungs or "{}"))
        lane.restore(trial, status, high if lane.facts.val_metric.higher_is_better else low)


def settled_precisions(connection: DuckDBPyConnection) -> dict[str, str]:
    """Return what `precision = "auto"` has come to mean, by cell id."""
    return dict(connection.execute(_PRECISIONS).fetchall())


def stored_seeds(connection: DuckDBPyConnection, cells: Sequence[Cell]) -> list[int]:
    found = connection.execute(
        "SELECT DISTINCT unnest(seeds) FROM cells WHERE cell_id IN (SELECT unnest(?)) ORDER BY 1",
        [[cell.id for cell in cells]],
    )
    return [seed for (seed,) in found.fetchall()]
