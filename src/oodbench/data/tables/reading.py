"""Reading CSV, TSV and Parquet files as people save them."""

import csv
import json
import unicodedata
from collections import Counter
from collections.abc import Hashable, Iterable, Mapping, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
from numpy.typing import NDArray

from oodbench.util.errors import UserError, suggest

_SEPARATORS = ",\t;|"
_HEADER_WITHIN = 50  # rows
_ABSENT = ("", "na", "n/a", "#n/a", "nan", "null", "none", "-", "–", "—")
_DECIMAL_COMMA = r"^\s*[-+−]?(\d+,(\d{1,2}|\d{4,})|0,\d+)\s*%?$"
_NUMBER = r"[-+]?(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][-+]?[0-9]+)?"


def read_table(path: Path, required_columns: Sequence[str] = ()) -> pd.DataFrame:
    """Return a file's table, indexed by row number as a spreadsheet shows it.

    The header is the first row that holds every required column, in any letter case; those
    columns come back spelt as they were asked for. Each cell of a text file is the text as written
    ("NA" and "" included), and Parquet columns keep their types. Empty rows are dropped.
    """
    if not path.is_file():
        raise UserError(f"{path} is not a file. Name a CSV, TSV or Parquet file.")
    with path.open("rb") as file:
        start = file.read(4)
    if start in (b"PK\x03\x04", b"\xd0\xcf\x11\xe0") or start.startswith(b"\x1f\x8b"):
        raise UserError(f"{path} is a workbook or an archive. Save the table in it as CSV.")
    try:
        if start == b"PAR1":
            frame = pd.read_parquet(path)
            frame = frame.reset_index(drop=frame.index.names == [None]).rename(columns=str)
            frame.index += 1
        else:
            frame = _read_text(path, json.detect_encoding(start), required_columns)
    except (UnicodeError, csv.Error, pa.ArrowException) as error:
        if isinstance(error, UnicodeError) or "invalid UTF8" in str(error):
            raise UserError(f'{path} is not UTF-8 text. Save it as "CSV UTF-8".') from error
        raise UserError(f"{path} cannot be read as a table: {error}") from error
    frame = frame.rename(
        columns={_require(path, frame.columns, name): name for name in required_columns}
    )
    if frame.empty:
        raise UserError(f"{path} has a header but no rows.")
    return frame


def find_column(columns: Iterable[str], name: str) -> str | None:
    """Return the column called `name`, or else the only one that differs in case or spacing."""
    columns = list(columns)
    near = [name] if name in columns else [c for c in columns if _folded(c) == _folded(name)]
    return near[0] if len(near) == 1 else None


def to_numbers(
    column: pd.Series, path: Path, *, allow_missing: bool = False, thousands: bool = True
) -> NDArray[np.float64]:
    """Return a column of `read_table` as finite numbers, or raise naming the row and the value.

    "12.5%" is 0.125. The decimal mark, point or comma, is the one that reads the whole column.
    A column in which "1,234" could be either is refused, unless the caller knows that it holds no
    `thousands`. With `allow_missing`, empty cells and "NA" become NaN.
    """
    if pd.api.types.is_numeric_dtype(column):
        numbers = column.to_numpy(np.float64, na_value=np.nan)
    else:
        cells = column.astype("string[pyarrow]").fillna("")
        if thousands:
            _refuse_thousands_points(cells, path, column.attrs)
        numbers = _parse(cells, path, thousands)
    bad = column[~np.isfinite(numbers)]
    if allow_missing:
        bad = bad[bad.notna() & ~bad.astype(str).str.strip().str.lower().isin(_ABSENT)]
    if len(bad) == len(column) > 1:
        raise cell_error(
            path, bad, "is not a number. Encode the column as numbers, or leave it out."
        )
    if len(bad):
        raise cell_error(path, bad, "is not a finite number. Correct it or remove the row.")
    return numbers


