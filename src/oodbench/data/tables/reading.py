"""Reading CSV, TSV, JSON Lines, Parquet and workbooks as people save them."""

import csv
import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from zipfile import BadZipFile

import pandas as pd
import pyarrow as pa
from python_calamine import CalamineError

from oodbench.data.tables import formats
from oodbench.data.tables.cells import cell_error, has_decimal_commas
from oodbench.data.tables.formats import Chunks, Layout
from oodbench.data.tables.header import column_names
from oodbench.util.errors import UserError, one_line

_PLAIN = Layout()
_TOTALS = r"\s*(grand )?totals?:?[\W\d]*"


def read_table(
    path: Path, required_columns: Sequence[str] = (), layout: Layout = _PLAIN
) -> pd.DataFrame:
    """Return a file's table, indexed by row number as a spreadsheet shows it.

    The header is the first row that holds every required column, in any letter case; those
    columns come back spelt as they were asked for. Each cell is the text as written ("NA" and ""
    included), but Parquet columns keep their types. Empty rows and nameless columns are dropped.
    """
    chunks = list(read_chunks(path, required_columns, layout))
    frame = pd.concat(chunks)
    frame.attrs = chunks[0].attrs
    return frame


def read_chunks(
    path: Path, required_columns: Sequence[str] = (), layout: Layout = _PLAIN
) -> Iterator[pd.DataFrame]:
    """Yield `read_table`'s rows some thousands at a time. Only a workbook is held whole."""
    if not path.is_file():
        raise UserError(f"{path} is not a file. Name a table, such as a CSV file or a workbook.")
    read, commas = _format(path), None
    try:
        for chunk in read(path, required_columns, layout):
            names = column_names(path, list(chunk.columns), required_columns)
            if read in (formats.delimited, formats.workbook):
                chunk = _without_filler(chunk)
            chunk = chunk.set_axis(names, axis=1).drop(columns="", errors="ignore")
            if chunk.empty:
                continue
            if chunk.attrs.get("separator") == "\t":
                _refuse_swallowed_rows(chunk, path, len(names))
            if commas is None:
                commas = read is formats.delimited and has_decimal_commas(chunk)
            chunk.attrs |= {"format": read.__name__, "width": len(names), "decimal_commas": commas}
            yield chunk
    except (
        UnicodeError,
        csv.Error,
        pa.ArrowException,
        CalamineError,
        BadZipFile,
        OSError,
    ) as error:
        raise _unreadable(path, error, layout) from error
    if commas is None:
        raise UserError(f"{path} has no rows.")


def _format(path: Path) -> Callable[[Path, Sequence[str], Layout], Chunks]:
    with path.open("rb") as file:
        start = file.read(4)
    if start == b"PAR1":
        return formats.parquet
    if start in (b"PK\x03\x04", b"\xd0\xcf\x11\xe0"):
        return formats.workbook
    if {".json", ".jsonl", ".ndjson"} & set(map(str.lower, path.suffixes[-2:])):
        return formats.json_records
    return formats.delimited


def _unreadable(path: Path, error: Exception, layout: Layout) -> UserError:
    if isinstance(error, UnicodeError) or "invalid UTF8" in str(error):
        return UserError(
            f'{path} is not {layout.encoding or "UTF-8"} text. Save it as "CSV UTF-8", or give a '
            'table dataset its `encoding`, such as "cp1252" for a file from Windows.'
        )
    if isinstance(error, CalamineError | BadZipFile):
        return UserError(f"{path} is an archive, or a damaged workbook: {one_line(error)}")
    return UserError(f"{path} cannot be read as a table: {one_line(error)}")


def _without_filler(chunk: pd.DataFrame) -> pd.DataFrame:
    """Drop empty rows, the header where joined files repeat it, and a closing row of totals."""
    for filler in ([""] * chunk.shape[1], chunk.columns):
        alike = chunk.index
        for (_, cells), text in zip(chunk.items(), filler, strict=True):
            alike = alike[(cells[alike].str.strip().str.lstrip("\ufeff") == text).to_numpy(bool)]
            if alike.empty:
                break
        chunk = chunk.drop(index=alike) if len(alike) else chunk
    if len(chunk) > 2 and re.fullmatch(_TOTALS, " ".join(chunk.iloc[-1]), re.IGNORECASE):
        first = chunk.iloc[:, [bool(cell.strip()) for cell in chunk.iloc[-1]].index(True)]
        return chunk[:-1] if (first == first.iloc[-1]).sum() == 1 else chunk
    return chunk


def _refuse_swallowed_rows(chunk: pd.DataFrame, path: Path, width: int) -> None:
    """A TSV file is often written without quoting, and a stray quote then runs on to the next."""
    for _, column in chunk.items():
        cells = column[column.str.contains("\t", regex=False)]
        if len(joined := cells[cells.str.count("\t") == (width - 1) * cells.str.count("\n")]):
            raise cell_error(
                path,
                joined,
                "starts with a quote, which takes in the rows that follow. "
                "Save the table as CSV, or with its quotes doubled inside quoted cells.",
            )
