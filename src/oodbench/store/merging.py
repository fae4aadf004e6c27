"""Joining studies, such as the seeds or datasets that different machines ran."""

import json
import shutil
from collections.abc import Sequence
from pathlib import Path

from duckdb import DuckDBPyConnection

from oodbench.plugin.versions import edits
from oodbench.store.database import reading, writing
from oodbench.store.definitions import accept_edits, accepted_edits, describe_changes
from oodbench.store.journal import FINISHED, trial_folder
from oodbench.store.migrations import CELL_TABLES
from oodbench.store.ownership import drafting, is_unused
from oodbench.store.results import LABELS
from oodbench.util.errors import UserError
from oodbench.util.signals import signals_deferred

_ROWS_AT_ONCE = 100_000
_FINISHED = f"status IN {FINISHED}"
_OUTCOMES = f"""
SELECT cell_id, seed, number, trial_id, dataset, algorithm, optimizer,
    bit_xor(hash(status, step, val_score, id_score, ood_score)) AS outcome
FROM trials LEFT JOIN checkpoints USING (trial_id) WHERE {_FINISHED}
GROUP BY ALL
"""
_NOTE_OLD_DEFAULTS = """
INSERT INTO notes SELECT cell_id, 'old-defaults', 'oodbench 0.1 tuned this cell within other '
    || 'default ranges than the others of its dataset, so a gap between them may come from that.'
FROM cells ANTI JOIN (FROM notes WHERE kind = 'old-defaults') USING (cell_id)
WHERE ran_in_format = 1 AND dataset IN (SELECT dataset FROM cells WHERE ran_in_format > 1)
"""


def merge(sources: Sequence[Path], out: Path, accepts_edits: bool = False) -> int:
    """Write a new study with every source's trials, and return how many there are."""
    if not is_unused(out):
        raise UserError(f"{out} is not empty. Name a new folder with --out.")
    with drafting(out) as draft:
        for source in sources:
            with signals_deferred(), reading(source) as incoming, writing(draft) as merged:
                try:
                    taken = _add(incoming, merged, accepts_edits)
                except UserError as error:
                    raise UserError(
                        f"{source} cannot join the studies before it: {error}"
                    ) from None
            for folder in source.glob("trials/*"):
                if folder.name in taken:
                    shutil.copytree(folder, trial_folder(draft, folder.name), symlinks=True)
        with signals_deferred(), writing(draft) as merged:
            merged.execute(_NOTE_OLD_DEFAULTS)
            [(count,)] = merged.execute("SELECT count(*) FROM trials").fetchall()
    return count


def _add(incoming: DuckDBPyConnection, merged: DuckDBPyConnection, accepts_edits: bool) -> set[str]:
    """Copy one study in, and return the ids of the finished trials taken from it."""
    for table in ("study", *CELL_TABLES, "trials"):
        merged.register(f"new_{table}", incoming.sql(f"FROM {table}").to_arrow_table())
    merged.register("new_outcomes", incoming.sql(_OUTCOMES).to_arrow_table())
    _refuse_conflicts(merged)
    _join_code(incoming, merged, accepts_edits)
    # A finished trial takes the place of an unfinished one. Otherwise the first copy stays.
    merged.execute(
        f"""
        CREATE TEMP TABLE superseded AS SELECT trial_id FROM trials
        SEMI JOIN (FROM new_trials WHERE {_FINISHED}) USING (cell_id, seed, number)
        WHERE NOT {_FINISHED};
        DELETE FROM metrics WHERE trial_id IN (FROM superseded);
        DELETE FROM scores WHERE trial_id IN (FROM superseded);
        DELETE FROM trials WHERE trial_id IN (FROM superseded);
        CREATE TEMP TABLE taken AS FROM new_trials ANTI JOIN trials USING (cell_id, seed, number);
        INSERT INTO trials BY NAME FROM taken;
        INSERT OR IGNORE INTO study FROM new_study;
        INSERT INTO splits BY NAME FROM new_splits ANTI JOIN splits USING (cell_id, seed);
        INSERT INTO measures BY NAME FROM new_measures ANTI JOIN measures USING (cell_id, metric);
        INSERT INTO notes BY NAME FROM new_notes ANTI JOIN cells USING (cell_id)
        WHERE cell_id IS NOT NULL OR message NOT IN (SELECT message FROM notes);
        UPDATE cells SET
            budget = greatest(cells.budget, n.budget),
            seeds = list_sort(list_distinct(cells.seeds || n.seeds))
        FROM new_cells n WHERE cells.cell_id = n.cell_id;
        INSERT INTO cells BY NAME
        SELECT * REPLACE (position + (SELECT count(*) FROM cells) AS position)
        FROM new_cells ANTI JOIN cells USING (cell_id);
        """
    )
    # Joined at the source: DuckDB takes a stream to be small, and would hold all of it.
    incoming.register("taken", merged.sql("SELECT trial_id FROM taken").to_arrow_table())
    for table in ("metrics", "scores", "predictions"):
        rows = incoming.sql(f"FROM {table} SEMI JOIN taken USING (trial_id)")
        merged.register("stream", rows.to_arrow_reader(_ROWS_AT_ONCE))
        merged.execute(f"INSERT INTO {table} BY NAME FROM stream")
    return {row[0] for row in merged.execute(f"FROM taken WHERE {_FINISHED}").fetchall()}


