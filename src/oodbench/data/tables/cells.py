"""What a table's cells mean: missing values, numbers and dates. Errors name the cell."""

from collections.abc import Hashable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from oodbench.data.tables.formats import TEXT
from oodbench.util.errors import UserError

_MISSING = (
    *("", "?", ".", "-", "--", "–", "—", "na", "n/a", "n.a.", "<na>", "nan", "nat", "null", "\\n"),
    *("none", "missing", "unknown", "#n/a", "#div/0!", "#value!", "#null!", "#num!", "#ref!"),
)
_DECIMAL_COMMA = r"\s*[-+−]?(\d+,(\d{1,2}|\d{4,})|0,\d+)\s*%?"
_NUMBER = r"[-+]?(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][-+]?[0-9]+)?"
_OWED = r"^\((.*\d.*)\)$|^(.*\d)-$"  # as accounts write a negative amount
_CURRENCY = "^([-+]?)[$€£¥][ \u00a0]?|[ \u00a0]?[$€£¥]$"
_MONTH = r"(?i:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\.?"
_YEAR_FIRST = r"\d{4}([-/.]\d\d?[-/.]\d\d?|-(0[1-9]|1[0-2]))"
_YEAR_LAST = r"(\d\d?)[-/.](\d\d?)[-/.](?:\d{4}|\d\d)"
_NAMED_MONTH = rf"(\d\d?[- ]?{_MONTH}[- ]?|{_MONTH} (\d\d?, ?)?)\d\d(\d\d)?"
DATE = rf"({_YEAR_FIRST}|{_YEAR_LAST}|{_NAMED_MONTH})([T ,]+\d\d?:\d\d.*)?"


def as_text(column: pd.Series, path: Path) -> pd.Series:
    """Return the cells as text. A null in a Parquet file is empty text."""
    if column.dtype == object and pd.api.types.infer_dtype(column) in ("mixed", "bytes"):
        raise UserError(
            f'{path}: column "{column.name}" holds lists, records or bytes. '
            "Give each value a column, and each image a path."
        )
    return column if column.dtype == TEXT and not column.hasnans else column.astype(TEXT).fillna("")


def is_missing(cells: pd.Series) -> NDArray[np.bool_]:
    """Tell which texts are empty, or a usual way to say that there is no value."""
    # By Arrow itself, as pandas' overhead is most of the time in a table of many columns.
    texts = pc.utf8_lower(pc.utf8_trim_whitespace(pa.array(cells, pa.large_string())))
    return np.array(pc.is_in(texts, pa.array(_MISSING, pa.large_string())))


def has_decimal_commas(frame: pd.DataFrame) -> bool:
    cells = pd.concat([cells for _, cells in frame[:1000].items()], ignore_index=True)
    return bool(cells.str.fullmatch(_DECIMAL_COMMA).any())


def to_numbers(
    column: pd.Series, path: Path, *, allow_missing: bool = False, thousands: bool = True
) -> NDArray[np.float64]:
    """Return a column of `read_table` as finite numbers, or raise naming the row and the value.

    "12.5%" is 0.125. The decimal mark, point or comma, is the one that reads the whole column.
    A column in which "1,234" could be either is refused, unless the caller knows that it holds no
    `thousands`. With `allow_missing`, empty cells, "NA" and the like become NaN.
    """
    if pd.api.types.is_numeric_dtype(column):
        numbers = column.to_numpy(np.float64, na_value=np.nan)
    else:
        cells = as_text(column, path)
        if thousands:
            _refuse_thousands_points(cells, path, column.attrs)
        numbers = _parse(cells, path, thousands)
    if np.isfinite(numbers).all():
        return numbers
    bad = column[~np.isfinite(numbers)]
    if allow_missing:
        bad = bad[~is_missing(as_text(bad, path))]
    if len(bad) == len(column) > 1:
        raise cell_error(
            path, bad, "is not a number. Encode the column as numbers, or leave it out."
        )
    if len(bad):
        raise cell_error(path, bad, "is not a finite number. Correct it or remove the row.")
    return numbers


