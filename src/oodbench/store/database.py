"""Opening a study's database. In DuckDB a writer locks out readers, and a reader writers."""

import random
import shlex
import shutil
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import TYPE_CHECKING, Any

import duckdb

from oodbench.store.migrations import (
    FORMAT_VERSION,
    create_tables,
    store_as_current,
    stored_tables,
    view_as_current,
)
from oodbench.util.errors import UserError, one_line
from oodbench.util.files import replacing

if TYPE_CHECKING:  # every worker imports this package, for its journals
    import pandas as pd

DATABASE = "results.duckdb"
SPARE = "results.spare.duckdb"

# A study may come from someone else: its views must not reach other files or fetch extensions.
_CONFIG: dict[str, Any] = {"autoinstall_known_extensions": False, "enable_external_access": False}
# A study writes a little and often, and more threads would only wait for the cores of its workers.
_WRITER = _CONFIG | {"threads": 1}
_SIGNS_OF_DAMAGE = ("Could not read enough bytes", "Corrupt database", "not a valid DuckDB")
_READING = ContextVar[tuple[Path, duckdb.DuckDBPyConnection] | None]("reading", default=None)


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
        way_back = _way_back(folder) if (folder / SPARE).exists() else ""
        raise UserError(f"{folder} is not a study: it has no {DATABASE}.{way_back}")
    return folder


def holds_study(folder: Path) -> bool:
    """Tell whether there is a study to continue, and refuse a folder where none can begin."""
    if not (found := _location(folder).exists()) and (folder / SPARE).exists():
        raise UserError(
            f"{folder} has lost its {DATABASE}.{_way_back(folder)}\n"
            "  To start again from nothing, remove the spare copy."
        )
    return found


def _location(folder: Path) -> Path:
    """Return the database's own path, which on NFS is a link's target on the driver's disk."""
    path = (folder / DATABASE).resolve()
    for sign in "?\\":  # DuckDB reads them as a URL's query, and as Windows's separator
        if sign in str(path):
            raise UserError(
                f'A database cannot lie at {path}, as that has a "{sign}". Use another folder.'
            )
    return path


@contextmanager
def reading(folder: Path, patience: float = 30) -> Iterator[duckdb.DuckDBPyConnection]:
    """Open a study read-only, in the current format whichever it is stored in.

    Fetch and leave: a running study cannot write meanwhile. Opening takes longer than most
    queries, so a `reading` inside another shares its connection.
    """
    if (outer := _READING.get()) and outer[0] == folder:
        yield outer[1]
        return
    with _connect(folder, read_only=True, patience=patience) as connection:
        if (version := _format(connection, folder)) < FORMAT_VERSION:
            view_as_current(connection, version)
        token = _READING.set((folder, connection))
        try:
            yield connection
        finally:
            _READING.reset(token)


@contextmanager
def writing(folder: Path, patience: float = 30) -> Iterator[duckdb.DuckDBPyConnection]:
    """Open a study, new or not, for one transaction. An older format is migrated in it."""
    if not (path := _location(folder)).exists():
        _create(path)
    with _connect(folder, read_only=False, patience=patience) as connection:
        connection.begin()
        if (version := _format(connection, folder)) < FORMAT_VERSION:
            store_as_current(connection, version)
        yield connection
        connection.commit()


def query(
    folder: Path, sql: str, parameters: object = None, **frames: "pd.DataFrame"
) -> "pd.DataFrame":
    """Return the result of one read-only query, which may use `frames` as tables."""
    with reading(folder) as connection:
        for name, frame in frames.items():
            connection.register(name, frame)
        return connection.execute(sql, parameters).df()