def _refuse_conflicts(merged: DuckDBPyConnection) -> None:
    labels = ", ".join(LABELS)
    for (name,) in merged.execute(
        f"""
        SELECT concat_ws(' / ', {labels}) FROM cells JOIN new_cells n USING ({labels})
        WHERE cells.ran_in_format <> n.ran_in_format LIMIT 1
        """
    ).fetchall():
        raise UserError(
            f"only one of them ran {name.rstrip(' /')} under oodbench 0.1, whose default ranges, "
            "selection and scores differ. Run that one again, or give the entry a new label."
        )
    for name, then, now in merged.execute(
        f"""
        SELECT concat_ws(' / ', {labels}), cells.definition, n.definition
        FROM cells JOIN new_cells n USING ({labels}) WHERE cells.cell_id <> n.cell_id LIMIT 1
        """
    ).fetchall():
        raise UserError(
            f"the cell {name.rstrip(' /')} has other settings there.\n"
            f"{describe_changes(then or '{}', now or '{}')}  Rerun one of them under a new label."
        )
    for (dataset,) in merged.execute(
        """
        SELECT cells.dataset FROM cells JOIN new_cells n USING (data_id)
        WHERE cells.data_fingerprint <> n.data_fingerprint LIMIT 1
        """
    ).fetchall():
        raise UserError(f'they ran "{dataset}" on different data.')
    for name, seed in merged.execute(
        f"""
        SELECT concat_ws(' / ', a.dataset, a.algorithm, a.optimizer), seed
        FROM ({_OUTCOMES}) a JOIN new_outcomes b USING (cell_id, seed, number)
        WHERE (a.trial_id, a.outcome) IS DISTINCT FROM (b.trial_id, b.outcome) LIMIT 1
        """
    ).fetchall():
        raise UserError(
            f"both have {name} with seed {seed}, and their trials differ. "
            "Give each study its own seeds or labels."
        )


def _join_code(incoming: DuckDBPyConnection, merged: DuckDBPyConnection, accepts: bool) -> None:
    """Keep trials of old code and of edited code from sharing a cell unnoticed."""
    if accepted := accepted_edits(incoming) | accepted_edits(merged):
        accept_edits(merged, accepted)
    used = f"SELECT DISTINCT cell_id, dataset, algorithm, versions FROM {{}} WHERE {_FINISHED}"
    for name, *pair in merged.execute(
        f"""
        SELECT DISTINCT a.dataset || ' / ' || a.algorithm, a.versions, b.versions
        FROM ({used.format("trials")}) a JOIN ({used.format("new_trials")}) b USING (cell_id)
        WHERE a.versions <> b.versions
        """
    ).fetchall():
        one, other = map(json.loads, pair)
        for code in edits(one, other) + edits(other, one):
            if accepts:
                accept_edits(merged, [one[code], other[code]])
            elif accepted.isdisjoint([one[code], other[code]]):
                raise UserError(
                    f"{code} was edited between their trials of {name}. Run one of them again, "
                    "or add --accept-edits if the edit changes no result."
                )
