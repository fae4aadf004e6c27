"""A study's results in memory, as the analyses read them."""

import json
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import pandas as pd

from oodbench.store.database import query, reading
from oodbench.util.errors import UserError, suggest

LABELS = ["dataset", "test_domain", "model", "algorithm", "optimizer", "variant"]
SHARE = "share"
"""The unit of a score that lies in [0, 1], and is shown in percent."""
READING = ["higher_is_better", "unit", "id_higher_is_better", "id_unit"]
"""The columns of a cell and of its trials that say how to read their OOD and ID scores."""

_UNLISTED = {"loss": (False, "")}  # what every study stores, with or without `measures`
_CELLS = """
WITH own AS (
    SELECT *, if(higher_is_better, 'share', '') AS unit FROM cells WHERE NOT auxiliary
), known AS (SELECT DISTINCT ON (cell_id, metric) * FROM measures)
SELECT own.* REPLACE (coalesce(ood.unit, own.unit) AS unit),
       coalesce(id.higher_is_better, own.higher_is_better) AS id_higher_is_better,
       coalesce(id.unit, ood.unit, own.unit) AS id_unit,
       coalesce(val.higher_is_better, own.higher_is_better) AS val_higher_is_better,
       coalesce(val.unit, ood.unit, own.unit) AS val_unit
FROM own
LEFT JOIN known ood ON ood.cell_id = own.cell_id AND ood.metric = ood_metric
LEFT JOIN known id ON id.cell_id = own.cell_id AND id.metric = id_metric
LEFT JOIN known val ON val.cell_id = own.cell_id AND val.metric = val_metric
ORDER BY position, own.cell_id
"""
_TRIALS = """
SELECT trials.*, chosen.* EXCLUDE (cell_id)
FROM trials JOIN chosen USING (cell_id) ORDER BY position, seed, number
"""
_CHECKPOINTS = """
SELECT trial, scores.* EXCLUDE (trial_id, stage)
FROM scores JOIN done USING (trial_id, stage) ORDER BY trial, step
"""
# Another metric on the splits that each score averages, or NULL if one of them lacks it.
_RESCORED = """
WITH needed AS (
    SELECT trial_id, stage, trial, measured AS split, count(*) OVER (PARTITION BY trial) AS splits
    FROM done JOIN (SELECT DISTINCT cell_id, seed, measured FROM parts) USING (cell_id, seed)
)
SELECT trial, step, avg(value) AS value
FROM metrics JOIN needed USING (trial_id, stage, split)
WHERE metric = ? GROUP BY trial, step HAVING count(value) = max(splits)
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
    FROM runs JOIN (SELECT trial, trial_id FROM done) USING (trial_id) JOIN domains USING (dataset)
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
    metric: str | None = None  # that `rescored` has put in place of the ID and OOD scores

    @property
    def name(self) -> str:
        return self.facts.get("name") or self.folder.resolve().name

    @property
    def imported(self) -> bool:
        return "imported_from" in self.facts

    def metric_names(self, score: str = "ood") -> pd.Series:
        """Return what a reader calls each cell's "ood" or "id" score."""
        shares = self.cells.id_unit if score == "id" else self.cells.unit
        usual = shares.eq(SHARE).map({True: "accuracy", False: "error"})
        if self.imported and not self.metric:  # a table's metrics are named after its columns
            return usual
        return self.cells[f"{score}_metric"].fillna(usual).astype(str).str.replace("_", " ")

    @cached_property
    def notes(self) -> pd.DataFrame:
        """What was noticed before training, of these cells and of those that were left out."""
        notes = self.query("SELECT cell_id, kind, message FROM notes")
        return notes[notes.cell_id.isna() | notes.cell_id.isin(self.cells.index)]

    @cached_property
    def score_parts(self) -> pd.DataFrame:
        """The splits behind each search's `score` "id" or "ood", with their `size` and `weight`.

        `measured` is the split under which `metrics` has them: their pool's, if they are pooled.
        """
        searches = defaultdict(list)
        for split in self.splits.itertuples():
            if pd.isna(split.size) or split.size:
                searches[split.cell_id, split.seed].append(split)
        rows = [
            (cell, seed, score, *part)
            for (cell, seed), splits in searches.items()
            for score, role in (("id", "val"), ("ood", "test"))
            for part in _parts(splits, self.cells.score_splits[cell].get(score), role)
        ]
        columns = ["cell_id", "seed", "score", "split", "size", "weight", "measured"]
        return pd.DataFrame(rows, columns=columns).astype({"size": "Float64", "seed": int})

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
        return self.query(
            f"""{_PAIRS} SELECT trial, step, round(avg(value), 12) AS score
            FROM pairs JOIN metrics USING (trial_id, stage, split, metric)
            GROUP BY trial, step, needs HAVING count(value) = needs""",
            done=_done(self.trials),
        )

    @cached_property
    def missing_pairs(self) -> pd.DataFrame:
        """The `pair` of held-out domains whose run a `trial` lacks for leave-one-out."""
        return self.query(
            f"""{_PAIRS} SELECT trial, array_to_string(pair, '+') AS pair
            FROM pairs WHERE trial_id IS NULL ORDER BY ALL""",
            done=_done(self.trials),
        )

    def metric_at(self, points: pd.DataFrame, metric: str) -> pd.DataFrame:
        """Return `trial_id`, `split` and `value` of a metric at the given trials' `step`."""
        if points.empty:
            return pd.DataFrame(columns=["trial_id", "split", "value"])
        return self.query(
            """SELECT trial_id, split, value FROM metrics JOIN points USING (trial_id, stage, step)
            WHERE metric = ? ORDER BY ALL""",
            [metric],
            points=points[["trial_id", "step"]].assign(stage=points.final_stage),
        )

    def rescored(self, metric: str) -> "Results":
        """Return the study with `metric` as its ID and OOD score. Selection stays as it was."""
        changed = self.cells.index[
            (self.cells.id_metric != metric) | (self.cells.ood_metric != metric)
        ]
        if changed.empty:
            return self
        done = _done(self.trials[self.trials.cell_id.isin(changed)])
        done, old = done.join(self.trials[["cell_id", "seed"]]), self.checkpoints
        at = old.trial.isin(done.trial)
        stale = ["id_score", "ood_score", "train_score", "id_score_a", "id_score_b"]
        scores = old.assign(test_score=old.ood_score, **{key: old[key].mask(at) for key in stale})
        for name, parts in self.score_parts.groupby("score") if len(done) else ():
            found = self.query(_RESCORED, [metric], done=done, parts=parts)
            values = old.loc[at, ["trial", "step"]].merge(found, how="left").value
            scores.loc[at, f"{name}_score"] = values.to_numpy()
        if scores[["id_score", "ood_score"]].isna().all(axis=None):
            splits = self.score_parts.measured.unique().tolist() or [""]
            names = self.query("SELECT DISTINCT metric FROM metrics WHERE split IN ?", [splits])
            raise UserError(
                f'No test or validation split has the metric "{metric}". '
                + suggest(metric, sorted(set(names.metric) - {metric}))
            )

        cells = self.cells.assign(ood_metric=metric, id_metric=metric)
        measures = self.query("FROM measures WHERE metric = ?", [metric]).set_index("cell_id")
        for column, usual in zip(READING, _UNLISTED.get(metric, (None, None)) * 2, strict=True):
            own = column.removeprefix("id_")
            listed = measures[own].to_dict()
            cells[column] = [
                listed.get(cell, value if usual is None else usual)
                for cell, value in self.cells[own].items()
            ]
        trials = self.trials.drop(columns=READING).join(cells[READING], on="cell_id")
        return replace(self, cells=cells, trials=trials, checkpoints=scores, metric=metric)

    def query(self, sql: str, parameters: object = None, **frames: pd.DataFrame) -> pd.DataFrame:
        """Return the result of a read-only query, which may use `frames` as tables."""
        return query(self.folder, sql, parameters, **frames)