def cell_error(path: Path, cells: pd.Series, complaint: str) -> UserError:
    """Return an error that names the row, the column and the value of the first of `cells`."""
    more = f" ({len(cells) - 1:,} more like it)" if len(cells) > 1 else ""
    place = f'{path}, row {cells.index[0]}, column "{cells.name}"{more}'
    return UserError(f'{place}: "{str(cells.iloc[0])[:80]}" {complaint}')


def _refuse_thousands_points(cells: pd.Series, path: Path, file: Mapping[Hashable, Any]) -> None:
    """Where commas may be the decimal mark, "1.510" beside "750" is likely a whole number."""
    if not file.get("decimal_commas") and file.get("separator") != ";":
        return
    text = cells.str.strip()
    grouped = text.str.fullmatch(r"[-+−]?[1-9]\d{0,2}\.\d{3}")
    whole = text.str.fullmatch(r"[-+−]?\d{1,3}")
    could_be = grouped.any() and (grouped | whole | (text == "")).all()
    if could_be and (file.get("decimal_commas") or whole.any()):
        raise cell_error(
            path,
            cells[grouped],
            "has either a decimal point or a thousands separator. Save the table without "
            "separators, with commas between cells and with decimal points.",
        )


def _parse(cells: pd.Series, path: Path, thousands: bool) -> NDArray[np.float64]:
    try:
        return pa.array(cells).cast(pa.float64()).to_numpy(zero_copy_only=False, writable=True)
    except pa.ArrowInvalid:
        pass  # not plain numbers throughout
    text = cells.str.strip().str.replace("−", "-")
    percent = text.str.endswith("%").to_numpy(bool)
    text = text.str.removesuffix("%").str.rstrip()
    point, comma = _with_mark(text, ".", ",", thousands), _with_mark(text, ",", ".", thousands)
    by_point, by_comma = np.isfinite(point), np.isfinite(comma)
    if (by_point == by_comma).all() and (differ := by_point & (point != comma)).any():
        # Either mark reads every cell. "1.234" is taken as programs write it; "1,234" is open.
        commas = cells[differ & text.str.contains(",", regex=False).to_numpy(bool)]
        if len(commas):
            raise cell_error(
                path,
                commas,
                "has either a decimal comma or a thousands separator. "
                "Save the column with decimal points and without separators.",
            )
    numbers = comma if by_comma.sum() > by_point.sum() else point
    if percent.any() and (bare := ~percent & np.isfinite(numbers) & (numbers != 0)).any():
        raise cell_error(
            path, cells[bare], "has no % sign, though other rows do. Write them all one way."
        )
    return np.where(percent, numbers / 100, numbers)


def _with_mark(text: pd.Series, mark: str, other: str, thousands: bool) -> NDArray[np.float64]:
    """Read `text` with `mark` as its decimal mark. What cannot be read so is NaN."""
    if thousands:
        separator = f"[{other} \u00a0\u202f'’]"
        grouped = text.str.fullmatch(rf"[-+]?[1-9]\d{{0,2}}(?:{separator}\d{{3}})+(?:[{mark}]\d*)?")
        text = text.mask(grouped, text.str.replace(separator, "", regex=True))
    text = text.mask(text.str.contains(other, regex=False), "").str.replace(mark, ".")
    numbers = pa.array(text.where(text.str.fullmatch(_NUMBER))).cast(pa.float64())
    return numbers.to_numpy(zero_copy_only=False)


def _folded(name: str) -> str:
    return "_".join(
        unicodedata.normalize("NFKC", name).casefold().replace("_", " ").replace("-", " ").split()
    )


def _require(path: Path, columns: Sequence[str], name: str) -> str:
    found = find_column(columns, name)
    if found is None:
        raise UserError(f'{path} has no column "{name}". {suggest(name, filter(None, columns))}')
    return found


