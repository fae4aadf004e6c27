"""A study's results: one DuckDB file, opened briefly so that readers and the driver take turns."""

from oodbench.store.database import (
    DATABASE,
    StoreBusyError,
    find_study,
    insert,
    query,
    reading,
    writing,
)
from oodbench.store.migrations import FORMAT_VERSION

__all__ = [
    "DATABASE",
    "FORMAT_VERSION",
    "StoreBusyError",
    "find_study",
    "insert",
    "query",
    "reading",
    "writing",
]
