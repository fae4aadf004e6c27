"""What an input column holds, and its cells as the numbers that a network is given."""

import os
import re
import unicodedata
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import numpy as np
import pandas as pd
import pyarrow as pa
from numpy.typing import NDArray

from oodbench.api import UserError
from oodbench.api.images import ALL_EXTENSIONS
from oodbench.api.tables import (
    DATE,
    as_text,
    cell_error,
    is_missing,
    puts_day_first,
    to_days,
    to_numbers,
)
from oodbench.builtin.datasets.table.settings import TableSettings, listed
from oodbench.builtin.datasets.table.sheets import Sheets

Kind = Literal["number", "boolean", "date", "category", "text", "image"]

TRUTH = {"true": 1.0, "yes": 1.0, "1": 1.0, "false": 0.0, "no": 0.0, "0": 0.0}
UNSEEN = -1

_DIGITS = "(?:\\d{1,3}(?:[ ,.'’\u00a0\u202f]\\d{3})+|\\d+)(?:[.,]\\d*)?|[.,]\\d+"
_NUMBER = f"[-+−(]?[$€£¥]? ?-?(?:{_DIGITS})(?:[eE][-+]?\\d+)?[ \u00a0]?[-%$€£¥)]?"
_WORD = "[^\\s\u0e00-\u0e7f\u3040-\u9fff]+|[\u0e00-\u0e7f\u3040-\u9fff]{1,2}"
_ALSO_NAMES = ("none", "unknown", "missing", "-", "--")
_FEW = 20  # distinct values


@dataclass(frozen=True)
class Column:
    """All that is needed to read a column, in this file or a new one."""

    name: str
    kind: Kind
    categories: Sequence[str] = ()
    """A category is given to the network as its position here."""
    unit: str = ""
    """What follows each number, such as "kg"."""
    day_first: bool | None = None

    def read(self, sheets: Sheets) -> NDArray[np.float64]:
        """Return [rows], with NaN where a cell has no value. Dates are days since 1970."""
        if self.kind == "category":
            return self._positions(sheets.text(self.name))
        if self.kind == "date":
            return sheets.read(self.name, lambda cells, path: to_days(cells, path, self.day_first))
        return sheets.read(self.name, self._truths if self.kind == "boolean" else self._numbers)

    def _positions(self, cells: pd.Series) -> NDArray[np.float64]:
        codes, names = pd.factorize(cells)
        known = {_folded(name): position for position, name in enumerate(self.categories)}
        exact = {name: position for position, name in enumerate(self.categories)}
        found = np.array([exact.get(n, known.get(_folded(n), UNSEEN)) for n in names], float)
        return np.where(is_nameless(pd.Series(names)) & (found == UNSEEN), np.nan, found)[codes]

    def _truths(self, column: pd.Series, path: Path) -> NDArray[np.float64]:
        cells = as_text(column, path).str.strip().str.lower().str.removesuffix(".0")
        values = cells.map(TRUTH).to_numpy(float, na_value=np.nan)
        if (odd := np.isnan(values) & ~is_missing(cells)).any():
            raise cell_error(path, column[odd], f"is not true or false. {self._advice()}")
        return values

    def _numbers(self, column: pd.Series, path: Path) -> NDArray[np.float64]:
        if self.unit:
            column = as_text(column, path).str.strip().str.removesuffix(self.unit)
        try:
            return read_numbers(column, path)
        except UserError as error:
            raise UserError(f"{error} {self._advice()}") from None

    def _advice(self) -> str:
        return f'If it means no value, add it to `missing`; or add "{self.name}" to `categories`.'


def read_numbers(column: pd.Series, path: Path) -> NDArray[np.float64]:
    numbers = to_numbers(column, path, allow_missing=True)
    if (huge := np.abs(numbers) > np.finfo(np.float32).max).any():
        raise cell_error(path, column[huge], "is too large to compute with.")
    return numbers


def read_matrix(sheets: Sheets, columns: Sequence[Column]) -> NDArray[np.float32]:
    """Return [rows, columns]."""
    matrix = np.empty((len(sheets), len(columns)), np.float32)
    for position, column in enumerate(columns):
        matrix[:, position] = column.read(sheets)
    return matrix