def load_results(folder: Path, filters: Mapping[str, Sequence[str]] | None = None) -> Results:
    """Read the cells whose labels are among `filters`, such as `{"optimizer": ["adam"]}`."""
    with reading(folder) as connection:
        facts = dict(connection.execute("SELECT key, value FROM study").fetchall())
        cells = connection.execute(_CELLS).df()
        if cells.empty:
            raise UserError(f"{folder} has no cells yet. Run the study first.")
        optimizers = cells.optimizer.unique().tolist()
        cells = _filtered(cells.assign(position=range(len(cells))), filters or {})
        cells["test_higher_is_better"] = cells.higher_is_better  # whatever metric is shown
        for column in ("space", "definition", "grid", "score_splits", "class_names"):
            cells[column] = [_parsed(text) for text in cells[column]]
        # Cells that differ in a grid over the dataset's own settings are scored on other data.
        cells["data_point"] = [
            json.dumps({key: value for key, value in grid.items() if key.startswith("dataset.")})
            for grid in cells.grid
        ]
        shared = ["cell_id", "position", "classes", "data_point", *READING]
        connection.register("chosen", cells[shared])
        trials = connection.execute(_TRIALS).df()
        connection.register("done", _done(trials))
        checkpoints = connection.execute(_CHECKPOINTS).df()
        splits = connection.execute("FROM splits SEMI JOIN chosen USING (cell_id)").df()
    cells = cells.set_index("cell_id")
    return Results(folder, facts, cells, trials, checkpoints, splits, optimizers)


def flatten(nested: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield the leaves of nested settings under their dotted keys."""
    for key, value in nested.items():
        if isinstance(value, dict):
            yield from flatten(value, f"{prefix}{key}.")
        else:
            yield prefix + key, value


def _parts(
    splits: Sequence[Any], names: Sequence[str] | None, role: str
) -> Iterator[tuple[str, int, float, str]]:
    """Yield the splits that a score averages. A study that names none used all of the `role`."""
    of_role = [split for split in splits if split.role == role]
    names = [split.split for split in of_role] if names is None else names
    by_name = {split.split: [split] for split in splits}
    for name in names:
        pool = by_name.get(name) or [s for s in splits if f"+{s.split}+" in f"+{name}+"]
        pool = pool or of_role * (name == f"all {role}")
        for split in pool:
            share = split.size / sum(member.size for member in pool) if pool[1:] else 1
            yield split.split, split.size, share / len(names), name


def _parsed(text: object) -> Any:
    return (json.loads(text) or {}) if isinstance(text, str) else {}


def _done(trials: pd.DataFrame) -> pd.DataFrame:
    done = trials.loc[trials.status == "done", ["trial_id", "final_stage"]]
    return (
        done.astype("string[pyarrow]")
        .set_axis(["trial_id", "stage"], axis=1)
        .assign(trial=done.index)
    )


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
