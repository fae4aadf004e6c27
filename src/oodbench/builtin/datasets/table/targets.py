"""The column to predict: classes or amounts, and what is neither."""

import re
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from oodbench.api import UserError
from oodbench.api.tables import is_missing
from oodbench.builtin.datasets.table.columns import looks_numeric, read_numbers
from oodbench.builtin.datasets.table.labels import Labels, loosely, plain_names, read_labels
from oodbench.builtin.datasets.table.settings import Problem, TableSettings
from oodbench.builtin.datasets.table.sheets import Sheets

FEW_CLASSES = 20
_PLACEHOLDER = r"-(1|9+|100)(\.0+)?|unlabell?ed|no.?label|unk|tbd|todo|hidden"


def read_targets(sheets: Sheets, table: TableSettings) -> tuple[NDArray, tuple[str, ...]]:
    """Return the targets, and the names of their classes if they have any."""
    name = table.target
    if not table.exact_names and table.problem != "regression":
        _refuse_several_labels(sheets, name)
    if (_guess_problem(sheets, name) if table.problem == "auto" else table.problem) == "regression":
        amounts = sheets.read(name, read_numbers)
        if (absent := np.isnan(amounts)).any():
            raise sheets.error(name, absent, "is not a number. Correct it or remove the row.")
        return amounts.astype(np.float32), ()
    labels = read_labels(sheets, name, table.exact_names)
    if len(labels.names) in (1, len(sheets)):
        what = "the same class" if len(labels.names) == 1 else "a class of its own"
        raise UserError(
            f'{sheets}: in column "{name}" every row has {what}. Name another as `target`, '
            'or if these are amounts set problem = "regression".'
        )
    return labels.codes, labels.names


def read_new_targets(sheets: Sheets, name: str, classes: Sequence[str] | None) -> NDArray:
    """Return NaN for a row without an amount, and -1 for one without a known class."""
    if not classes:
        return sheets.read(name, read_numbers).astype(np.float32)
    cells = plain_names(sheets.text(name))
    known = dict(zip(loosely(pd.Series(classes)), range(len(classes)), strict=True))
    exact = pd.Index(classes).get_indexer(cells)
    return np.where(exact < 0, loosely(cells).map(known).fillna(-1).to_numpy(int), exact)


def refuse_placeholders(sheets: Sheets, name: str, parts: Labels) -> None:
    """Refuse a target such as -1 that only one of the `parts` has, which may be the test."""
    codes, written = pd.factorize(sheets.text(name))
    names = pd.Series(written).str.lower()
    suspects = (is_missing(names) & (names != "none")) | names.str.fullmatch(_PLACEHOLDER)
    for suspect in np.flatnonzero(suspects):
        part, *others = np.unique(parts.codes[rows := codes == suspect])
        size = (parts.codes == part).sum()
        # Among many amounts, a few may well be -1.
        enough = (
            min(5, size) if len(names) <= FEW_CLASSES or "-" not in names[suspect] else size / 5
        )
        if not others and parts.names[part] and rows.sum() >= enough:
            raise sheets.error(
                name,
                rows,
                f"is only in {parts.names[part]}, and looks like a placeholder. Rows without "
                "targets cannot be scored: add it to `missing` to leave them out, and give them "
                "to `oodbench predict`. If it is a true target, set exact_names = true.",
            )


def _guess_problem(sheets: Sheets, name: str) -> Problem:
    if looks_numeric(sheets.sample.text(name)).mean() <= 0.5:
        cells = sheets.text(name)
        if (kinds := cells.nunique()) > max(FEW_CLASSES, len(cells) / 3):
            raise UserError(
                f'{sheets}: column "{name}" has {kinds:,} values in {len(cells):,} rows, such '
                f'as "{cells.iloc[0][:80]}". If they are amounts, write them as plain numbers. '
                'If they are classes, set problem = "classification".'
            )
        return "classification"
    advice = 'Set problem = "classification" or "regression".'
    try:
        values = np.unique(sheets.read(name, read_numbers))
    except UserError as error:
        raise UserError(f"{error} If these are the names of classes: {advice}") from None
    if (values % 1).any():
        return "regression"
    if len(values) <= FEW_CLASSES:
        return "classification"
    if values[0] in (0, 1) and values[-1] - values[0] == len(values) - 1:
        raise UserError(
            f'{sheets}: column "{name}" holds every whole number from {values[0]:g} to '
            f"{values[-1]:g}, which may be classes or amounts. {advice}"
        )
    return "regression"


def _refuse_several_labels(sheets: Sheets, name: str) -> None:
    """Refuse "hot|wet" where "hot" and "wet" also occur otherwise."""
    with suppress(UserError):
        sheets.read(name, read_numbers)
        return
    cells = sheets.text(name)
    names = {cell: re.sub(r"""^[\[({]|[\])}]$|["']""", "", cell) for cell in cells.unique()}
    alone = set(names.values())
    for separators, plain in ((r"\s*[|;,]\s*", False), (r"\s*(?:[+/&]|\sand\s)\s*|\s+", True)):
        parts = {cell: set(re.split(separators, text)) - {""} for cell, text in names.items()}
        uses = Counter(part for labels in parts.values() for part in labels)
        # A space or a slash is common within one name, so each part must be a class by itself.
        known = alone if plain else {part for part, count in uses.items() if count > 1}
        if several := [cell for cell, own in parts.items() if len(own) > 1 and own <= known]:
            raise sheets.error(
                name,
                cells.isin(several),
                "holds several labels, and a row can have only one. Make a yes-or-no column for "
                "the label to predict, or set exact_names = true to make each combination a class.",
            )
