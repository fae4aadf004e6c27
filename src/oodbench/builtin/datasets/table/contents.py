"""A table's files, read into the inputs, targets and roles that its settings name."""

import json
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
from numpy.typing import NDArray

from oodbench.api import Array, Inputs, UserError
from oodbench.api.files import file_stamp
from oodbench.api.tables import is_missing, read_table
from oodbench.api.text import Texts
from oodbench.builtin.datasets.table import copies
from oodbench.builtin.datasets.table.columns import Column, describe, read_matrix, read_paths
from oodbench.builtin.datasets.table.inputs import Choice, choose_inputs, gives_away, is_identifier
from oodbench.builtin.datasets.table.labels import (
    Labels,
    lacks_name,
    read_entities,
    read_groups,
    read_labels,
)
from oodbench.builtin.datasets.table.roles import roles_by_time, stated_roles
from oodbench.builtin.datasets.table.settings import Modality, TableSettings, listed
from oodbench.builtin.datasets.table.sheets import Sheets
from oodbench.builtin.datasets.table.targets import read_targets, refuse_placeholders


class LeakError(UserError):
    """Default inputs that give the target away."""

    def __init__(self, sheets: Sheets, columns: Sequence[str]) -> None:
        self.columns = tuple(columns)
        super().__init__(
            f'{sheets}: column "{columns[0]}" alone gives the target away. Leave it out with '
            f"ignore = {json.dumps(columns, ensure_ascii=False)}, or if it is known when a "
            "prediction is needed, list the `inputs` yourself."
        )


@dataclass(frozen=True, eq=False)
class Contents:
    modality: Modality
    columns: tuple[Column, ...]
    inputs: Inputs | None
    """None for images, whose files may change while the table does not."""
    names: NDArray
    """Each row's image path, or else its number."""
    targets: NDArray
    classes: tuple[str, ...]
    domain: Labels | None
    groups: Labels | None
    roles: NDArray | None
    periods: NDArray | None
    family: NDArray | None
    """[rows]: a number that the rows of an entity, or near-copies, share."""
    notes: tuple[str, ...]
    """What was decided for the user."""


def read_contents(table: TableSettings) -> Contents:
    """Return what the files hold now. They are read again only once they change."""
    return _contents(table, tuple(file_stamp(path) for path in table.files() if path.is_file()))


def read_inputs(sheets: Sheets, columns: Sequence[Column]) -> Inputs:
    """Return numbers or texts."""
    if columns[0].kind != "text":
        return Array(read_matrix(sheets, columns))
    first, *second = (pa.array(sheets.text(column.name, strip=False)) for column in columns)
    return Texts(first, second=second[0]) if second else Texts(first)


@lru_cache(maxsize=4)
def _contents(table: TableSettings, stamps: object) -> Contents:
    everything = _read_sheets(table)
    kept, notes = _usable_rows(everything, table)
    sheets = everything if kept.all() else everything[kept]
    roles, periods = stated_roles(sheets, table), None
    if table.time:
        roles, periods = roles_by_time(sheets, table.time, roles, table)
    domain = _read_domain(sheets, table)
    if not table.exact_names:
        refuse_placeholders(sheets, table.target, _testable(roles, domain))
    targets, classes = read_targets(sheets, table)

    choice = choose_inputs(sheets, table)
    columns = tuple(describe(sheets, name, kind, table) for name, kind in choice.kinds.items())
    for what in dict.fromkeys(choice.left_out.values()):
        left = [f'"{name}"' for name, reason in choice.left_out.items() if reason == what]
        notes.append(f"Left out of the inputs, as {what}: {', '.join(left)}.")
    if choice.modality == "images":
        inputs, names = None, read_paths(sheets, columns[0].name)
    else:
        inputs, names = read_inputs(sheets, columns), _row_numbers(everything, table)[kept]
    matrix = inputs.values.numpy() if isinstance(inputs, Array) else None
    if matrix is not None:
        notes += _doubtful_inputs(sheets, choice, matrix, targets, table)

    family = read_entities(sheets, table.entity) if table.entity else None
    if family is not None:
        notes += _straddlers(
            family, _testable(roles, domain).codes if roles is None else roles, table
        )
    elif found := _copies(sheets, table, columns, matrix, targets):
        family = found.family
        notes += _describe_copies(found, roles)
    groups = read_groups(sheets, listed(table.groups), table.exact_names) if table.groups else None
    return Contents(
        modality=choice.modality,
        columns=columns,
        inputs=inputs,
        names=names,
        targets=targets,
        classes=classes,
        domain=domain,
        groups=groups,
        roles=roles,
        periods=periods,
        family=family,
        notes=tuple(notes),
    )


def _read_sheets(table: TableSettings) -> Sheets:
    paths = table.files()
    wanted = (*table.role_columns(), *listed(table.inputs), *listed(table.categories))
    frames = [
        read_table(path, (*wanted, *listed(table.ignore) * (path == paths[0])), table.layout())
        for path in paths
    ]
    return Sheets(paths, frames).without(listed(table.missing))