def _find_header(path: Path, encoding: str, required: Sequence[str]) -> tuple[str, int, list[str]]:
    """Return the separator, the number of the header's row, and its cells."""
    wanted = {_folded(name) for name in required}
    candidates = []
    for separator in _SEPARATORS:
        with path.open(encoding=encoding, newline="") as file:
            # Cut short, as the csv module refuses very long cells.
            lines = [line[:100_000] for line in islice(file, _HEADER_WITHIN)]
        for number, row in enumerate(csv.reader(lines, delimiter=separator), start=1):
            names = [cell.strip() for cell in row]
            found = len(wanted & set(map(_folded, names)))
            width = sum(map(bool, names))
            rank = (found, found > 0 or width > 1, width > 0, -number, width)
            candidates.append((rank, (separator, number, names)))
    if not any(any(names) for _, (_, _, names) in candidates):
        raise UserError(f"{path} is empty.")
    return max(candidates, key=lambda candidate: candidate[0])[1]


def _read_text(path: Path, encoding: str, required: Sequence[str]) -> pd.DataFrame:
    separator, header, names = _find_header(path, encoding, required)
    for name in required:
        _require(path, names, name)
    if twice := [name for name, count in Counter(names).items() if name and count > 1]:
        raise UserError(f'{path} has two columns called "{twice[0]}". Rename one.')
    uneven: list[pyarrow.csv.InvalidRow] = []

    def set_aside(row: pyarrow.csv.InvalidRow) -> str:
        uneven.append(row)
        return "skip"

    keys = [str(position) for position in range(len(names))]
    table = pyarrow.csv.read_csv(
        pa.input_stream(path, compression=None),
        # Arrow skips a UTF-8 byte-order mark itself, and numbers bad rows only on one thread.
        pyarrow.csv.ReadOptions(
            column_names=keys,
            encoding=encoding.removesuffix("-sig"),
            use_threads=False,
            block_size=1 << 24,
        ),
        pyarrow.csv.ParseOptions(
            delimiter=separator,
            newlines_in_values=True,
            ignore_empty_lines=False,
            invalid_row_handler=set_aside,
        ),
        pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(keys, pa.string())),
    )
    for row in uneven:
        if row.number > header and row.text.strip(f'{separator} \t"\x1a'):
            raise UserError(
                f"{path}, row {row.number}: {row.actual_columns} cells where the header has "
                f'{len(names)}: "{row.text[:80]}". Complete or remove the row, and put quotes '
                f"around any cell that holds {separator!r}."
            )
    frame = table.to_pandas()
    numbers = np.arange(1, len(frame) + len(uneven) + 1)
    frame.index = pd.Index(np.delete(numbers, [row.number - 1 for row in uneven]))
    frame = frame.loc[header + 1 :]
    for filler in ([""] * len(names), names):  # empty rows; the header again, in joined files
        alike = frame
        for key, text in zip(keys, filler, strict=True):
            alike = alike[alike[key].str.strip().str.lstrip("\ufeff") == text]
        frame = frame.drop(index=alike.index) if len(alike) else frame
    named = {key: name for key, name in zip(keys, names, strict=True) if name}
    frame = frame[list(named)].rename(columns=named)
    if separator == "\t":
        _refuse_swallowed_rows(frame, path, len(names))
    commas = (pc.match_substring_regex(cells[:1000], _DECIMAL_COMMA) for cells in table.columns)
    frame.attrs = {"separator": separator, "decimal_commas": any(pc.any(c).as_py() for c in commas)}
    return frame


def _refuse_swallowed_rows(frame: pd.DataFrame, path: Path, width: int) -> None:
    """A TSV file is often written without quoting, and a stray quote then runs on to the next."""
    for _, column in frame.items():
        cells = column[column.str.contains("\t", regex=False)]
        if len(joined := cells[cells.str.count("\t") == (width - 1) * cells.str.count("\n")]):
            raise cell_error(
                path,
                joined,
                "starts with a quote, which takes in the rows that follow. "
                "Save the table as CSV, or with its quotes doubled inside quoted cells.",
            )
