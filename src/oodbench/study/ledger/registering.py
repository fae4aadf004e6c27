"""Writing down a study and its cells. Cells that the spec no longer names keep their results."""

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict
from typing import Any

from duckdb import DuckDBPyConnection

from oodbench.data.checks import Note
from oodbench.plugin import registry
from oodbench.spec import Cell, Study
from oodbench.store import insert
from oodbench.store.journal import FINISHED
from oodbench.store.migrations import CELL_TABLES, TRIAL_TABLES
from oodbench.study.lanes import Lane


def register_study(connection: DuckDBPyConnection, study: Study) -> None:
    spec = study.spec
    set_facts(
        connection,
        name=spec.name,
        select=spec.select,
        plugins=json.dumps([str(file) for file in study.plugins]),
        compare=spec.compare.model_dump_json(),
    )
    # A cell with no finished trial may have been corrected or dropped, and holds nothing to keep.
    connection.execute(
        f"""CREATE TEMP TABLE idle AS SELECT cell_id FROM cells
        WHERE cell_id NOT IN (SELECT cell_id FROM trials WHERE status IN {FINISHED})
            AND (ran_in_format = 1 OR cell_id NOT IN (SELECT unnest(?)))""",
        [[cell.id for cell in study.cells]],
    )
    trials = "SELECT trial_id FROM trials WHERE cell_id IN (FROM idle)"
    for table in TRIAL_TABLES:
        connection.execute(f"DELETE FROM {table} WHERE trial_id IN ({trials})")
    for table in CELL_TABLES:
        connection.execute(f"DELETE FROM {table} WHERE cell_id IN (FROM idle)")


def set_facts(connection: DuckDBPyConnection, **facts: str) -> None:
    insert(connection, "study", [{"key": k, "value": v} for k, v in facts.items()], replace=True)


def register_left_out(connection: DuckDBPyConnection, notes: Sequence[Note]) -> None:
    connection.execute("DELETE FROM notes WHERE cell_id IS NULL")
    insert(connection, "notes", [vars(note) for note in notes])


def register_lanes(
    connection: DuckDBPyConnection,
    lanes: Sequence[Lane],
    positions: Mapping[str, int],
    notes: Callable[[Cell], Sequence[Note]],
) -> None:
    """Write the lanes' cells, which all have the same seeds."""
    earlier = connection.execute("SELECT cell_id, budget, seeds FROM cells").fetchall()
    before = {cell_id: (budget, seeds) for cell_id, budget, seeds in earlier}
    firsts, seeds = {lane.cell.id: lane for lane in lanes}, {lane.seed for lane in lanes}
    rows: dict[str, list[dict[str, Any]]] = {table: [] for table in CELL_TABLES}
    for cell_id, lane in firsts.items():
        budget, had = before.get(cell_id, (0, []))
        grown = {"budget": max(budget, lane.budget), "seeds": sorted({*had, *seeds})}
        rows["cells"].append(_cell_row(lane) | grown | {"position": positions[cell_id]})
        rows["measures"] += _measures(lane)
        rows["notes"] += [{"cell_id": cell_id, **vars(note)} for note in notes(lane.cell)]
    for lane in lanes:
        key = {"cell_id": lane.cell.id, "seed": lane.seed}
        rows["splits"] += [key | vars(split) for split in lane.facts.splits]
    for table in CELL_TABLES:
        own = f"AND list_contains({sorted(seeds)}, seed)" * (table == "splits")
        connection.execute(
            f"DELETE FROM {table} WHERE cell_id IN (SELECT unnest(?)) {own}", [list(firsts)]
        )
        insert(connection, table, rows[table])
    connection.execute(
        "UPDATE trials SET variant = cells.variant FROM cells "
        "WHERE trials.cell_id = cells.cell_id AND trials.variant <> cells.variant"
    )


def _cell_row(lane: Lane) -> dict[str, Any]:
    cell, task, scoring = lane.cell, lane.facts.task, lane.facts.readings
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
        "select_before_penalty": cell.select_before_penalty,
        "unlabeled": cell.unlabeled,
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
