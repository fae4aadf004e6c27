"""Refusing a run that would mix settings, data, code or releases in a cell."""

import json
from collections.abc import Sequence
from pathlib import Path

from duckdb import DuckDBPyConnection

from oodbench.plugin.versions import editable, edits
from oodbench.search import count_points
from oodbench.spec import Cell
from oodbench.store.definitions import accepted_edits, describe_changes
from oodbench.store.journal import FINISHED
from oodbench.store.results import LABELS
from oodbench.study.lanes import Lane
from oodbench.util.errors import UserError

_BEGUN = f"cell_id IN (SELECT cell_id FROM trials WHERE status IN {FINISHED})"
_LABELS = f"[{', '.join(LABELS)}]"


def cells_to_continue(
    connection: DuckDBPyConnection, cells: Sequence[Cell], seeds: Sequence[int], folder: Path
) -> list[Cell]:
    """Leave out the cells that oodbench 0.1 finished, and refuse to add any trial beside them."""
    if connection.execute(f"FROM cells WHERE data_id IS NULL AND {_BEGUN} LIMIT 1").fetchall():
        raise UserError(f"{folder} holds imported results. Name another folder with --out.")
    stored = connection.execute(f"SELECT {_LABELS}, ran_in_format FROM cells WHERE {_BEGUN}")
    formats = {tuple(labels): number for labels, number in stored.fetchall()}
    if 1 not in formats.values():
        return list(cells)
    counts = connection.execute(
        f"SELECT {_LABELS}, seed, count(*) FROM trials WHERE status IN {FINISHED} GROUP BY ALL"
    )
    finished = {(*labels, seed): trials for labels, seed, trials in counts.fetchall()}
    current = [cell for cell in cells if formats.get(_labels(cell)) == 2]
    for cell in (cell for cell in cells if formats.get(_labels(cell)) != 2):
        budget = min(cell.search.trials, count_points(cell.space(10**9)))
        if any(finished.get((*_labels(cell), seed), 0) < budget for seed in seeds):
            raise UserError(
                f"{folder} was run by oodbench 0.1, and this spec would add trials to {cell}. "
                "Default ranges, selection and some scores have changed since, so old and new "
                "trials cannot be compared.\n  Its reports still work. Start a new study with "
                "--out, or finish this one with oodbench 0.1."
            )
    return current


def refuse_changed_cells(
    connection: DuckDBPyConnection, cells: Sequence[Cell], folder: Path
) -> None:
    by_id, by_labels = {cell.id: cell for cell in cells}, {_labels(cell): cell for cell in cells}
    stored = connection.execute(f"SELECT cell_id, definition, {_LABELS} FROM cells WHERE {_BEGUN}")
    for cell_id, definition, labels in stored.fetchall():
        if (cell := by_id.get(cell_id) or by_labels.get(tuple(labels))) is None:
            continue
        # Under one id, a key that only one side has is a setting that a plugin gained or lost.
        if changes := describe_changes(definition, json.dumps(cell.definition), cell.id == cell_id):
            raise UserError(
                f"This spec would change the finished trials of {cell} in {folder}:\n{changes}"
                "  Undo the change, give the entry a new label, or start a new study with --out."
            )


def refuse_edited_code(connection: DuckDBPyConnection, cells: Sequence[Cell], folder: Path) -> None:
    accepted, by_id = accepted_edits(connection), {cell.id: cell for cell in cells}
    for cell_id, stored in connection.execute(
        f"SELECT DISTINCT cell_id, versions FROM trials WHERE status IN {FINISHED}"
    ).fetchall():
        now = editable(by_id[cell_id].trial().plugins) if cell_id in by_id else {}
        for name in edits(json.loads(stored or "{}"), now):
            if now[name] not in accepted:
                raise UserError(
                    f"{name} has been edited, itself or in what it imports, since the trials of "
                    f"{by_id[cell_id]} in {folder} ran.\n  Give the entry a new label, or start a "
                    "new study with --out. If the edit changes none of their results, add "
                    "--accept-edits."
                )


def refuse_changed_data(
    connection: DuckDBPyConnection, lanes: Sequence[Lane], folder: Path
) -> None:
    stored = connection.execute(
        f"SELECT DISTINCT data_id, data_fingerprint FROM cells WHERE {_BEGUN} AND ran_in_format > 1"
    )
    then = dict(stored.fetchall())
    for lane in lanes:
        now = lane.facts.data_fingerprint
        if (was := then.get(lane.cell.data_id, now)) != now:
            raise UserError(
                f'The data of "{lane.cell.labels["dataset"]}" has changed since the trials in '
                f"{folder} ran: its fingerprint was {was} and is {now}.\n"
                "  Restore the data, give the dataset a new label, or start a new study with --out."
            )


def _labels(cell: Cell) -> tuple[str, ...]:
    return tuple(cell.labels[key] for key in LABELS)
