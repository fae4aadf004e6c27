"""How far a study has come."""

from dataclasses import dataclass
from pathlib import Path

import pandas as pd

from oodbench.store.database import reading

# As selection does, this passes over checkpoints from before a penalty. Only a finished trial says
# when that began, so the others count only until there is one.
_CELLS = """
WITH measured AS (
    SELECT cell_id, seed, number, step, val_score, ood_score, status, penalty_from,
        max(step) OVER (PARTITION BY trial_id) AS last
    FROM checkpoints JOIN trials USING (trial_id) WHERE status IN ('done', 'pruned', 'running')
), best AS (
    SELECT DISTINCT ON (cell_id) cell_id, val_score AS best_validation, ood_score AS its_test,
        coalesce(val.unit, if(cells.higher_is_better, 'share', '')) AS best_validation_unit,
        coalesce(ood.unit, best_validation_unit) AS its_test_unit
    FROM measured JOIN cells USING (cell_id)
    LEFT JOIN (SELECT *, metric AS val_metric FROM measures) val USING (cell_id, val_metric)
    LEFT JOIN (SELECT *, metric AS ood_metric FROM measures) ood USING (cell_id, ood_metric)
    WHERE val_score IS NOT NULL
        AND (select_before_penalty OR step >= least(coalesce(penalty_from, 0), last))
    ORDER BY cell_id, status <> 'done',
        if(coalesce(val.higher_is_better, cells.higher_is_better), -1, 1) * val_score,
        seed, number DESC, step
), counts AS (
    SELECT cell_id, count(*) AS begun,
        count(*) FILTER (status = 'done') AS done,
        count(*) FILTER (status = 'pruned') AS pruned,
        count(*) FILTER (status = 'diverged') AS diverged,
        count(*) FILTER (status = 'failed') AS failed,
        count(*) FILTER (status = 'running') AS running
    FROM trials GROUP BY cell_id
)
SELECT dataset, test_domain AS test, model, algorithm, optimizer, variant,
    coalesce(columns('^(done|pruned|diverged|failed|running)$'), 0) AS '\\1',
    greatest(coalesce(budget * len(seeds), 0), coalesce(begun, 0)) AS planned,
    best.* EXCLUDE (cell_id)
FROM cells LEFT JOIN counts USING (cell_id) LEFT JOIN best USING (cell_id)
ORDER BY position, cell_id
"""
_FAILURES = """
SELECT error, list(
    format('{} ({} / {} / {} / {}, seed {})',
        trial_id, dataset, test_domain, algorithm, optimizer, seed)
    ORDER BY cell_id, seed, number
)
FROM trials WHERE status = 'failed' GROUP BY error ORDER BY error
"""


@dataclass(frozen=True)
class Standing:
    cells: pd.DataFrame
    """Labels, trials by status, `planned`, `best_validation`, and that checkpoint's test score."""
    waiting_cells: int
    """Those that are still to be prepared."""
    left_out: list[str]
    failures: dict[str, list[str]]
    """Trials by their error."""


def read_standing(folder: Path) -> Standing:
    with reading(folder) as connection:
        facts = dict(connection.execute("FROM study").fetchall())
        left_out = connection.execute(
            "SELECT message FROM notes WHERE kind = 'left-out'"
        ).fetchall()
        return Standing(
            connection.execute(_CELLS).df(),
            int(facts.get("waiting_cells", 0)),
            [message for (message,) in left_out],
            dict(connection.execute(_FAILURES).fetchall()),
        )
