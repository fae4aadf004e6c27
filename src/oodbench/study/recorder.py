"""Copying journals into the database. Journals stay until they are copied, so nothing is lost."""

import json
import math
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import pandas as pd
from duckdb import DuckDBPyConnection

from oodbench.store import insert
from oodbench.store.journal import JOURNAL, WEIGHTS, Journal, trial_folder
from oodbench.store.predictions import PREDICTIONS, Predictions
from oodbench.store.records import Attempt, Checkpoint, Event, TrialResult
from oodbench.study.lanes import Lane, Trial

_NOT_COLUMNS = ("val_score", "share")


@dataclass
class _Cursor:
    trial: Trial
    maybe_stored: bool
    """Whether the database may hold rows of an attempt that a `begin` would void."""
    offset: int = 0
    row: dict[str, Any] = field(default_factory=dict)


class Recorder:
    def __init__(self, folder: Path, keep: str) -> None:
        self.folder, self.keep = folder, keep
        self._cursors: dict[str, _Cursor] = {}
        self._kept: dict[Lane, Trial] = {}

    def follow(self, trial: Trial, maybe_stored: bool) -> None:
        self._cursors.setdefault(trial.id, _Cursor(trial, maybe_stored))

    @property
    def idle(self) -> bool:
        return not self._cursors

    def copy(self, connection: DuckDBPyConnection) -> dict[str, _Cursor]:
        """Write what is new. Once the transaction has committed, pass the result to `advance`."""
        moved, voided = {}, []
        tables: dict[str, list[dict[str, Any]]] = {"metrics": [], "scores": []}
        for trial_id, cursor in self._cursors.items():
            events, offset = Journal(trial_folder(self.folder, trial_id)).read(cursor.offset)
            begins = [i for i, event in enumerate(events) if isinstance(event, Attempt)]
            row = cursor.row
            if begins:
                events, row = events[begins[-1] :], _trial_row(cursor.trial)
                voided += [trial_id] if cursor.maybe_stored else []
            for event in events:
                row = row | _columns(event)
                _add_rows(trial_id, event, tables)
            if row:
                row = row | {
                    "rungs": json.dumps(cursor.trial.rungs) if cursor.trial.rungs else None
                }
                moved[trial_id] = _Cursor(cursor.trial, True, offset, row)
        changed = [c.row for key, c in moved.items() if c.row != self._cursors[key].row]
        for table in tables if voided else ():
            connection.execute(f"DELETE FROM {table} WHERE trial_id IN ?", [voided])
        insert(connection, "trials", changed, replace=True)
        for table, rows in tables.items():
            insert(connection, table, rows)
        self._copy_predictions(connection, moved)
        return moved

    def _copy_predictions(self, connection: DuckDBPyConnection, moved: dict[str, _Cursor]) -> None:
        """Store those of each trial that now leads its search, in place of the last leader's."""
        for trial_id, cursor in moved.items():
            trial, folder = cursor.trial, trial_folder(self.folder, trial_id)
            leads = trial is trial.lane.best and cursor.row["status"] == "done"
            if leads and (folder / PREDICTIONS).exists():
                connection.execute(
                    "DELETE FROM predictions WHERE trial_id IN "
                    "(SELECT trial_id FROM trials WHERE cell_id = ? AND seed = ?)",
                    [trial.lane.cell.id, trial.lane.seed],
                )
                rows = pd.DataFrame(Predictions.read(folder).rows())
                insert(connection, "predictions", rows.assign(trial_id=trial_id))

    def advance(self, moved: dict[str, _Cursor]) -> None:
        self._cursors |= moved
        for trial_id, cursor in list(self._cursors.items()):
            if cursor.trial.status == cursor.row.get("status") != "running":
                del self._cursors[trial_id]
                self._tidy(cursor.trial)

    def adopt(self, trials: list[Trial]) -> None:
        """Take over the folders of one lane's trials that an earlier run stored."""
        untidy = [t for t in trials if (trial_folder(self.folder, t.id) / JOURNAL).exists()]
        for trial in trials:
            if trial not in untidy and (trial_folder(self.folder, trial.id) / WEIGHTS).exists():
                rival = self._kept.get(trial.lane, trial)
                self._kept[trial.lane] = min(trial, rival, key=trial.lane.rank)
        for trial in untidy:
            self._tidy(trial)

    def _tidy(self, trial: Trial) -> None:
        """Remove what a stored trial no longer needs, and the weights of one that it has beaten."""
        loser = None if self.keep == "all" else trial
        if self.keep == "best" and trial is trial.lane.best:
            loser, self._kept[trial.lane] = self._kept.get(trial.lane), trial
        folder = trial_folder(self.folder, trial.id)
        leftovers = [*folder.glob(".*"), folder / "lock", folder / PREDICTIONS, folder / JOURNAL]
        if loser:
            leftovers.insert(0, trial_folder(self.folder, loser.id) / WEIGHTS)
        for path in leftovers:
            path.unlink(missing_ok=True)
            with suppress(OSError):
                path.parent.rmdir()


def _trial_row(trial: Trial) -> dict[str, Any]:
    lane = trial.lane
    return {
        "trial_id": trial.id,
        "cell_id": lane.cell.id,
        **lane.cell.labels,
        "seed": lane.seed,
        "number": trial.number,
        "params": json.dumps(trial.spec().to_params()),
        "versions": None,
        **_columns(TrialResult("running", lane.facts.fingerprint)),
    }


def _columns(event: Event) -> dict[str, Any]:
    if isinstance(event, Attempt):
        return {"versions": json.dumps(event.versions)}
    if isinstance(event, TrialResult):
        return {key: value for key, value in vars(event).items() if key not in _NOT_COLUMNS}
    return {}


def _add_rows(trial_id: str, event: Event, tables: dict[str, list[dict[str, Any]]]) -> None:
    if not isinstance(event, Checkpoint):
        return
    key = {"trial_id": trial_id, "stage": event.stage, "step": event.step}
    if event.scores:
        tables["scores"].append(key | vars(event.scores))
    tables["metrics"] += [
        key | {"split": split, "metric": metric, "value": value if math.isfinite(value) else None}
        for split, values in event.metrics.items()
        for metric, value in values.items()
    ]
