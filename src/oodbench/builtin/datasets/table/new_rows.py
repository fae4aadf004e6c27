"""Reading a new table as the training one was read, from the legend of a model."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, replace
from itertools import chain
from pathlib import Path
from typing import Any

import pandas as pd

from oodbench.api import NewRows, UserError
from oodbench.api.images import ALL_EXTENSIONS, new_images
from oodbench.api.tables import find_column, read_chunks
from oodbench.builtin.datasets.folders.reading import read_new_images
from oodbench.builtin.datasets.table.columns import Column, read_paths
from oodbench.builtin.datasets.table.contents import read_inputs
from oodbench.builtin.datasets.table.settings import TableSettings, listed
from oodbench.builtin.datasets.table.sheets import Sheets
from oodbench.builtin.datasets.table.targets import read_new_targets

_IMAGES_AT_ONCE = 64
_UNSET = (None, "", ())


def legend_of(columns: Sequence[Column], classes: Sequence[str]) -> dict[str, Any]:
    cells = {
        column.name: {k: v for k, v in asdict(column).items() if k != "name" and v not in _UNSET}
        for column in columns
    }
    legend: dict[str, Any] = {"columns": list(cells), "cells": cells}
    if columns[0].kind not in ("text", "image"):
        legend["shape"] = [len(columns)]  # the task's is that of an encoded row
    return legend | ({"classes": classes} if classes else {})


def read_new_rows(table: TableSettings, path: Path, legend: Mapping[str, Any]) -> Iterator[NewRows]:
    columns = [Column(name, **legend["cells"][name]) for name in legend["columns"]]
    has_images = columns[0].kind == "image"
    if has_images and (path.is_dir() or path.suffix.lower() in ALL_EXTENSIONS):
        yield from read_new_images(path, legend)
        return
    for chunk in _chunks(table, path, legend["columns"]):
        sheets, targets = Sheets([path], [chunk]).without(listed(table.missing)), None
        if find_column(chunk.columns, table.target):
            targets = read_new_targets(sheets, table.target, legend.get("classes"))
        if not has_images:
            yield NewRows(None, read_inputs(sheets, columns), targets)
            continue
        names = read_paths(sheets, columns[0].name).tolist()
        for start in range(0, len(names), _IMAGES_AT_ONCE):
            part = slice(start, start + _IMAGES_AT_ONCE)
            images = new_images(table.images or path.parent, names[part], legend)
            yield NewRows(names[part], images, None if targets is None else targets[part])


def _chunks(table: TableSettings, path: Path, inputs: Sequence[str]) -> Iterator[pd.DataFrame]:
    """If the training file had no header, the new one may have one, or none and no targets."""
    layout = replace(table.layout(), sheet=None)
    unlabelled = [name for name in table.columns if name != table.target]
    errors = []
    for names in ((), unlabelled, table.columns) if table.columns else ((),):
        chunks = read_chunks(path, inputs, replace(layout, columns=names))
        try:
            return chain([next(chunks)], chunks)
        except UserError as error:
            errors.append(error)
    raise errors[-1]
