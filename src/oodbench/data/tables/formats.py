"""One function for each format of file, which yields its rows a chunk at a time.

A chunk is indexed by row number, and its columns have the names that the file gives them.
"""

import csv
import io
import json
import zipfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet
from python_calamine import CalamineWorkbook

from oodbench.data.tables.header import HEADER_WITHIN, Header, find_header
from oodbench.util.errors import UserError, suggest

TEXT = pd.StringDtype("pyarrow")

_SEPARATORS = "\t;|,"  # a comma comes last, as it may be a decimal mark
_CHUNK_ROWS = 1 << 15
_CHUNK_CHARACTERS = 1 << 22
_END = "\0end"
_LARGEST_WORKBOOK = 2_000_000_000  # bytes, unpacked; it is read whole


@dataclass(frozen=True)
class Layout:
    """What a file cannot say of itself."""

    columns: Sequence[str] = ()
    """The names of the columns, if there is no header."""
    sheet: str | None = None
    encoding: str | None = None
    """Default: UTF-8, or UTF-16 where the first bytes say so."""


Chunks = Iterator[pd.DataFrame]


def delimited(path: Path, required: Sequence[str], layout: Layout) -> Chunks:
    encoding, headers = _encoding(path, layout), {}
    with _open_text(path, encoding) as file:
        lines = list(islice(file, HEADER_WITHIN))
    csv.field_size_limit(2**31 - 1)  # under a wrong separator, a whole line is one cell
    for separator in _SEPARATORS:
        rows = list(csv.reader(lines, delimiter=separator))
        if header := find_header(rows, required, layout.columns):
            headers[separator] = header
    if not headers:
        raise UserError(f"{path} is empty.")
    separator = max(headers, key=lambda separator: headers[separator])
    header = headers[separator]
    # The header alone comes first, so that a wrong name is reported before the rows that it upsets.
    yield pd.DataFrame(columns=header.names, dtype=TEXT)
    for chunk in _blocks(path, encoding, separator, header):
        chunk.attrs["separator"] = separator
        yield chunk


def workbook(path: Path, required: Sequence[str], layout: Layout) -> Chunks:
    if zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive:
            if sum(part.file_size for part in archive.infolist()) > _LARGEST_WORKBOOK:
                raise UserError(f"{path} unpacks to over 2 GB. Save the table in it as CSV.")
    with path.open("rb") as file:
        book = CalamineWorkbook.from_filelike(file)
    if layout.sheet not in (None, *book.sheet_names):
        hint = suggest(str(layout.sheet), book.sheet_names)
        raise UserError(f'{path} has no sheet "{layout.sheet}". {hint}')
    sheets, headers, merges = {}, {}, path.suffix.lower() != ".ods"
    for name in [layout.sheet] if layout.sheet else book.sheet_names:
        sheets[name] = book.get_sheet_by_name(name, load_merged_cells=merges)
        top = sheets[name].to_python(skip_empty_area=False, nrows=HEADER_WITHIN)
        if header := find_header([list(map(_text, row)) for row in top], required, layout.columns):
            headers[name] = header
    if not headers:
        raise UserError(f"{path} is empty.")
    name = max(headers, key=lambda name: (headers[name].found, sheets[name].height))
    header = headers[name]
    alike = [other for other in headers if headers[other].found == len(set(required)) > 0]
    if len(alike) > 1:
        raise UserError(
            f'{path}: the sheets "{alike[0]}" and "{alike[1]}" both have these columns. '
            "Name one in `sheet`."
        )
    if header.width != len(header.names) and layout.columns:
        raise UserError(f"{path} has {header.width} columns, but `columns` has another number.")
    rows = sheets[name].to_python(skip_empty_area=False)
    for (first, column), (last, _) in sheets[name].merged_cell_ranges if merges else ():
        for row in rows[first + 1 : last + 1] if first >= header.row else ():
            row[column : column + 1] = rows[first][column : column + 1]  # it holds for each row
    for start in range(header.row, len(rows), _CHUNK_ROWS):
        cells = [list(map(_text, row)) for row in rows[start : start + _CHUNK_ROWS]]
        chunk = pd.DataFrame(cells, start + 1 + np.arange(len(cells)), header.names, TEXT)
        chunk.attrs["sheet"] = name
        yield chunk