def _usable_rows(sheets: Sheets, table: TableSettings) -> tuple[NDArray, list[str]]:
    """Return which rows have a target, and a domain and a time if those are used."""
    kept, notes = np.ones(len(sheets), bool), []
    for name in filter(None, (table.domain, table.time, table.target)):
        if name == table.time:
            lacking = kept & is_missing(sheets.text(name))
        else:
            lacking = kept & lacks_name(sheets, name, table.exact_names)
        if not lacking.any():
            continue
        if lacking.sum() == kept.sum():
            raise sheets.error(name, lacking, "is no value, nor is any other. Name another column.")
        if name == table.target:
            _refuse_unlabelled(sheets[kept], lacking[kept], table)
        notes.append(
            f'{lacking.sum():,} of {len(sheets):,} rows have no "{name}" and are left out, '
            f"starting with {sheets.place(lacking)}."
        )
        kept &= ~lacking
    return kept, notes


def _refuse_unlabelled(sheets: Sheets, lacking: NDArray, table: TableSettings) -> None:
    if table.time and not (table.split or table.test_path):
        return
    parts = _testable(stated_roles(sheets, table), _read_domain(sheets, table))
    sizes = np.bincount(parts.codes)
    # Among many domains, a stray one of a few rows is only left out.
    large = (sizes > len(sheets) / 20) | (len(sizes) <= 10)
    for part in np.setdiff1d(np.flatnonzero(large), parts.codes[~lacking]):
        raise sheets.error(
            table.target,
            parts.codes == part,
            f"is no target, and {parts.names[part] or 'training'} has none at all, so it cannot "
            "be scored. Study the labelled rows, and give the others to `oodbench predict`.",
        )


def _testable(roles: NDArray | None, domain: Labels | None) -> Labels:
    """Return the parts that may be the test, named for messages. The rest has no name."""
    if roles is None and domain:
        return Labels(tuple(f'the domain "{name}"' for name in domain.names), domain.codes)
    return Labels(("", "the test"), np.asarray(roles == "test", int))


def _read_domain(sheets: Sheets, table: TableSettings) -> Labels | None:
    if table.domain is None:
        return None if table.has_fixed_test() else Labels(_file_names(sheets.paths), sheets.file)
    domain = read_labels(sheets, table.domain, table.exact_names)
    if len(domain.names) < 2 and not table.has_fixed_test():
        raise UserError(
            f'{sheets}: every row is of the domain "{domain.names[0]}". Holding one out needs two '
            "or more. Name another column as `domain`, or fix the test rows with `split`."
        )
    return domain


def _file_names(paths: Sequence[Path]) -> tuple[str, ...]:
    stems = tuple(path.stem for path in paths)
    if len(set(stems)) == len(paths):
        return stems
    root = os.path.commonpath(paths)
    return tuple(path.relative_to(root).as_posix() for path in paths)


def _row_numbers(sheets: Sheets, table: TableSettings) -> NDArray:
    """Number rows as a spreadsheet would without titles or empty rows, which are no data."""
    headed = sheets.frames[0].attrs["format"] in ("delimited", "workbook") and not table.columns
    return np.arange(len(sheets)) + 1 + headed


def _doubtful_inputs(
    sheets: Sheets, choice: Choice, matrix: NDArray, targets: NDArray, table: TableSettings
) -> Iterator[str]:
    leaks = [name for name, x in zip(choice.kinds, matrix.T, strict=True) if gives_away(x, targets)]
    if table.inputs is None:
        if leaks:
            raise LeakError(sheets, leaks)
        return
    for name, kind in choice.kinds.items():
        if name in leaks:
            yield f'The input "{name}" alone gives the target away.'
        elif is_identifier(sheets, name, kind):
            yield f'The input "{name}" looks like an identifier.'


def _straddlers(entity: NDArray, parts: NDArray, table: TableSettings) -> Iterator[str]:
    if count := int((pd.Series(parts).groupby(entity).nunique() > 1).sum()):
        yield (
            f'{count:,} values of "{table.entity}" are in several domains or splits. Rows that '
            "share one with the test, or with validation, are left out of training."
        )


def _copies(
    sheets: Sheets,
    table: TableSettings,
    columns: Sequence[Column],
    matrix: NDArray | None,
    targets: NDArray,
) -> copies.Copies | None:
    used = {*table.role_columns(), *(column.name for column in columns)}
    unused = [name for name in sheets.plain_columns if name not in used]
    if named := copies.find_named_copies(sheets, unused, targets):
        return named
    if matrix is not None:
        return copies.find_near_copies(sheets, unused, matrix, columns, targets)
    cells = [sheets.text(column.name) for column in columns]
    return copies.find_equal_copies(sum(cells[1:], cells[0]), targets)


def _describe_copies(found: copies.Copies, roles: NDArray | None) -> Iterator[str]:
    family = found.family
    what = f'share their "{found.column}" with' if found.column else "are near-copies of"
    setting = f'entity = "{found.column}"' if found.column else "`entity`"
    if roles is None or "val" not in roles:
        yield (
            f"{(np.bincount(family)[family] > 1).sum():,} of {len(family):,} rows {what} others "
            "whose targets are alike. Each such set is kept on one side of validation. To keep it "
            f"on one side of the test too, set {setting}."
        )
    elif (share := np.isin(family[roles == "val"], family[roles == "train"]).mean()) >= 0.01:
        yield (
            f"{share:.0%} of the validation rows {what} training rows whose targets are alike, "
            f"which flatters the ID score. To keep them apart, set {setting}."
        )