def insert(
    connection: duckdb.DuckDBPyConnection,
    table: str,
    rows: "Sequence[Mapping[str, Any]] | pd.DataFrame",
    replace: bool = False,
) -> None:
    """Append rows, matching columns by name. NaN is stored as NULL, as it would win `max`."""
    import pyarrow as pa

    if not len(rows):
        return
    columns: Any = rows
    if isinstance(rows, Sequence):
        names = dict.fromkeys(name for row in rows for name in row)
        columns = {name: [row.get(name) for row in rows] for name in names}
    arrays = {name: pa.array(values, from_pandas=True) for name, values in columns.items()}
    connection.register("incoming", pa.table(arrays))
    verb = "INSERT OR REPLACE" if replace else "INSERT"
    connection.execute(f"{verb} INTO {table} BY NAME SELECT * FROM incoming")
    connection.unregister("incoming")


def keep_spare(folder: Path, patience: float = 30) -> None:
    """Copy the database to fall back on, once every block of it has been read without error."""
    with reading(folder, patience) as connection:
        for table in stored_tables(connection):
            connection.execute(f"SELECT max(hash(columns(*))) FROM {table}").fetchall()
    with replacing(folder / SPARE) as draft:
        shutil.copyfile(folder / DATABASE, draft)


def is_damage(error: duckdb.Error) -> bool:
    broken = isinstance(error, duckdb.SerializationException)
    return broken or any(sign in str(error) for sign in _SIGNS_OF_DAMAGE)


def _create(path: Path) -> None:
    # Built aside and renamed, so that no reader meets a database without its tables. The older
    # storage format lets the DuckDB 1.4 of a user's notebook open the file.
    config = _WRITER | {"storage_compatibility_version": "v1.4.0"}
    with replacing(path) as draft, duckdb.connect(draft, config=config) as connection:
        create_tables(connection)


@contextmanager
def _connect(folder: Path, read_only: bool, patience: float) -> Iterator[duckdb.DuckDBPyConnection]:
    try:
        with _wait_for(_location(folder), read_only, patience) as connection:
            yield connection
    except duckdb.OutOfMemoryException as error:
        raise MemoryError(one_line(error)) from error
    except duckdb.Error as error:
        if not is_damage(error):
            raise
        raise UserError(
            f"{folder / DATABASE} is damaged or cut short, as by a failing disk or a copy that did "
            f"not finish. {one_line(error)}{_way_back(folder)}"
        ) from None


def _way_back(folder: Path) -> str:
    if not (folder / SPARE).exists():
        return "\n  Copy, import or merge it again from its source."
    command = shlex.join(["cp", str(folder / SPARE), str(folder / DATABASE)])
    return (
        f"\n  Its finished trials are also in a spare copy. To go back to that: {command}"
        "\n  `oodbench run` then repeats any that ended since."
    )


def _wait_for(path: Path, read_only: bool, patience: float) -> duckdb.DuckDBPyConnection:
    deadline = time.monotonic() + patience
    while True:
        try:
            return duckdb.connect(
                path, read_only=read_only, config=_CONFIG if read_only else _WRITER
            )
        except duckdb.ConnectionException as error:
            raise UserError(
                f"This program has its own DuckDB connection to {path}. Close that first."
            ) from error
        except duckdb.IOException as error:
            if is_damage(error):
                raise
            if "Could not set lock" not in str(error):
                raise UserError(f"{path} cannot be opened: {error}") from error
            if time.monotonic() >= deadline:
                raise StoreBusyError(
                    f"{path} is open in another program. Close it there and try again.\n  {error}"
                ) from error
            time.sleep(random.uniform(0.01, 0.1))


def _format(connection: duckdb.DuckDBPyConnection, folder: Path) -> int:
    path = folder / DATABASE
    try:
        [(version,)] = connection.execute(
            "SELECT value::INTEGER FROM study WHERE key = 'format_version'"
        ).fetchall()
    except (duckdb.ProgrammingError, duckdb.DataError, ValueError) as error:
        raise UserError(f"{path} was not written by oodbench: it has no format version.") from error
    if version > FORMAT_VERSION:
        raise UserError(
            f"{path} has format version {version}, and this oodbench reads up to version "
            f"{FORMAT_VERSION}. Upgrade oodbench to open it."
        )
    return version
