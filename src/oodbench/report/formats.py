"""One table, written as text, CSV, JSON, Markdown or LaTeX. A user's text stays text in each."""

import csv
import io
import json
import math
import re
from collections.abc import Callable, Collection, Iterator, Sequence
from decimal import Decimal
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from rich.cells import cell_len

from oodbench.report.latex import latex
from oodbench.util.errors import UserError, suggest

DATA_FORMATS = ("csv", "json")

_NUMERIC = re.compile(r"[-+−±\d.,%e()\[\] ]*(?:± >100)?|–|<[\d. ]+")
# What a spreadsheet would run. A signed number, such as the domain "-90%", is left as it is.
_FORMULA = re.compile(r"\s*(?:[=@]|[-+](?![\d.]*(?:e[-+]?\d+)?%?$))")
_CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f]")
_MARKDOWN = re.compile(r"[\\`*_\[\]<>|$~&#]")


class Emphasis(NamedTuple):
    """What Markdown and LaTeX add to a table."""

    bold: Collection[tuple[int, int]] = ()  # row and column
    caption: str = ""


def render(
    frame: pd.DataFrame,
    format: str,
    title: str = "",
    notes: Sequence[str] = (),
    emphasis: Emphasis | None = None,
) -> str:
    """Return the table, without its index and without a final newline.

    CSV and JSON are pure data at full precision: they leave out the title and the notes.
    """
    if format not in _WRITERS:
        raise UserError(f'There is no format "{format}". {suggest(format, _WRITERS)}')
    return _WRITERS[format](frame, title, notes, emphasis or Emphasis()).rstrip("\n")


def paragraph(text: str, format: str) -> str:
    """Return a sentence to stand above a table. LaTeX has it as a comment."""
    if format == "markdown":
        return _escaped(text)
    return f"% {_shown(text)}" if format == "latex" else _shown(text)


def printable(text: str) -> str:
    """Return text on one line, with nothing that a terminal would act on."""
    return _CONTROL.sub(" ", text)


def csv_text(value: str) -> str:
    """Return text for a CSV file, so that a spreadsheet will not run it."""
    return f"'{value}" if _FORMULA.match(value) else value


def printed(frame: pd.DataFrame) -> tuple[list[list[str]], list[bool]]:
    """Return the header and the rows as one-line strings, and which columns hold figures."""
    rows = [[_shown(value) for value in row] for row in _rows(frame)]
    figures = [all(_NUMERIC.fullmatch(row[i]) for row in rows) for i in range(frame.shape[1])]
    return [[_shown(name) for name in frame.columns], *rows], figures


def _plain(value: Any) -> Any:
    """Return `value` in JSON's types. Whatever is missing or not finite becomes None."""
    if isinstance(value, np.generic | np.ndarray):
        value = value.tolist()
    if isinstance(value, float | Decimal):
        return float(value) if math.isfinite(value) else None
    if isinstance(value, str | int):
        return value
    if isinstance(value, dict):
        return {str(key): _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    return None if pd.isna(value) else str(value)


def _rows(
    frame: pd.DataFrame, write: Callable[[Any], Any] = lambda value: value
) -> Iterator[tuple]:
    """Yield rows in JSON's types. `write` converts every cell that is not a plain number."""

    def cells(column: pd.Series) -> Any:
        # Whole columns where possible: a plot's data can have a million rows.
        if isinstance(column.dtype, np.dtype) and column.dtype.kind in "fiu":
            return np.where(np.isfinite(column), column.to_numpy(object), None)
        if isinstance(column.dtype, pd.StringDtype):
            codes, texts = column.factorize()
            return np.array([*map(write, texts), None], object)[codes]
        return [write(_plain(value)) for value in column.tolist()]

    return zip(*(cells(column) for _, column in frame.items()), strict=True)


def _shown(value: Any) -> str:
    if value is None:
        return ""
    if isinstance(value, float):
        return f"{value:.6g}" if abs(value) < 1e5 or abs(value) >= 1e15 else f"{value:.0f}"
    return printable(value if isinstance(value, str) else json.dumps(value, ensure_ascii=False))


def _aligned(rows: list[list[str]], figures: list[bool]) -> list[list[str]]:
    widths = [max(3, *map(cell_len, column)) for column in zip(*rows, strict=True)]

    def pad(cell: str, width: int, right: bool) -> str:
        space = " " * (width - cell_len(cell))
        return space + cell if right else cell + space

    return [list(map(pad, row, widths, figures)) for row in rows]


def _blocks(*blocks: str) -> str:
    return "\n\n".join(block for block in blocks if block)


def _text(frame: pd.DataFrame, title: str, notes: Sequence[str], emphasis: Emphasis) -> str:
    header, *rows = _aligned(*printed(frame))
    rule = ["-" * cell_len(cell) for cell in header]
    table = "\n".join("  ".join(row).rstrip() for row in (header, rule, *rows))
    return _blocks(_shown(title), table, "\n".join(map(_shown, notes)))


def _escaped(text: str) -> str:
    return _MARKDOWN.sub(r"\\\g<0>", _shown(text))


def _markdown(frame: pd.DataFrame, title: str, notes: Sequence[str], emphasis: Emphasis) -> str:
    cells, figures = printed(frame)
    cells = [[_escaped(cell) for cell in row] for row in cells]
    for row, column in emphasis.bold:
        cells[row + 1][column] = f"**{cells[row + 1][column]}**"
    header, *rows = _aligned(cells, figures)
    rule = [
        "-" * (cell_len(cell) - 1) + (":" if right else "-")
        for cell, right in zip(header, figures, strict=True)
    ]
    table = "\n".join(f"| {' | '.join(row)} |" for row in (header, rule, *rows))
    return _blocks(title and f"**{_escaped(title)}**", table, *map(_escaped, notes))


def _latex(frame: pd.DataFrame, title: str, notes: Sequence[str], emphasis: Emphasis) -> str:
    return latex(*printed(frame), _shown(title), list(map(_shown, notes)), *emphasis)


def _csv(frame: pd.DataFrame, title: str, notes: Sequence[str], emphasis: Emphasis) -> str:
    def cell(value: Any) -> Any:
        if isinstance(value, str):
            return csv_text(value)
        return json.dumps(value) if isinstance(value, list | dict | bool) else value

    out = io.StringIO()
    writer = csv.writer(out, lineterminator="\n")
    writer.writerow(map(cell, frame.columns))
    writer.writerows(_rows(frame, cell))
    return out.getvalue()


def _json(frame: pd.DataFrame, title: str, notes: Sequence[str], emphasis: Emphasis) -> str:
    names = list(map(str, frame.columns))
    rows = (dict(zip(names, row, strict=True)) for row in _rows(frame))
    return "[" + ",\n ".join(json.dumps(row, ensure_ascii=False) for row in rows) + "]"


_WRITERS: dict[str, Callable[[pd.DataFrame, str, Sequence[str], Emphasis], str]] = {
    "text": _text,
    "csv": _csv,
    "json": _json,
    "markdown": _markdown,
    "latex": _latex,
}
