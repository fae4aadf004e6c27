"""Reading tables as people save them, for datasets. It loads without torch."""

from oodbench.data.tables.cells import (
    DATE,
    as_text,
    cell_error,
    is_missing,
    puts_day_first,
    to_days,
    to_numbers,
)
from oodbench.data.tables.formats import Layout
from oodbench.data.tables.header import column_names, find_column
from oodbench.data.tables.reading import read_chunks, read_table

__all__ = [
    "DATE",
    "Layout",
    "as_text",
    "cell_error",
    "column_names",
    "find_column",
    "is_missing",
    "puts_day_first",
    "read_chunks",
    "read_table",
    "to_days",
    "to_numbers",
]
