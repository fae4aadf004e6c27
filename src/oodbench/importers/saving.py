"""Saving another tool's results as a study."""

import hashlib
import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, TypeAlias

import pandas as pd

from oodbench.store.database import holds_study, insert, query, writing
from oodbench.store.ownership import drafting
from oodbench.util.errors import UserError
from oodbench.util.signals import signals_deferred

MEASURE_COLUMNS = ["cell_id", "metric", "higher_is_better", "unit"]

_MOST_NOTES = 20
_ADAPTIVE = dict.fromkeys(
    ["sgd", "momentum", "nesterov", "momentumsgd", "nesterovmomentumsgd"], False
)
_ADAPTIVE |= dict.fromkeys(
    ["adam", "adamw", "nadam", "radam", "rmsprop", "adagrad", "adadelta"], True
)

Rows: TypeAlias = Sequence[Mapping[str, Any]] | pd.DataFrame


def identifier(*parts: object) -> str:
    """Return a short id of `parts`. It must not change, as stored imports merge by it."""
    return hashlib.sha256(json.dumps(parts, default=str).encode()).hexdigest()[:12]


def is_adaptive(optimizer: str) -> bool | None:
    """Return the family of a well-known optimizer."""
    return _ADAPTIVE.get("".join(filter(str.isalnum, optimizer.lower())))


@contextmanager
def importing(
    out: Path, source: Path, notes: Sequence[str]
) -> Iterator[Callable[[str, Rows], None]]:
    """Yield a function that adds rows to a table. The study is written whole or not at all.

    It may replace an import of the same source, and no more.
    """
    origin = str(source.resolve())
    if holds_study(out):
        before = query(out, "SELECT value FROM study WHERE key = 'imported_from'").value.tolist()
        if before != [origin]:
            raise UserError(f"{out} already holds another study. Name a new folder with --out.")
    facts = {"name": out.resolve().name, "imported_from": origin}
    with drafting(out) as draft, signals_deferred(), writing(draft) as connection:
        insert(connection, "study", [{"key": k, "value": v} for k, v in facts.items()])
        insert(connection, "notes", [{"kind": "import", "message": m} for m in _in_brief(notes)])
        yield partial(insert, connection)


def _in_brief(notes: Sequence[str]) -> list[str]:
    if len(notes) <= _MOST_NOTES:
        return list(notes)
    return [*notes[:_MOST_NOTES], f"The import made {len(notes) - _MOST_NOTES:,} more such notes."]
