"""Opening a study's database. In DuckDB a writer locks out readers, and a reader writers."""

import random
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from importlib.resources import files
from pathlib import Path
from typing import Any

import duckdb
import pandas as pd
import pyarrow as pa

from oodbench.util.errors import UserError

DATABASE = "results.duckdb"
FORMAT_VERSION = 1

# A study may come from someone else: its views must not reach other files or fetch extensions.
_CONFIG: dict[str, Any] = {"autoinstall_known_extensions": False, "enable_external_access": False}


class StoreBusyError(UserError):
    """Another process holds the database."""


def find_study(folder: Path | None) -> Path:
    """Return the study at `folder`, or else the one under `runs/` that was written last."""
    if folder is None:
        found = list(Path("runs").glob(f"*/{DATABASE}"))
        if not found:
            raise UserError("There is no study under runs/. Run one, or name one with --study.")
        return max(found, key=lambda path: path.stat().st_mtime).parent
    if folder.name == DATABASE:
        folder = folder.parent
    if not (folder / DATABASE).is_file():
        raise UserError(f"{folder} is not a study: it has no {DATABASE}.")
    return folder


@contextmanager
def reading(folder: Path, patience: float = 30) -> Iterator[duckdb.DuckDBPyConnection]:
    """Open a study read-only. Fetch and leave: a running study cannot write meanwhile."""
    with _connect(folder / DATABASE, read_only=True, patience=patience) as connection:
        yield connection


@contextmanager
def writing(folder: Path, patience: float = 30) -> Iterator[duckdb.DuckDBPyConnection]:
    """Open a study, new or not, for one transaction."""
    path = (folder / DATABASE).resolve()  # on NFS it is a link to the driver's own disk
    if not path.exists():
        _create(path)
    with _connect(path, read_only=False, patience=patience) as connection:
        connection.begin()
        yield connection
        connection.commit()


def query(folder: Path, sql: str, parameters: object = None) -> pd.DataFrame:
    """Return the result of one read-only query."""
    with reading(folder) as connection:
        return connection.execute(sql, parameters).df()


def insert(
    connection: duckdb.DuckDBPyConnection,
    table: str,
    rows: Sequence[Mapping[str, Any]] | pd.DataFrame,
    replace: bool = False,
) -> None:
    """Append rows, matching columns by name. NaN is stored as NULL, as it would win `max`."""
    if len(rows):
        connection.register("incoming", pa.Table.from_pandas(pd.DataFrame(rows), None, False))
        verb = "INSERT OR REPLACE" if replace else "INSERT"
        connection.execute(f"{verb} INTO {table} BY NAME SELECT * FROM incoming")
        connection.unregister("incoming")


def _create(path: Path) -> None:
    # Built aside and renamed, so that no reader meets a database without its tables.
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_suffix(".draft")
    for leftover in path.parent.glob(f"{draft.name}*"):
        leftover.unlink()
    # The older storage format lets the DuckDB 1.4 of a user's notebook open the file.
    with duckdb.connect(draft, config={"storage_compatibility_version": "v1.4.0"}) as connection:
        connection.execute(files(__package__).joinpath("schema.sql").read_text("utf-8"))
        connection.execute("INSERT INTO study VALUES ('format_version', ?)", [FORMAT_VERSION])
    draft.replace(path)


@contextmanager
def _connect(path: Path, read_only: bool, patience: float) -> Iterator[duckdb.DuckDBPyConnection]:
    deadline = time.monotonic() + patience
    while True:
        try:
            connection = duckdb.connect(path.resolve(), read_only=read_only, config=_CONFIG)
            break
        except duckdb.ConnectionException as error:
            raise UserError(
                f"This program has its own DuckDB connection to {path}. Close that first."
            ) from error
        except duckdb.IOException as error:
            if "Could not set lock" not in str(error):
                raise UserError(f"{path} cannot be opened: {error}") from error
            if time.monotonic() >= deadline:
                raise StoreBusyError(
                    f"{path} is open in another program. Close it there and try again.\n  {error}"
                ) from error
            time.sleep(random.uniform(0.01, 0.1))
    with connection:
        _check_format(connection, path)
        yield connection


def _check_format(connection: duckdb.DuckDBPyConnection, path: Path) -> None:
    try:
        [(version,)] = connection.execute(
            "SELECT value::INTEGER FROM study WHERE key = 'format_version'"
        ).fetchall()
    except (duckdb.Error, ValueError) as error:
        raise UserError(f"{path} was not written by oodbench: it has no format version.") from error
    if version > FORMAT_VERSION:
        raise UserError(
            f"{path} has format version {version}, and this oodbench reads up to version "
            f"{FORMAT_VERSION}. Upgrade oodbench to open it."
        )
