"""A study's results in memory, as the analyses read them."""

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import pandas as pd

from oodbench.store.database import reading
from oodbench.util.errors import UserError, suggest

LABELS = ["dataset", "test_domain", "model", "algorithm", "optimizer", "variant"]

_TRIALS = """
SELECT trials.*, position, higher_is_better, classes
FROM trials JOIN chosen USING (cell_id) ORDER BY position, seed, number
"""
_CHECKPOINTS = """
SELECT trial, checkpoints.* EXCLUDE (trial_id)
FROM checkpoints JOIN done USING (trial_id) ORDER BY trial, step
"""
# For each trial and each other domain, the run that holds out both: NULL if it is not there.
_PAIRS = """
WITH domains AS (
    SELECT dataset, domain FROM splits JOIN cells USING (cell_id)
    WHERE role = 'train' AND domain IS NOT NULL
    UNION SELECT dataset, unnest(held_out) FROM cells
), runs AS (
    SELECT trials.*, held_out, id_metric,
           coalesce(json_extract(params, ['optimizer', 'algorithm'])::VARCHAR, '') AS settings
    FROM trials JOIN cells USING (cell_id) WHERE status = 'done'
), needed AS (
    SELECT runs.*, trial, domain, list_sort([held_out[1], domain]) AS pair
    FROM runs JOIN done USING (trial_id) JOIN domains USING (dataset)
    WHERE len(held_out) = 1 AND domain <> held_out[1]
), pairs AS (
    SELECT trial, domain, pair, count(*) OVER (PARTITION BY trial) AS needs,
           other.trial_id, other.final_stage AS stage, other.id_metric AS metric,
           domain || '/in' AS split
    FROM needed
    LEFT JOIN (SELECT *, list_sort(held_out) AS pair FROM runs) other
    USING (dataset, model, algorithm, optimizer, variant, seed, number, settings, pair)
)
"""


@dataclass(frozen=True)
class Results:
    """The cells that a report covers. Held-out pairs are read only for leave-one-out.

    `cells` is indexed by cell id. `trials` is in order of cell, seed and number, and its index is
    the `trial` of other frames. `checkpoints` holds the `done` trials, in order of trial and step.
    """

    folder: Path
    facts: Mapping[str, str]
    cells: pd.DataFrame
    trials: pd.DataFrame
    checkpoints: pd.DataFrame
    splits: pd.DataFrame
    optimizers: Sequence[str]  # of the whole study, whatever the filters

    @property
    def name(self) -> str:
        return self.facts.get("name") or self.folder.resolve().name

    @cached_property
    def settings(self) -> list[dict[str, Any]]:
        """Each trial's settings, by dotted key."""
        return [dict(flatten(_parsed(text))) for text in self.trials.params.tolist()]

    @cached_property
    def varied(self) -> dict[str, list[str]]:
        """For each cell, the settings that were searched, or else those that differ in it."""
        varied = {cell: list(space) for cell, space in self.cells.space.items()}
        for cell, trials in self.trials.groupby("cell_id").indices.items():
            if not varied[cell]:
                rows = [self.settings[trial] for trial in trials]
                keys = dict.fromkeys(key for row in rows for key in row)
                varied[cell] = [k for k in keys if any(r.get(k) != rows[0].get(k) for r in rows)]
        return varied

    @cached_property
    def pair_scores(self) -> pd.DataFrame:
        """Leave-one-out `score` by `trial` and `step`, where every held-out pair has that step."""
        # Rounded, so that the order of summation cannot break a tie.
        return self._query(
            f"""{_PAIRS} SELECT trial, step, round(avg(value), 12) AS score
            FROM pairs JOIN metrics USING (trial_id, stage, split, metric)
            GROUP BY trial, step, needs HAVING count(value) = needs""",
            done=_done(self.trials),
        )

    @cached_property
    def missing_pairs(self) -> pd.DataFrame:
        """The `pair` of held-out domains whose run a `trial` lacks for leave-one-out."""
        return self._query(
            f"""{_PAIRS} SELECT trial, array_to_string(pair, '+') AS pair
            FROM pairs WHERE trial_id IS NULL ORDER BY ALL""",
            done=_done(self.trials),
        )

    def metric_at(self, points: pd.DataFrame, metric: str) -> pd.DataFrame:
        """Return `trial_id`, `split` and `value` of a metric at the given trials' `step`."""
        if points.empty:
            return pd.DataFrame(columns=["trial_id", "split", "value"])
        return self._query(
            """SELECT trial_id, split, value FROM metrics JOIN points USING (trial_id, stage, step)
            WHERE metric = ? ORDER BY ALL""",
            [metric],
            points=points[["trial_id", "step"]].assign(stage=points.final_stage),
        )

    def _query(self, sql: str, parameters: object = None, **frames: pd.DataFrame) -> pd.DataFrame:
        with reading(self.folder) as connection:
            for name, frame in frames.items():
                connection.register(name, frame)
            return connection.execute(sql, parameters).df()


def load_results(folder: Path, filters: Mapping[str, Sequence[str]] | None = None) -> Results:
    """Read the cells whose labels are among `filters`, such as `{"optimizer": ["adam"]}`."""
    with reading(folder) as connection:
        facts = dict(connection.execute("SELECT key, value FROM study").fetchall())
        cells = connection.execute(
            "SELECT * FROM cells WHERE NOT auxiliary ORDER BY position, cell_id"
        ).df()
        if cells.empty:
            raise UserError(f"{folder} has no cells yet. Run the study first.")
        optimizers = cells.optimizer.unique().tolist()
        cells = _filtered(cells.assign(position=range(len(cells))), filters or {})
        connection.register("chosen", cells[["cell_id", "position", "higher_is_better", "classes"]])
        trials = connection.execute(_TRIALS).df()
        connection.register("done", _done(trials))
        checkpoints = connection.execute(_CHECKPOINTS).df()
        splits = connection.execute("FROM splits SEMI JOIN chosen USING (cell_id)").df()
    for column in ("space", "definition"):
        cells[column] = [_parsed(text) for text in cells[column]]
    cells = cells.set_index("cell_id")
    return Results(folder, facts, cells, trials, checkpoints, splits, optimizers)


def flatten(nested: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield the leaves of nested settings under their dotted keys."""
    for key, value in nested.items():
        if isinstance(value, dict):
            yield from flatten(value, f"{prefix}{key}.")
        else:
            yield prefix + key, value


def _parsed(text: object) -> dict[str, Any]:
    return (json.loads(text) or {}) if isinstance(text, str) else {}


def _done(trials: pd.DataFrame) -> pd.DataFrame:
    done = trials.trial_id[trials.status == "done"]
    return pd.DataFrame({"trial": done.index, "trial_id": done.astype("string[pyarrow]")})


def _filtered(cells: pd.DataFrame, filters: Mapping[str, Sequence[str]]) -> pd.DataFrame:
    keep = pd.Series(True, cells.index)
    for label, names in filters.items():
        if names:
            known = cells[label].unique().tolist()
            keep &= cells[label].isin([find_label(label, name, known) for name in names])
    if not keep.any():
        raise UserError("No cell of the study passes all of those filters. Leave one out.")
    return cells[keep].copy()


def find_label(kind: str, name: str, known: Sequence[str]) -> str:
    """Return the label that a user means by `name`, whatever its letter case."""
    found = [name] if name in known else [k for k in known if k.casefold() == name.casefold()]
    if not found:
        kind = kind.replace("_", " ")
        raise UserError(f'The study has no {kind} "{name}". {suggest(name, known)}')
    return found[0]