def json_records(path: Path, required: Sequence[str], layout: Layout) -> Chunks:
    """Read an object on each line, or one list of objects. Numbers stay as they were written."""
    decode = json.JSONDecoder(parse_float=str, parse_int=str, parse_constant=str).decode

    def records(file: io.TextIOWrapper) -> Iterator[tuple[int, Any]]:
        for number, line in enumerate(file, start=1):
            try:
                if number == 1 and line.lstrip().startswith("["):
                    yield from enumerate(decode(line + file.read()), start=1)
                elif line.strip():
                    yield number, decode(line)
            except (json.JSONDecodeError, RecursionError) as error:
                raise UserError(f"{path}, row {number} is not JSON: {error}.") from None

    names: dict[str, None] = {}
    with _open_text(path, _encoding(path, layout)) as file:
        numbered = records(file)
        while rows := dict(islice(numbered, _CHUNK_ROWS)):
            for number, row in rows.items():
                if not isinstance(row, dict):
                    raise UserError(f'{path}, row {number} is not an object, such as {{"a": 1}}.')
                names |= dict.fromkeys(row)
            cells = {name: [_text(row.get(name)) for row in rows.values()] for name in names}
            yield pd.DataFrame(cells, list(rows), dtype=TEXT)


def parquet(path: Path, required: Sequence[str], layout: Layout) -> Chunks:
    start = 1
    with pyarrow.parquet.ParquetFile(path, pre_buffer=False) as file:
        names = [name for name in file.schema_arrow.names if not name.startswith("__index_level")]
        for batch in file.iter_batches(_CHUNK_ROWS, columns=names):
            chunk = batch.to_pandas(ignore_metadata=True)
            yield chunk.set_axis(pd.RangeIndex(start, start + len(chunk)))
            start += len(chunk)


def _encoding(path: Path, layout: Layout) -> str:
    with pa.input_stream(path) as stream:
        return layout.encoding or json.detect_encoding(stream.read(4))


def _open_text(path: Path, encoding: str) -> io.TextIOWrapper:
    """Arrow unpacks a file whose name ends in `.gz`, `.bz2` or `.zst`."""
    return io.TextIOWrapper(pa.input_stream(path), encoding, newline="")


def _blocks(path: Path, encoding: str, separator: str, header: Header) -> Chunks:
    """Cut the text between rows for Arrow, whose own streaming reader can abort Python at exit."""
    width, start, text = len(header.names), 1, ""
    with _open_text(path, encoding) as file:
        while more := file.read(max(_CHUNK_CHARACTERS, len(text))) + file.readline():
            lines, quotes = [text, more], text.count('"') + more.count('"')
            while quotes % 2 and len(lines) < _CHUNK_ROWS and (line := file.readline()):
                lines.append(line)
                quotes += line.count('"')
            text = "".join(lines)
            table, uneven = _parse(text, separator, width)
            count = len(table) + len(uneven)
            if not len(table) or table[0][-1].as_py() != _END:
                continue  # the cut fell within a quoted cell
            for row in uneven:
                number = start + row.number - 1
                if number > header.row and row.text.strip(f'{separator} \t"\x1a'):
                    raise UserError(
                        f"{path}, row {number}: {row.actual_columns} cells where there are {width} "
                        f'columns: "{row.text[:80]}". Complete or remove the row, and put quotes '
                        f"around any cell that holds {separator!r}."
                    )
            numbers = np.delete(start + np.arange(count), [row.number - 1 for row in uneven])
            chunk = table.to_pandas(types_mapper=lambda _: TEXT)
            yield chunk.set_axis(numbers).set_axis(header.names, axis=1)[:-1].loc[header.row + 1 :]
            start, text = start + count - 1, ""
    if text:
        raise UserError(
            f"{path}, row {start + count - 1}: a quote is never closed, and takes in the rows that "
            "follow. Close it, or remove it."
        )


def _parse(text: str, separator: str, width: int) -> tuple[pa.Table, list[pyarrow.csv.InvalidRow]]:
    """Return the rows of this width, and the others. A row of `_END` is added after them all."""
    uneven: list[pyarrow.csv.InvalidRow] = []

    def set_aside(row: pyarrow.csv.InvalidRow) -> str:
        uneven.append(row)
        return "skip"

    ending = "" if text.endswith(("\n", "\r")) else "\n"
    data = f"{text}{ending}{_END}{separator * (width - 1)}\n".encode()
    keys = [str(position) for position in range(width)]
    # A copy that Arrow owns, as its threads may let go of it while Python exits.
    buffer = pa.allocate_buffer(len(data))
    memoryview(buffer).cast("B")[:] = data
    table = pyarrow.csv.read_csv(
        pa.BufferReader(buffer),
        # Arrow numbers uneven rows only on one thread.
        pyarrow.csv.ReadOptions(column_names=keys, use_threads=False, block_size=len(data) + 1),
        pyarrow.csv.ParseOptions(
            delimiter=separator,
            newlines_in_values=True,
            ignore_empty_lines=False,
            invalid_row_handler=set_aside,
        ),
        pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(keys, pa.string())),
    )
    return table, uneven


def _text(cell: object) -> str:
    """Return a workbook's or a JSON record's cell as a CSV file would hold it."""
    if isinstance(cell, str):
        return cell
    if isinstance(cell, list | dict):
        return json.dumps(cell, ensure_ascii=False)
    return "" if cell is None else str(cell).removesuffix(".0")
