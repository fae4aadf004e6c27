"""Older formats, as the current one.

A migration turns the queries that give one format's tables into those that give the next one's.
A reader sees them as temporary views, so the file stays as it is. A writer stores what they give.
"""

from collections.abc import Callable, Mapping
from importlib.resources import files

from duckdb import DuckDBPyConnection

from oodbench.store.migrations import format_2

Queries = Mapping[str, str]
"""By table."""

_MIGRATIONS: dict[int, Callable[[DuckDBPyConnection, Queries], Queries]] = {2: format_2.migrate}
FORMAT_VERSION = max(_MIGRATIONS)
CELL_TABLES = ("cells", "measures", "notes", "splits")
TRIAL_TABLES = ("metrics", "scores", "predictions", "trials")


def create_tables(connection: DuckDBPyConnection) -> None:
    connection.execute(files("oodbench.store").joinpath("schema.sql").read_text("utf-8"))
    connection.execute("INSERT INTO study VALUES ('format_version', ?)", [FORMAT_VERSION])


def view_as_current(connection: DuckDBPyConnection, version: int) -> None:
    [(database,)] = connection.execute("SELECT current_database()").fetchall()
    stored = {name: f"FROM {_quoted(database)}.main.{name}" for name in stored_tables(connection)}
    for name, query in _migrated(connection, stored, version).items():
        if query != stored.get(name):
            connection.execute(f"CREATE TEMP VIEW {name} AS {query}")


def store_as_current(connection: DuckDBPyConnection, version: int) -> None:
    """Rewrite every table. In a transaction, that happens whole or not at all."""
    tables = stored_tables(connection)
    connection.execute("DROP VIEW checkpoints")
    for name in tables:
        connection.execute(f"ALTER TABLE {name} RENAME TO old_{name}")
    create_tables(connection)
    stored = {name: f"FROM old_{name}" for name in tables}
    for name, query in _migrated(connection, stored, version).items():
        own = "WHERE key <> 'format_version'" * (name == "study")
        connection.execute(f"INSERT INTO {name} BY NAME FROM ({query}) {own}")
    for name in tables:
        connection.execute(f"DROP TABLE old_{name}")


def _migrated(connection: DuckDBPyConnection, queries: Queries, version: int) -> Queries:
    for number in range(version + 1, FORMAT_VERSION + 1):
        queries = _MIGRATIONS[number](connection, queries)
    return queries


def stored_tables(connection: DuckDBPyConnection) -> list[str]:
    """Leave out any that a user has added."""
    found = connection.execute("SELECT table_name FROM duckdb_tables()").fetchall()
    return [name for name in ("study", *CELL_TABLES, *TRIAL_TABLES) if (name,) in found]


def _quoted(name: str) -> str:
    return '"' + name.replace('"', '""') + '"'
