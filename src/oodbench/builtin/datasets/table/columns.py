"""What a table's columns hold: names, numbers, texts or the paths of images."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from oodbench.api import UserError
from oodbench.builtin.datasets.image_folder import ImageFolder
from oodbench.data.tables.reading import cell_error, to_numbers
from oodbench.util.errors import respelling

Kind = Literal["images", "text", "numbers"]
Problem = Literal["classification", "regression"]

_LOOKS_NUMERIC = r"[-+−(]?[$€£]?\s*[\d.,'’\s]*\d[.,]?(?:[eE][-+]?\d+)?\s*[%$€£)]?"
_WHOLE = r"-?(?:0|[1-9]\d*)(?:[.,]0{1,2})?"
_TRUTH = {"true": "1", "false": "0"}
_FEW_CLASSES = 20
_ALL_COMBINATIONS_UP_TO = 64


@dataclass(frozen=True, eq=False)
class Labels:
    """A column of names, such as classes or domains."""

    names: tuple[str, ...]
    """Whole numbers in their own order, and anything else in that of strings."""
    codes: NDArray
    """[rows]: positions in `names`."""


def as_text(column: pd.Series, path: Path) -> pd.Series:
    """Return the cells as text. A null in a Parquet file is empty text."""
    if column.dtype == object and pd.api.types.infer_dtype(column) in ("mixed", "bytes"):
        raise UserError(
            f'{path}: column "{column.name}" holds lists, records or bytes. '
            "Give each number a column, and each image a path."
        )
    return column.astype("string[pyarrow]").fillna("")


def read_labels(column: pd.Series, path: Path, exact: bool) -> Labels:
    """Unless names are `exact`, refuse two that look like spellings of one."""
    cells = _filled(column, path).str.normalize("NFC")
    whole = bool(cells.str.fullmatch(_WHOLE).all())
    if whole:  # "2019.0" is how pandas saves 2019
        cells = cells.str.replace(r"[.,]0+$", "", regex=True)
    if not exact:
        _refuse_respellings(cells, path)
    names = sorted(cells.unique(), key=int if whole else str)
    return Labels(tuple(names), pd.Index(names).get_indexer(cells))


def read_groups(frame: pd.DataFrame, columns: Sequence[str], path: Path, exact: bool) -> Labels:
    """Return the columns' combinations: all if they are few, so that one with no rows is seen."""
    parts = [read_labels(frame[column], path, exact) for column in columns]
    rows = pd.MultiIndex.from_arrays([part.codes for part in parts])
    sizes = [len(part.names) for part in parts]
    few = np.prod(sizes, dtype=float) <= _ALL_COMBINATIONS_UP_TO
    groups = pd.MultiIndex.from_product(map(range, sizes)) if few else rows.unique().sort_values()
    names = tuple(
        ",".join(f"{c}={part.names[i]}" for c, part, i in zip(columns, parts, codes, strict=True))
        for codes in groups
    )
    return Labels(names, groups.get_indexer(rows))


def read_numbers(column: pd.Series, path: Path) -> NDArray[np.float32]:
    if not pd.api.types.is_numeric_dtype(column):
        column = as_text(column, path)
        if (truth := column.str.strip().str.lower()).isin(_TRUTH).all():
            column = truth.map(_TRUTH)
    numbers = to_numbers(column, path)
    if (huge := np.abs(numbers) > np.finfo(np.float32).max).any():
        raise cell_error(path, column[huge], "is too large to compute with.")
    return numbers.astype(np.float32)


def read_paths(column: pd.Series, path: Path) -> NDArray:
    """Return file names, with those written on Windows in this system's form."""
    return _filled(column, path).str.replace("\\", "/").to_numpy(object)


def guess_kind(frame: pd.DataFrame, inputs: Sequence[str], path: Path, root: Path) -> Kind:
    if len(inputs) > 1:
        return "numbers"
    cells = as_text(frame[inputs[0]], path).str.strip()
    cells = cells[cells != ""]
    if cells.empty:
        raise UserError(f'{path}: column "{inputs[0]}" is empty. Name another in `inputs`.')
    # A file of another type is then refused, and its name never taken for a text to learn from.
    first_is_file = os.path.isfile(root / cells.iloc[0])  # noqa: PTH113 (any text must do)
    if first_is_file or cells.str.lower().str.endswith(ImageFolder.extensions).mean() > 0.5:
        return "images"
    return "numbers" if _mostly_numbers(cells) else "text"


def guess_problem(column: pd.Series, path: Path) -> Problem:
    if not _mostly_numbers(cells := _filled(column, path)):
        if (kinds := cells.nunique()) > max(_FEW_CLASSES, len(cells) / 3):
            raise UserError(
                f'{path}: column "{column.name}" has {kinds:,} values in {len(cells):,} rows, such '
                f'as "{cells.iloc[0][:80]}". If they are amounts, write them as plain numbers. '
                'If they are classes, set problem = "classification".'
            )
        return "classification"
    advice = 'Set problem = "classification" or "regression".'
    try:
        values = np.unique(to_numbers(column, path))
    except UserError as error:
        raise UserError(f"{error} If these are the names of classes: {advice}") from None
    if (values % 1).any():
        return "regression"
    if len(values) <= _FEW_CLASSES:
        return "classification"
    if values[0] in (0, 1) and values[-1] - values[0] == len(values) - 1:
        raise UserError(
            f'{path}: column "{column.name}" holds every whole number from {values[0]:g} to '
            f"{values[-1]:g}, which may be classes or amounts. {advice}"
        )
    return "regression"


def _filled(column: pd.Series, path: Path) -> pd.Series:
    cells = as_text(column, path).str.strip()
    if (empty := cells == "").any():
        raise cell_error(path, cells[empty], "is empty. Fill it in or remove the row.")
    return cells


def _refuse_respellings(cells: pd.Series, path: Path) -> None:
    """Taken apart, "North" could be held out while "NORTH" is trained on."""
    if pair := respelling(cells.value_counts().index):
        complaint = f'looks like "{pair[1]}". Spell them alike, or else set exact_names = true.'
        raise cell_error(path, cells[cells == pair[0]], complaint)


def _mostly_numbers(cells: pd.Series) -> bool:
    """A few stray cells among numbers are mistakes to be named, and do not make a column text."""
    return bool(
        cells.str.replace(r"[\xa0\x{202f}]", "", regex=True).str.fullmatch(_LOOKS_NUMERIC).mean()
        > 0.5
    )
