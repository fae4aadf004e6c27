"""Choosing a table's inputs, and noticing columns that a model should not see."""

import re
from dataclasses import dataclass

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from oodbench.api import UserError
from oodbench.builtin.datasets.table.columns import Kind, guess_kind, words
from oodbench.builtin.datasets.table.settings import MOST_INPUTS, Modality, TableSettings, listed
from oodbench.builtin.datasets.table.sheets import Sheets

_IDENTIFIER = re.compile(
    r"(.*[\W_])?(id|uu?id|guid|mrn|idx)|id[\W_].*|unnamed.*|index|row[\W_]?(names?|num.*|no)?"
    r"|(patient|subject|participant|person|user|customer|client|member|case|record|encounter)"
    r"[\W_]?(id|no|nbr|num|number|key|code)?"
)
_WHOLE = r"^\d+(\.0)?$"
_FEW = 20  # distinct values
_ENOUGH_ROWS = 50_000


@dataclass(frozen=True)
class Choice:
    modality: Modality
    kinds: dict[str, Kind]
    """Of the inputs, by name."""
    left_out: dict[str, str]
    """What each column is that has no role and yet is no default input."""


def choose_inputs(sheets: Sheets, table: TableSettings) -> Choice:
    if table.inputs is not None:
        kinds = {name: guess_kind(sheets, name, table) for name in listed(table.inputs)}
        return _as(_modality(sheets, kinds, table), kinds, {})
    taken, plain = {*table.role_columns(), *listed(table.ignore)}, set(sheets.plain_columns)
    kinds, left_out = {}, {}
    for name in (name for name in sheets.columns if name not in taken):
        if name not in plain:
            left_out[name] = "not in every file, or not plain values"
        elif is_identifier(sheets, name, kind := guess_kind(sheets, name, table)):
            left_out[name] = "an identifier"
        else:
            kinds[name] = kind
    chosen = _one_modality(sheets, kinds, table)
    if not chosen:
        raise UserError(f"{sheets} has no column left to learn from. Name some in `inputs`.")
    for name in (name for name in kinds if name not in chosen):
        left_out[name] = "free text" if kinds[name] == "text" else "of another modality"
    return _as(_modality(sheets, chosen, table), chosen, left_out)


def is_identifier(sheets: Sheets, name: str, kind: Kind) -> bool:
    """Tell whether a column names rows or entities, by its own name or by having no repeats."""
    cells = sheets.values(name)
    whole = kind == "number" and pc.all(pc.match_substring_regex(pa.array(cells), _WHOLE)).as_py()
    if not (whole or kind == "category") or (distinct := cells.nunique()) <= _FEW:
        return False
    if has_identifiers_name(name) and distinct > len(cells) / 100:
        return True
    if not whole:
        return distinct > 0.9 * len(cells)
    numbers = cells.astype(float)
    in_order = numbers.is_monotonic_increasing or np.ptp(numbers) < 1.1 * len(sheets)
    return distinct == len(sheets.sample) and in_order


def has_identifiers_name(name: str) -> bool:
    return bool(_IDENTIFIER.fullmatch(re.sub("(?<=[a-z])(?=[A-Z])", "_", name).lower()))


def gives_away(column: NDArray, targets: NDArray) -> bool:
    """Tell whether rows that are neighbours in one column all but always share their target."""
    some = np.random.default_rng(0).choice(len(targets), min(len(targets), _ENOUGH_ROWS), False)
    ordered = targets[some][np.argsort(column[some], kind="stable")]
    if targets.dtype.kind == "f":
        ranks = pd.Series(ordered).rank().to_numpy()
        return len(ranks) > _FEW and np.mean(np.diff(ranks) ** 2) < 0.004 * ranks.var()
    counts = np.unique_counts(ordered).counts
    by_chance = len(ordered) - (counts**2).sum() / len(ordered) - (len(counts) - 1)
    changes = (np.diff(ordered) != 0).sum() - (len(counts) - 1)
    if changes >= 0.02 * by_chance and len(np.unique(column[some])) <= len(ordered) / 10:
        # Levels may stand in any order, so only changes within a level count.
        level = np.nan_to_num(np.sort(column[some]), nan=np.inf)
        changes = ((np.diff(ordered) != 0) & (level[1:] == level[:-1])).sum()
    return bool(by_chance >= _FEW and changes < 0.02 * by_chance)


def _one_modality(sheets: Sheets, kinds: dict[str, Kind], table: TableSettings) -> dict[str, Kind]:
    """Return the images if there are any, else the texts if they are the main thing."""
    images = [name for name, kind in kinds.items() if kind == "image"]
    texts = [name for name, kind in kinds.items() if kind == "text"]
    others = [name for name in kinds if name not in (*images, *texts)]
    lengths = {name: words(sheets.values(name)) for name in texts}
    mainly_text = not others or (len(others) <= 3 and max(lengths.values(), default=0) >= 8)
    if images and table.modality in ("auto", "images"):
        chosen = images[:1]
    elif texts and (table.modality == "text" or (table.modality == "auto" and mainly_text)):
        chosen = [name for name in texts if name in sorted(texts, key=lengths.__getitem__)[-2:]]
    else:
        chosen = others
    return {name: kinds[name] for name in chosen}


def _modality(sheets: Sheets, kinds: dict[str, Kind], table: TableSettings) -> Modality:
    if table.modality != "auto":
        if len(kinds) > MOST_INPUTS.get(table.modality, len(kinds)):
            raise UserError(f"{sheets}: name the column of {table.modality} in `inputs`.")
        return table.modality
    if list(kinds.values()) == ["image"]:
        return "images"
    stated = kinds.keys() & listed(table.categories)
    free = not stated and set(kinds.values()) <= {"text", "category"}
    lengths = [words(sheets.values(name)) for name in kinds] if free else [0.0]
    named_alone = free and len(kinds) == 1 and table.inputs is not None
    if named_alone and not lengths[0]:
        raise UserError(f'{sheets}: column "{next(iter(kinds))}" is empty. Name another as input.')
    pair = free and len(kinds) <= 2 and (min(lengths) >= 3 or "text" in kinds.values())
    return "text" if named_alone or pair else "numbers"


def _as(modality: Modality, kinds: dict[str, Kind], left_out: dict[str, str]) -> Choice:
    """Beside numbers, a text or a path can only be a category."""
    for name, kind in kinds.items():
        if modality != "numbers":
            kinds[name] = "text" if modality == "text" else "image"
        elif kind in ("text", "image"):
            kinds[name] = "category"
    return Choice(modality, kinds, left_out)
