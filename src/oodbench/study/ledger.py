"""Matching a spec with what a study's folder already holds."""

import json
from collections.abc import Sequence
from dataclasses import asdict
from functools import reduce
from pathlib import Path
from typing import Any

from duckdb import DuckDBPyConnection

from oodbench.plugin import registry
from oodbench.plugin.versions import editable, is_edit
from oodbench.spec import Study
from oodbench.store import insert
from oodbench.store.definitions import describe_changes
from oodbench.store.journal import FINISHED
from oodbench.store.results import LABELS
from oodbench.study.lanes import Lane, Trial
from oodbench.util.errors import UserError


def restore(connection: DuckDBPyConnection, lanes: Sequence[Lane], folder: Path) -> None:
    """Give lanes their stored trials, or refuse a spec or data that would have changed them."""
    _refuse_changed_cells(connection, lanes, folder)
    _refuse_changed_data(connection, lanes, folder)
    by_key = {(lane.cell.id, lane.seed): lane for lane in lanes}
    stored = connection.execute(
        """
        SELECT cell_id, seed, number, status, params, rungs, low, high
        FROM trials LEFT JOIN (
            SELECT trial_id, min(val_score) AS low, max(val_score) AS high
            FROM checkpoints JOIN trials USING (trial_id) JOIN cells USING (cell_id)
            JOIN (SELECT trial_id, max(step) AS last FROM checkpoints GROUP BY ALL) USING (trial_id)
            WHERE select_before_penalty OR step >= least(coalesce(penalty_from, 0), last)
            GROUP BY trial_id
        ) USING (trial_id)
        ORDER BY number
        """
    ).fetchall()
    for cell_id, seed, number, status, params, rungs, low, high in stored:
        if (lane := by_key.get((cell_id, seed))) is None:
            continue
        settings = json.loads(params)
        values = {key: reduce(dict.__getitem__, key.split("."), settings) for key in lane.space}
        trial = Trial(lane, number, values, restored=True, rungs=json.loads(rungs or "{}"))
        lane.restore(trial, status, high if lane.facts.val_metric.higher_is_better else low)


def refuse_edited_plugins(
    connection: DuckDBPyConnection, lanes: Sequence[Lane], folder: Path
) -> None:
    """Keep trials of a plugin's old code and of its new code from sharing a cell unnoticed."""
    accepted, cells = _accepted_edits(connection), {lane.cell.id: lane.cell for lane in lanes}
    for cell_id, stored in connection.execute(
        "SELECT DISTINCT cell_id, versions FROM trials WHERE status IN ?", [list(FINISHED)]
    ).fetchall():
        then = json.loads(stored or "{}")
        for package, now in (
            editable(cells[cell_id].trial().plugins).items() if cell_id in cells else ()
        ):
            if is_edit(then.get(package, now), now) and now not in accepted:
                raise UserError(
                    f"{package} has been edited since the trials of {cells[cell_id]} in {folder} "
                    "ran.\n  Give the entry a new label, or start a new study with --out. If the "
                    "edit changes none of their results, add --accept-edits."
                )


def accept_edits(connection: DuckDBPyConnection, lanes: Sequence[Lane]) -> None:
    cells = {lane.cell.id: lane.cell for lane in lanes}.values()
    now = {version for cell in cells for version in editable(cell.trial().plugins).values()}
    value = json.dumps(sorted({*_accepted_edits(connection), *now}))
    connection.execute("INSERT OR REPLACE INTO study VALUES ('accepted_edits', ?)", [value])


def _accepted_edits(connection: DuckDBPyConnection) -> list[str]:
    found = connection.execute("SELECT value FROM study WHERE key = 'accepted_edits'").fetchone()
    return json.loads(found[0]) if found else []


def register(connection: DuckDBPyConnection, study: Study, lanes: Sequence[Lane]) -> None:
    """Write the study's cells and splits. Cells that the spec no longer names stay."""
    spec, plugins = study.spec, json.dumps([str(file) for file in study.plugins])
    facts = {"name": spec.name, "select": spec.select, "plugins": plugins}
    for key, value in (facts | {"compare": spec.compare.model_dump_json()}).items():
        connection.execute("INSERT OR REPLACE INTO study VALUES (?, ?)", [key, value])
    earlier = connection.execute("SELECT cell_id, budget, seeds FROM cells").fetchall()
    before = {cell_id: (budget, seeds) for cell_id, budget, seeds in earlier}
    firsts = {lane.cell.id: lane for lane in lanes}
    cells = []
    for position, (cell_id, lane) in enumerate(firsts.items()):
        budget, seeds = before.get(cell_id, (0, []))
        grown = {"budget": max(budget, lane.budget), "seeds": sorted({*seeds, *spec.seeds})}
        cells.append(_cell_row(lane) | grown | {"position": position})
    # A cell with no finished trial may have been corrected or dropped, and holds nothing to keep.
    kept = "SELECT cell_id FROM trials WHERE status IN ? UNION SELECT unnest(?)"
    idle = f"SELECT trial_id FROM trials WHERE cell_id NOT IN ({kept})"
    for table in ("metrics", "scores", "trials"):
        connection.execute(
            f"DELETE FROM {table} WHERE trial_id IN ({idle})", [list(FINISHED), list(firsts)]
        )
    for table in ("cells", "splits", "measures"):
        connection.execute(
            f"DELETE FROM {table} WHERE cell_id NOT IN ({kept})", [list(FINISHED), list(firsts)]
        )
    for table in ("cells", "measures"):
        connection.execute(
            f"DELETE FROM {table} WHERE cell_id IN (SELECT unnest(?))", [list(firsts)]
        )
    connection.execute(
        "DELETE FROM splits WHERE cell_id IN (SELECT unnest(?)) AND seed IN ?",
        [list(firsts), spec.seeds],
    )
    insert(connection, "cells", cells)
    insert(connection, "measures", [row for lane in firsts.values() for row in _measures(lane)])
    splits = [
        {"cell_id": lane.cell.id, "seed": lane.seed, **split}
        for lane in lanes
        for split in lane.facts.splits
    ]
    insert(connection, "splits", splits)
    connection.execute(
        "UPDATE trials SET variant = cells.variant FROM cells "
        "WHERE trials.cell_id = cells.cell_id AND trials.variant <> cells.variant"
    )


