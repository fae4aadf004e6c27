"""Saving another tool's results as a study."""

import hashlib
import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, TypeAlias

import pandas as pd

from oodbench.store.database import DATABASE, insert, query, writing
from oodbench.util.errors import UserError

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


def save_import(out: Path, source: Path, tables: Mapping[str, Rows]) -> None:
    """Write a whole study or nothing. It may replace an import of the same source, and no more."""
    origin = str(source.resolve())
    if (out / DATABASE).exists():
        before = query(out, "SELECT value FROM study WHERE key = 'imported_from'").value.tolist()
        if before != [origin]:
            raise UserError(f"{out} already holds another study. Name a new folder with --out.")
    out.mkdir(parents=True, exist_ok=True)
    facts = {"name": out.resolve().name, "imported_from": origin}
    with TemporaryDirectory(dir=out) as scratch:
        with writing(Path(scratch)) as connection:
            insert(connection, "study", [{"key": k, "value": v} for k, v in facts.items()])
            for name, rows in tables.items():
                insert(connection, name, rows)
        (Path(scratch) / DATABASE).replace(out / DATABASE)
