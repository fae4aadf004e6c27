"""Leaving out the cells that a spec's `[[exclude]]` tables describe."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from oodbench.spec.cells import LABELS, Cell
from oodbench.util.errors import UserError, suggest


class Exclusions:
    """A table leaves out each cell that has, for all of its keys, one of the values given."""

    def __init__(self, tables: Sequence[Mapping[str, Any]]) -> None:
        self._rules = [dict(_flatten(table)) for table in tables]
        self._used: set[int] = set()
        self._known: dict[str, dict[str, None]] = {}

    def covers(self, cell: Cell) -> bool:
        if not self._rules:
            return False
        own = {key: cell.labels[key] for key in LABELS} | cell.grid
        for key, value in own.items():
            self._known.setdefault(key, {})[str(value)] = None
        found = {
            index
            for index, rule in enumerate(self._rules)
            if all(key in own and _is_among(own[key], values) for key, values in rule.items())
        }
        self._used |= found
        return bool(found)

    def check_all_used(self) -> None:
        for index, rule in enumerate(self._rules):
            for key, values in rule.items():
                if key not in self._known:
                    hint = suggest(key, self._known)
                    raise UserError(f"exclude[{index}].{key} is no label, and has no grid. {hint}")
                for value in values if key in LABELS else ():
                    if str(value) not in self._known[key]:
                        hint = suggest(str(value), self._known[key])
                        raise UserError(f'exclude[{index}].{key}: no cell has "{value}". {hint}')
            if index not in self._used:
                raise UserError(f"exclude[{index}] matches no cell.")


def _is_among(own: Any, values: list[Any]) -> bool:
    return own in values or own in map(str, values)  # a domain may be written as a number


def _flatten(table: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, list[Any]]]:
    """Undo TOML's reading of `train.steps = 5` as a table within a table."""
    for key, value in table.items():
        if isinstance(value, dict) and value:
            yield from _flatten(value, f"{prefix}{key}.")
        else:
            yield prefix + key, value if isinstance(value, list) else [value]