def _cell_row(lane: Lane) -> dict[str, Any]:
    cell, task, scoring, trial = lane.cell, lane.facts.task, lane.facts.readings, lane.cell.trial()
    space = {
        key: {k: v for k, v in asdict(dimension).items() if k != "integer"}
        for key, dimension in lane.space.items()
    }
    return {
        "cell_id": cell.id,
        **cell.labels,
        "held_out": list(cell.held_out),
        "auxiliary": cell.auxiliary,
        "adaptive": registry.load("optimizer", cell.definition["optimizer.name"]).adaptive,
        "search": cell.search.name if lane.space else "none",
        **{f"{name}_metric": reading.metric.name for name, reading in scoring.items()},
        "higher_is_better": scoring["ood"].metric.higher_is_better,
        "score_splits": json.dumps(
            {name: reading.names for name, reading in scoring.items()}
            | {"pooled": [name for name in scoring if getattr(task, name).pooled]}
        ),
        "class_names": json.dumps(task.class_names) if task.class_names else None,
        "grid": json.dumps(cell.grid),
        "select_before_penalty": trial.select_before_penalty,
        "unlabeled": trial.unlabeled,
        "classes": task.classes,
        "data_id": cell.data_id,
        "data_fingerprint": lane.facts.data_fingerprint,
        "space": json.dumps(space),
        "definition": json.dumps(cell.definition),
    }


def _measures(lane: Lane) -> list[dict[str, Any]]:
    scored = {reading.metric.name: reading.metric for reading in lane.facts.readings.values()}
    return [
        {
            "cell_id": lane.cell.id,
            "metric": name,
            "higher_is_better": m.higher_is_better,
            "unit": m.unit,
        }
        for name, m in (lane.facts.task.declared() | scored).items()
    ]


def _refuse_changed_cells(
    connection: DuckDBPyConnection, lanes: Sequence[Lane], folder: Path
) -> None:
    stored = connection.execute(
        f"SELECT cell_id, definition, {', '.join(LABELS)} FROM cells "
        "WHERE cell_id IN (SELECT cell_id FROM trials WHERE status IN ?)",
        [list(FINISHED)],
    ).fetchall()
    if any(definition is None for _, definition, *_ in stored):
        raise UserError(f"{folder} holds imported results. Name another folder with --out.")
    cells = {lane.cell.id: lane.cell for lane in lanes}
    by_labels = {tuple(cell.labels[key] for key in LABELS): cell for cell in cells.values()}
    for cell_id, definition, *labels in stored:
        cell = cells.get(cell_id) or by_labels.get(tuple(labels))
        if cell is None:
            continue
        # Under one id, a key that only one side has is a setting that a plugin gained or lost.
        if changes := describe_changes(definition, json.dumps(cell.definition), cell.id == cell_id):
            raise UserError(
                f"This spec would change the finished trials of {cell} in {folder}:\n{changes}"
                "  Undo the change, give the entry a new label, or start a new study with --out."
            )


def _refuse_changed_data(
    connection: DuckDBPyConnection, lanes: Sequence[Lane], folder: Path
) -> None:
    stored = connection.execute(
        "SELECT DISTINCT data_id, data_fingerprint FROM cells "
        "WHERE cell_id IN (SELECT cell_id FROM trials WHERE status IN ?)",
        [list(FINISHED)],
    ).fetchall()
    then = dict(stored)
    for lane in lanes:
        now = lane.facts.data_fingerprint
        if (was := then.get(lane.cell.data_id, now)) != now:
            raise UserError(
                f'The data of "{lane.cell.labels["dataset"]}" has changed since the trials in '
                f"{folder} ran: its fingerprint was {was} and is {now}.\n"
                "  Restore the data, give the dataset a new label, or start a new study with --out."
            )
