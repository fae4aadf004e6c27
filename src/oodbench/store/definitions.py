"""Comparing what a cell was with what it would become."""

import json
from collections.abc import Iterable

from duckdb import DuckDBPyConnection


def describe_changes(then: str, now: str, shared_keys_only: bool = False) -> str:
    """Return an indented line for each key in which two JSON definitions differ."""
    old, new = json.loads(then), json.loads(now)
    keys = old.keys() & new.keys() if shared_keys_only else old.keys() | new.keys()
    return "".join(
        f"    {key}: was {json.dumps(old.get(key))}, is {json.dumps(new.get(key))}\n"
        for key in sorted(keys)
        if old.get(key) != new.get(key)
    )


def accepted_edits(connection: DuckDBPyConnection) -> set[str]:
    """Return the versions of code that the user has said change no finished trial."""
    found = connection.execute("SELECT value FROM study WHERE key = 'accepted_edits'").fetchall()
    return {version for (value,) in found for version in json.loads(value)}


def accept_edits(connection: DuckDBPyConnection, versions: Iterable[str]) -> None:
    value = json.dumps(sorted({*accepted_edits(connection), *versions}))
    connection.execute("INSERT OR REPLACE INTO study VALUES ('accepted_edits', ?)", [value])
