"""Copying trials' events into the database. Journals stay until then, so nothing is lost."""

import json
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Any

import pandas as pd
import pyarrow as pa
from duckdb import DuckDBPyConnection

from oodbench.store import insert
from oodbench.store.journal import Delivery
from oodbench.store.predictions import Predictions
from oodbench.store.records import Attempt, Checkpoint, Event, TrialResult
from oodbench.study.lanes import Lane, Trial

_NOT_COLUMNS = ("val_score", "share")


@dataclass
class _Unstored:
    """What the database lacks of one trial's attempt."""

    attempt: Attempt
    result: TrialResult
    weights_digest: str | None = None
    checkpoints: list[Checkpoint] = field(default_factory=list)
    row_is_stale: bool = True
    voids_earlier: bool = False


class Recorder:
    def __init__(self) -> None:
        self._unstored: dict[Trial, _Unstored] = {}
        self._predictions: dict[Lane, tuple[Trial, bytes]] = {}

    def take(self, trial: Trial, events: Iterable[Event], precision: str | None = None) -> None:
        for event in events:
            if isinstance(event, Attempt):
                running = TrialResult("running", trial.lane.facts.fingerprint, precision=precision)
                self._unstored[trial] = _Unstored(event, running, voids_earlier=trial.stored)
            elif isinstance(event, Checkpoint):
                self._unstored[trial].checkpoints.append(event)

    def end(self, trial: Trial, delivery: Delivery) -> None:
        """Take the result of a trial that its lane has settled."""
        self._unstored[trial] = replace(
            self._unstored[trial],
            result=replace(delivery.result, fingerprint=trial.lane.facts.fingerprint),
            weights_digest=delivery.weights_digest,
            row_is_stale=True,
        )
        if trial is trial.lane.best and delivery.predictions:
            self._predictions[trial.lane] = trial, delivery.predictions

    @property
    def idle(self) -> bool:
        return not any(new.row_is_stale or new.checkpoints for new in self._unstored.values())

    def copy(self, connection: DuckDBPyConnection) -> None:
        """Write what is new. Call `committed` once the transaction has."""
        unstored = self._unstored.items()
        if voided := [trial.id for trial, new in unstored if new.voids_earlier]:
            for table in ("metrics", "scores"):
                connection.execute(f"DELETE FROM {table} WHERE trial_id IN ?", [voided])
        rows = [_trial_row(trial, new) for trial, new in unstored if new.row_is_stale]
        insert(connection, "trials", rows, replace=True)
        checkpoints = [(trial.id, one) for trial, new in unstored for one in new.checkpoints]
        scores = [
            {"trial_id": trial_id, "stage": one.stage, "step": one.step, **vars(one.scores)}
            for trial_id, one in checkpoints
            if one.scores
        ]
        insert(connection, "scores", scores)
        _insert_metrics(connection, checkpoints)
        self._copy_predictions(connection)

    def committed(self) -> list[Trial]:
        """Return the trials that have ended, and that the database now holds whole."""
        for trial, new in self._unstored.items():
            trial.stored = True
            new.checkpoints, new.row_is_stale, new.voids_earlier = [], False, False
        self._predictions.clear()
        # Under Hyperband, one that has ended may be running again.
        ended = [trial for trial in self._unstored if trial.status != "running"]
        for trial in ended:
            del self._unstored[trial]
        return ended

    def _copy_predictions(self, connection: DuckDBPyConnection) -> None:
        """Store those of each trial that now leads its search, in place of the last leader's."""
        if beaten := [t.id for lane in self._predictions for t in lane.trials.values() if t.stored]:
            connection.execute(
                "DELETE FROM predictions WHERE trial_id IN (SELECT unnest(?))", [beaten]
            )
        frames = [
            pd.DataFrame(Predictions.parse(content).rows() | {"trial_id": trial.id})
            for trial, content in self._predictions.values()
        ]
        insert(connection, "predictions", pd.concat(frames) if frames else [])


def _trial_row(trial: Trial, new: _Unstored) -> dict[str, Any]:
    lane = trial.lane
    return {
        "trial_id": trial.id,
        "cell_id": lane.cell.id,
        **lane.cell.labels,
        "seed": lane.seed,
        "number": trial.number,
        "params": json.dumps(trial.spec().to_params()),
        "versions": json.dumps(new.attempt.versions),
        "rungs": json.dumps(trial.rungs) if trial.rungs else None,
        "weights_digest": new.weights_digest,
        **{key: value for key, value in vars(new.result).items() if key not in _NOT_COLUMNS},
    }


def _insert_metrics(
    connection: DuckDBPyConnection, checkpoints: list[tuple[str, Checkpoint]]
) -> None:
    """These are nearly all of a study's rows, so DuckDB makes them from one for each split."""
    splits = [
        (trial_id, one.stage, one.step, split, list(values), list(values.values()))
        for trial_id, one in checkpoints
        for split, values in one.metrics.items()
    ]
    if splits:
        names = ["trial_id", "stage", "step", "split", "metric", "value"]
        connection.register("incoming", pa.table(list(zip(*splits, strict=True)), names))
        connection.execute(
            """INSERT INTO metrics SELECT * REPLACE (if(isfinite(value), value, NULL) AS value)
            FROM (SELECT trial_id, stage, step, split,
                unnest(metric) AS metric, unnest(value)::DOUBLE AS value FROM incoming)"""
        )
        connection.unregister("incoming")
