"""A table's file, read into the inputs, targets and splits that its settings name."""

from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd
import pyarrow as pa
from numpy.typing import NDArray

from oodbench.api import (
    Array,
    Inputs,
    UserError,
)
from oodbench.builtin.datasets.table import columns
from oodbench.builtin.datasets.table.columns import Kind, Labels
from oodbench.data.splits import Role
from oodbench.data.tables.reading import cell_error, read_table
from oodbench.data.text import Texts

if TYPE_CHECKING:
    from oodbench.builtin.datasets.table.dataset import Table

ROLES: tuple[Role, ...] = ("train", "val", "test")
_SPELLINGS = {"training": "train", "valid": "val", "validation": "val", "dev": "val"}


@dataclass(frozen=True, eq=False)
class Contents:
    kind: Kind
    inputs: Inputs | None
    """None for images, whose files may change while the table does not."""
    names: NDArray
    """Each row's image path, or else its number as a spreadsheet shows it."""
    targets: NDArray
    classes: tuple[str, ...]
    domain: Labels | None
    groups: Labels | None
    roles: NDArray | None


@lru_cache(maxsize=4)
def read_contents(table: "Table", stamp: object) -> Contents:
    path, inputs, groups = table.path, listed(table.inputs), listed(table.groups)
    optional = [name for name in (table.domain, table.split) if name is not None]
    wanted = [*inputs, table.target, *optional, *groups]
    frame = read_table(path, wanted)
    for name in set(wanted) - set(frame.columns):
        raise UserError(f'{path}: the spec also spells column "{name}" another way. Use one.')
    root = table.images or path.parent
    kind = (
        columns.guess_kind(frame, inputs, path, root)
        if table.modality == "auto"
        else table.modality
    )
    exact = table.exact_names
    domain = None if table.domain is None else columns.read_labels(frame[table.domain], path, exact)
    if domain and table.split is None and len(domain.names) < 2:
        raise UserError(
            f'{path}: every row is of the domain "{domain.names[0]}". Holding one out needs two '
            "or more. Name another column as `domain`, or fix the test rows with `split`."
        )
    return Contents(
        kind,
        *_read_inputs(frame[list(inputs)], kind, path),
        *_read_targets(frame[table.target], table),
        domain,
        columns.read_groups(frame, groups, path, exact) if groups else None,
        None if table.split is None else _read_roles(frame[table.split], path),
    )


def _read_inputs(frame: pd.DataFrame, kind: Kind, path: Path) -> tuple[Inputs | None, NDArray]:
    """Return the inputs, and the rows' names."""
    if kind == "images":
        return None, columns.read_paths(frame.iloc[:, 0], path)
    if kind == "text":
        return Texts(pa.array(columns.as_text(frame.iloc[:, 0], path))), frame.index.to_numpy()
    numbers = [columns.read_numbers(column, path) for _, column in frame.items()]
    return Array(np.stack(numbers, axis=1)), frame.index.to_numpy()


def _read_targets(column: pd.Series, table: "Table") -> tuple[NDArray, tuple[str, ...]]:
    """Return the targets, and the names of their classes if they have any."""
    path, problem = table.path, table.problem
    if (columns.guess_problem(column, path) if problem == "auto" else problem) == "regression":
        return columns.read_numbers(column, path), ()
    labels = columns.read_labels(column, path, table.exact_names)
    if len(labels.names) in (1, len(column)):
        what = "the same class" if len(labels.names) == 1 else "a class of its own"
        raise UserError(
            f'{path}: in column "{column.name}" every row has {what}. Name another as `target`, '
            'or if these are amounts set problem = "regression".'
        )
    return labels.codes, labels.names


def _read_roles(column: pd.Series, path: Path) -> NDArray:
    roles = columns.as_text(column, path).str.strip().str.lower().replace(_SPELLINGS)
    if (unknown := ~roles.isin(ROLES)).any():
        raise cell_error(path, column[unknown], "is not train, val or test.")
    for role in {"train", "test"} - set(roles.unique()):
        raise UserError(f'{path}: column "{column.name}" has no {role} rows.')
    return roles.to_numpy("U5")


def listed(names: str | tuple[str, ...]) -> tuple[str, ...]:
    return (names,) if isinstance(names, str) else tuple(dict.fromkeys(names))