def to_days(column: pd.Series, path: Path, day_first: bool | None = None) -> NDArray[np.float64]:
    """Return dates and times as days since 1970 in UTC, and NaN where they are missing.

    `day_first` settles "01/02/2024" in a column where no other cell does.
    """
    cells = as_text(column, path).str.strip()
    codes, distinct = pd.factorize(cells.mask(is_missing(cells), ""))
    texts = pd.Series(distinct)
    texts = texts.where(texts.str.fullmatch(DATE))
    times = pd.to_datetime(texts, format="ISO8601", utc=True, errors="coerce")
    days = _days(times)
    if (others := times.isna() & texts.notna()).any():
        day_first = puts_day_first(cells, path, day_first)
        days[others] = _days(
            pd.to_datetime(
                texts[others], format="mixed", dayfirst=bool(day_first), utc=True, errors="coerce"
            )
        )
    if (bad := np.isnan(days[codes]) & (distinct != "")[codes]).any():
        raise cell_error(path, cells[np.asarray(bad, bool)], "is not a date, such as 2024-01-31.")
    return days[codes]


def puts_day_first(cells: pd.Series, path: Path, otherwise: bool | None) -> bool | None:
    """Tell the order of dates such as "31/01/2024" from the cells, or else return `otherwise`."""
    dates = cells[cells.str.match(rf"\s*{_YEAR_LAST}")].drop_duplicates()
    parts = dates.str.extract(rf"^\s*{_YEAR_LAST}(?:\D|$)").dropna().astype(int)
    day, month = parts[0] > 12, parts[1] > 12
    if day.any() and month.any():
        rarer = parts.index[min(day, month, key=sum)]
        raise cell_error(path, dates[rarer], "has its day and month in another order than others.")
    if day.any() or month.any():
        return bool(day.any())
    if otherwise is None and len(open := parts.index[parts[0] != parts[1]]):
        if dates[open].str.match(r"\s*\d+\.").all():  # no one writes the month first with points
            return True
        raise cell_error(
            path, dates[open], "may have its day or its month first. Set day_first = true or false."
        )
    return otherwise


def cell_error(path: Path, cells: pd.Series, complaint: str) -> UserError:
    """Return an error that names the row, the column and the value of the first of `cells`."""
    more = f" ({len(cells) - 1:,} more like it)" if len(cells) > 1 else ""
    place = f'{path}, row {cells.index[0]}, column "{cells.name}"{more}'
    return UserError(f'{place}: "{str(cells.iloc[0])[:80]}" {complaint}')


def _days(times: pd.Series) -> NDArray[np.float64]:
    return (times.dt.tz_convert(None).to_numpy("datetime64[us]") - np.datetime64(0, "D")) / (
        np.timedelta64(1, "D")
    )


def _refuse_thousands_points(cells: pd.Series, path: Path, file: Mapping[Hashable, Any]) -> None:
    """Where commas may be the decimal mark, "1.510" beside "750" is likely a whole number."""
    if not file.get("decimal_commas") and file.get("separator") != ";":
        return
    text = cells.str.strip()
    grouped = text.str.fullmatch(r"[-+−]?[1-9]\d{0,2}\.\d{3}")
    whole = text.str.fullmatch(r"[-+−]?\d{1,3}")
    could_be = grouped.any() and (grouped | whole | is_missing(text)).all()
    if could_be and (file.get("decimal_commas") or whole.any()):
        raise cell_error(
            path,
            cells[grouped],
            "has either a decimal point or a thousands separator. Save the table without "
            "separators, with commas between cells and with decimal points.",
        )


def _parse(cells: pd.Series, path: Path, thousands: bool) -> NDArray[np.float64]:
    with suppress(pa.ArrowInvalid):
        return _plain(cells)
    text = cells.str.strip().mask(is_missing(cells))
    with suppress(pa.ArrowInvalid):
        return _plain(text)
    text = text.fillna("").str.replace("−", "-").str.replace(_OWED, r"-\1\2", regex=True)
    text = text.str.replace(_CURRENCY, r"\1", regex=True)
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
    return _plain(text.where(text.str.fullmatch(_NUMBER)))


def _plain(text: pd.Series) -> NDArray[np.float64]:
    return np.array(pa.array(text).cast(pa.float64()))
