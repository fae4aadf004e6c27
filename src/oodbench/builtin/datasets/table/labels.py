"""Columns of names: classes, domains, groups and entities."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from oodbench.api import respelling
from oodbench.api.tables import is_missing
from oodbench.builtin.datasets.table.columns import TRUTH, is_nameless, looks_numeric
from oodbench.builtin.datasets.table.sheets import Sheets

_WHOLE = r"-?(?:0|[1-9]\d*)(?:[.,]0{1,2})?"
_ALL_COMBINATIONS_UP_TO = 64


@dataclass(frozen=True, eq=False)
class Labels:
    """A column of names, such as classes or domains."""

    names: tuple[str, ...]
    """Whole numbers in their own order, and anything else in that of strings."""
    codes: NDArray
    """[rows]: positions in `names`."""


def read_labels(sheets: Sheets, column: str, exact: bool) -> Labels:
    """Unless names are `exact`, refuse two that look like spellings of one.

    Taken apart, "North" could be held out while "NORTH" is trained on.
    """
    codes, written = pd.factorize(sheets.text(column))
    spelt = plain_names(pd.Series(written))
    if not exact and not any(respelling(spelt[pd.unique(own)]) for own in sheets.by_file(codes)):
        spelt = spelt.groupby(loosely(spelt)).transform("first")  # each file has its own spelling
    whole = bool(spelt.str.fullmatch(_WHOLE).all())
    names = sorted(set(spelt), key=int if whole else str)
    codes = pd.Index(names).get_indexer(spelt)[codes]
    commonest_first = (names[i] for i in np.argsort(-np.bincount(codes), kind="stable"))
    if not exact and (pair := respelling(commonest_first)):
        complaint = f'looks like "{pair[1]}". Spell them alike, or else set exact_names = true.'
        raise sheets.error(column, codes == names.index(pair[0]), complaint)
    return Labels(tuple(names), codes)


def plain_names(cells: pd.Series) -> pd.Series:
    """Return names in one Unicode form, and "2019.0", which is how pandas saves 2019, as "2019"."""
    cells = cells.str.normalize("NFC")
    if (cells.str.fullmatch(_WHOLE) | is_missing(cells)).all():
        return cells.str.replace(r"[.,]0+$", "", regex=True)
    return cells


def loosely(names: pd.Series) -> pd.Series:
    return names.str.lower().str.rstrip(".")


def read_groups(sheets: Sheets, columns: Sequence[str], exact: bool) -> Labels:
    """Return the columns' combinations: all if they are few, so that one with no rows is seen."""
    parts = [read_labels(sheets, column, exact) for column in columns]
    rows = pd.MultiIndex.from_arrays([part.codes for part in parts])
    sizes = [len(part.names) for part in parts]
    few = np.prod(sizes, dtype=float) <= _ALL_COMBINATIONS_UP_TO
    groups = pd.MultiIndex.from_product(map(range, sizes)) if few else rows.unique().sort_values()
    names = tuple(
        ",".join(f"{c}={part.names[i]}" for c, part, i in zip(columns, parts, codes, strict=True))
        for codes in groups
    )
    return Labels(names, groups.get_indexer(rows))


def read_entities(sheets: Sheets, column: str) -> NDArray:
    """Return [rows]: a number for each entity, however it is spelt. A row without is its own."""
    cells = sheets.text(column)
    folded = cells.str.lower().str.replace(r"^0*(\d+)(\.0+)?$", r"\1", regex=True)
    codes, names = pd.factorize(folded.mask(is_missing(cells)))
    return np.where(codes < 0, len(names) + np.arange(len(codes)), codes)


def lacks_name(sheets: Sheets, column: str, exact: bool) -> NDArray[np.bool_]:
    """Tell which rows have no class, amount or domain."""
    cells = sheets.text(column)
    if exact:
        return (cells == "").to_numpy(bool)
    others = sheets.values(column)
    if others.empty or looks_numeric(others).mean() > 0.5:
        return is_missing(cells)
    lacking, na = is_nameless(cells), (cells == "NA").to_numpy(bool)
    return lacking & ~na if na.any() and _na_is_a_name(sheets.sample, others) else lacking


def _na_is_a_name(sample: Sheets, others: pd.Series) -> bool:
    """It is beside "EU". It is not beside "yes", or in a file that has it among numbers."""
    if set(others.str.lower().map(TRUTH).fillna(-1)) == {0, 1}:
        return False
    if others.str.fullmatch("[A-Z]{2,5}").all():
        return True
    return not any(
        (cells == "NA").any() and looks_numeric(cells[cells != "NA"]).all()
        for cells in (sample.text(name) for name in sample.plain_columns)
    )
