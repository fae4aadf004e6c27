"""How cells are grouped and named."""

import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import pandas as pd

from oodbench.store.results import LABELS

ALL = "(all)"  # in place of a label that is averaged over
# Optimizers are compared within a panel: the cells that agree on everything else.
PANEL = [label for label in LABELS if label != "optimizer"]


def groups(frame: pd.DataFrame, keys: Sequence[str]) -> Iterator[tuple[dict[str, Any], Any]]:
    """Yield each combination of `keys` with its rows, in order of first appearance."""
    for values, rows in frame.groupby(list(keys), sort=False, dropna=False):
        yield dict(zip(keys, values, strict=True)), rows


def telling(cells: pd.DataFrame, labels: Sequence[str] = LABELS) -> list[str]:
    """Return those of `labels` that tell cells apart. A dataset's only model does not."""
    distinct = cells[LABELS].nunique()
    distinct["model"] = cells.groupby("dataset").model.nunique().max()
    return [label for label in labels if distinct[label] > 1]


def describe(cell: Mapping[str, Any] | pd.Series, labels: Sequence[str] = LABELS) -> str:
    """Return a name such as "pacs (test sketch), erm, adam"."""
    parts = {label: cell[label] for label in labels if cell[label]}
    if parts.get("test_domain") == "test":  # a dataset with one fixed test set
        del parts["test_domain"]
    if "test_domain" in parts:
        domain = f"test {parts['test_domain']}"
        if "dataset" in parts:
            parts["dataset"] += f" ({domain})"
            del parts["test_domain"]
        else:
            parts["test_domain"] = domain
    return ", ".join(parts.values())


def cell_names(cells: pd.DataFrame) -> dict[str, str]:
    """Return each cell's shortest clear name, by cell id."""
    labels = telling(cells) or ["dataset"]
    return {cell_id: describe(cell, labels) or cell.dataset for cell_id, cell in cells.iterrows()}


def grid_text(cells: pd.DataFrame, prefix: str) -> tuple[pd.Series, pd.Series]:
    """Write each cell's grid point in two parts: the settings under `prefix`, and the others.

    `prefix` is a whole key, or a section with its dot, which the first part leaves out.
    """
    own, rest = [], []
    for grid, variant in zip(cells.grid, cells.variant, strict=True):
        texts = {key: f"{key}={written(value)}" for key, value in grid.items()}
        if prefix.endswith("."):
            taken = [texts.pop(k).removeprefix(prefix) for k in grid if k.startswith(prefix)]
        else:
            taken = [texts.pop(prefix)] if prefix in texts else []
        own.append(", ".join(taken))
        rest.append(", ".join(texts.values()) if grid else variant)
    return pd.Series(own, cells.index, str), pd.Series(rest, cells.index, str)


def written(value: object) -> str:
    """Return a setting's value as a spec has it, without quotes."""
    return value if isinstance(value, str) else json.dumps(value)


def some(items: Iterable[str], most: int = 4) -> str:
    """Join the first few items, and count the rest."""
    items = list(items)
    rest = f"; and {len(items) - most:,} more" if len(items) > most else ""
    return "; ".join(items[:most]) + rest


def count(number: int, noun: str) -> str:
    """Return "1 seed" or "3 seeds"."""
    return f"{number:,} {noun}{'' if number == 1 else 's'}"