def read_paths(sheets: Sheets, name: str) -> NDArray:
    """Return file names, with those written on Windows in this system's form."""
    cells = sheets.text(name)
    if (empty := cells == "").any():
        raise sheets.error(name, empty, "is empty. Name an image, or remove the row.")
    return cells.str.replace("\\", "/").to_numpy(object)


def describe(sheets: Sheets, name: str, kind: Kind, table: TableSettings) -> Column:
    """Return a column of this kind, with what its cells say of how they are written."""
    if kind == "category":
        names = pd.Series(sheets.text(name).unique())
        names = names[names != "" if table.exact_names else ~is_nameless(names)].sort_values()
        if not table.exact_names:
            names = names[~names.map(_folded).duplicated()]
        return Column(name, kind, tuple(names))
    if kind == "date":
        said = sheets.read(name, lambda c, p: np.array([_day_first(c, p, table.day_first)]))
        return Column(name, kind, day_first=next((s for s in said.tolist() if s is not None), None))
    return Column(name, kind, unit=_unit(sheets.values(name)) if kind == "number" else "")


def guess_kind(sheets: Sheets, name: str, table: TableSettings) -> Kind:
    """A few stray cells among numbers or dates are mistakes to be named, and change no kind."""
    cells = sheets.values(name)
    if name in listed(table.categories) or cells.empty:
        return "category"
    numeric = looks_numeric(cells)
    if numeric.all():
        return "number"
    if cells.str.lower().isin(TRUTH).all():
        return "boolean"
    if cells.str.fullmatch(DATE).mean() > 0.5:
        return "date"
    if numeric.mean() > 0.5:
        strays = cells[~numeric]
        # Levels such as 0, 1, 2 and "3+", or codes such as 250.1 and "V57".
        levels = cells.nunique() <= _FEW and len(strays) >= 5
        codes = strays[strays.str.match("[A-Za-z].*\\d")].nunique() >= 5
        return "category" if levels or codes else "number"
    # A file of another type is then refused, and its name never taken for a text to learn from.
    is_file = os.path.isfile(table.image_root() / cells.iloc[0])  # noqa: PTH113 (any text must do)
    if is_file or cells.str.lower().str.endswith(ALL_EXTENSIONS).mean() > 0.5:
        return "image"
    if _unit(cells):
        return "number"
    return "text" if words(cells) >= 3 and cells.nunique() > len(cells) / 2 > 5 else "category"


def looks_numeric(cells: pd.Series) -> pd.Series:
    with suppress(pa.ArrowInvalid):  # the pattern takes a millisecond to compile, at every call
        if np.isfinite(pa.array(cells).cast(pa.float64())).all():
            return pd.Series(True, cells.index)
    return cells.str.fullmatch(_NUMBER)


def words(cells: pd.Series) -> float:
    """Return the mean length in words. In scripts without spaces, two characters count as one."""
    return float(cells[:1000].str.count(_WORD).mean()) if len(cells) else 0.0


def is_nameless(cells: pd.Series) -> NDArray[np.bool_]:
    """Tell which cells have no value, where a word such as "none" may well be a name."""
    return is_missing(cells) & ~cells.str.lower().isin(_ALSO_NAMES).to_numpy(bool)


def _day_first(column: pd.Series, path: Path, stated: bool | None) -> bool | None:
    return puts_day_first(as_text(column, path), path, stated)


def _unit(cells: pd.Series) -> str:
    """Return the word that follows every number, in a column with too many to be categories."""
    if cells.empty or re.fullmatch(_NUMBER, cells.iloc[0], re.ASCII) or cells.nunique() <= _FEW:
        return ""
    units = cells.str.replace(f"^-?(?:{_DIGITS}) ?", "", regex=True)
    alike = units.nunique() == 1 and units.iloc[0] != cells.iloc[0]
    return units.iloc[0] if alike and not units.iloc[0].startswith(("-", "_", ":")) else ""


def _folded(name: str) -> str:
    return " ".join(unicodedata.normalize("NFC", name).casefold().split())
