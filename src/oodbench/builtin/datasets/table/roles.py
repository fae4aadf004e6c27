"""Which rows train, validate and test, in a table that holds no domain out."""

from pathlib import Path

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from oodbench.api import UserError
from oodbench.builtin.datasets.entities import holdout_mask
from oodbench.builtin.datasets.roles import ROLES, SPELLINGS
from oodbench.builtin.datasets.table.columns import describe, guess_kind
from oodbench.builtin.datasets.table.settings import TableSettings, listed
from oodbench.builtin.datasets.table.sheets import Sheets

_TEST_SHARE = 0.2
_PERIODS = 3


def stated_roles(sheets: Sheets, table: TableSettings) -> NDArray | None:
    """Return [rows]: the roles that `split` or `test_path` gives."""
    if table.test_path:
        return np.where(sheets.file < len(listed(table.path)), "train", "test")
    if table.split is None:
        return None
    roles = sheets.text(table.split).str.lower().replace(SPELLINGS)
    if (unknown := ~roles.isin(ROLES)).any():
        raise sheets.error(table.split, unknown, "is not train, val or test.")
    for role in {"train", "test"} - set(roles.unique()):
        raise UserError(f'{sheets}: column "{table.split}" has no {role} rows.')
    return roles.to_numpy("U5")


def roles_by_time(
    sheets: Sheets, name: str, stated: NDArray | None, table: TableSettings
) -> tuple[NDArray, NDArray]:
    """Return each row's role, and its period among those of training. Equal times stay together."""
    kind = guess_kind(sheets, name, table)
    column = describe(sheets, name, "number" if kind == "number" else "date", table)
    times = column.read(sheets)
    if stated is not None:
        roles = stated.copy()
    elif table.test_from is None:
        roles = np.where(_latest(times, _TEST_SHARE), "test", "train")
    else:
        start = Sheets([Path("test_from")], [pd.DataFrame({name: [str(table.test_from)]}, [1])])
        roles = np.where(times >= column.read(start)[0], "test", "train")
    for role in {"train", "test"} - set(np.unique(roles)):
        cells = sheets.text(name)
        raise UserError(
            f'{sheets}: no {role} rows are left, as column "{name}" runs from '
            f"{cells[times.argmin()]} to {cells[times.argmax()]}. Change `time` or `test_from`."
        )
    if "val" not in roles:
        train = np.flatnonzero(roles == "train")
        roles[train[_latest(times[train], table.holdout)]] = "val"
    ends = np.quantile(times[roles == "train"], np.arange(1, _PERIODS) / _PERIODS, method="lower")
    return roles, np.searchsorted(np.unique(ends), times)


def with_validation(roles: NDArray, family: NDArray | None, seed: int, holdout: float) -> NDArray:
    """Where there are no val rows, draw them from the train rows, by whole families if given."""
    if "val" in roles:
        return roles
    train, roles = np.flatnonzero(roles == "train"), roles.copy()
    if family is None:
        drawn = np.random.default_rng(seed).permutation(train)[: int(holdout * len(train))]
    else:
        drawn = train[holdout_mask(family[train], np.zeros_like(train), seed, holdout)]
    roles[drawn] = "val"
    return roles


def _latest(times: NDArray, share: float) -> NDArray[np.bool_]:
    """Return about this share of the rows, or none if all have the same time."""
    starts, counts = np.unique(times, return_counts=True)
    if len(starts) < 2:
        return np.zeros(len(times), bool)
    later = 1 - counts.cumsum()[:-1] / len(times)
    return times >= starts[1 + np.abs(later - share).argmin()]
