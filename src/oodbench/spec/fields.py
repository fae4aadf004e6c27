"""One setting: checking its value, range, choices or grid against the class that declares it."""

import json
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Annotated, Any, get_args

from pydantic import TypeAdapter, ValidationError

from oodbench.plugin.settings import FolderOrName, NoEffect, Search, Settings, Under
from oodbench.spec.ranges import Prior, Situation, reach
from oodbench.util.errors import UserError, suggest
from oodbench.util.tomlfile import reason

_FORMS = ("low", "high", "log", "choices", "grid")


@dataclass(frozen=True)
class Value:
    """A valid value of a setting."""

    used: Any
    written: Any
    """Differs from `used` for a path, which is made absolute. Studies are compared by this."""


@dataclass(frozen=True)
class Setting:
    """What a study does with one setting."""

    values: tuple[Value, ...]
    """One for each cell: more than one only for a grid. If searched, the default."""
    search: Search | None = None
    integer: bool = False
    grid: bool = False
    incidental: bool = False
    """Whether it only says where or whether a dataset is read. Its content is checked instead."""
    factory: Any = None
    """The default that the class itself declares."""
    written: bool = False
    """Whether the spec gives it."""
    unit: int = 1
    """What a range's integers are multiples of."""
    floor: float | None = None
    """How far below its range a search that learns may move. None is not at all."""
    ceiling: float | None = None


class Field:
    """One setting of one class, at one place in the spec."""

    def __init__(self, cls: type[Settings], key: str, where: str, folder: Path) -> None:
        self.key, self.where, self.folder = key, where, folder
        self.info = cls.model_fields[key]
        self.adapter = adapter(cls, key)
        types = leaf_types(self.info.annotation)
        self.integer = int in types and float not in types
        self.factory = None
        if not self.info.is_required():
            declared = self.info.get_default(call_default_factory=True)
            self.factory = self.adapter.dump_python(declared, mode="json", warnings=False)
        no_effect = any(isinstance(marker, NoEffect) for marker in self.info.metadata)
        incidental = getattr(cls, "kind", None) == "dataset" and (Path in types or no_effect)
        self.blank = Setting((), integer=self.integer, incidental=incidental, factory=self.factory)

    def prior(
        self,
        defaults: Mapping[str, Any],
        ranges: Mapping[str, Search],
        situation: Situation,
        adjustments: Sequence[Under] = (),
    ) -> Prior:
        """Return its default and range under a protocol's `defaults` and `ranges`."""
        metadata, domains = [*self.info.metadata, *adjustments], situation.domains
        prior = Prior(self.factory, next((m for m in metadata if isinstance(m, Search)), None))
        usual = [situation.regime] if situation.space else [situation.regime, "default"]
        prior = prior.under(situation.markers(metadata, *usual), domains)
        if self.key in defaults:
            default = defaults[self.key]
            is_number = type(default) in (int, float) and not self.integer
            prior = prior.around(float(default) if is_number else default, self._allows)
        if self.key in ranges:
            prior = replace(prior, search=ranges[self.key])
        return prior.under(situation.markers(metadata, situation.space), domains)

    def left_out(self, prior: Prior, moves: Collection[int]) -> Setting:
        """Resolve a setting that the spec does not give. `moves` are the sides that may move."""
        value = Value(None, None) if prior.default is None else self._check(prior.default)
        search = prior.search
        floor, ceiling = (
            reach(search, side, self._allows) if search and side in moves else None
            for side in (-1, 1)
        )
        setting = replace(self.blank, values=(value,), search=search, unit=prior.unit)
        return setting if self.integer else replace(setting, floor=floor, ceiling=ceiling)

    def written(self, form: Any, prior: Prior) -> Setting:
        setting, default = replace(self.blank, written=True), prior.default
        if not isinstance(form, dict) or (self._is_table() and not form.keys() & set(_FORMS)):
            return replace(setting, values=(self._check(form),))
        for key in form.keys() - set(_FORMS):
            raise UserError(f"{self.where}.{key} is not part of a range. {suggest(key, _FORMS)}")
        if form.keys() == {"grid"}:
            return replace(setting, values=self._list(form, "grid"), grid=True)
        if form.keys() == {"choices"}:
            values = self._list(form, "choices")
            first = next((value for value in values if value.written == default), values[0])
            return replace(
                setting, values=(first,), search=Search(choices=[v.used for v in values])
            )
        low, high, log = self._range(form)
        search = Search(low, high, log)
        if "log" not in form and (declared := self._declared_scale(prior)):
            complement = declared.complement and high < 1
            search = Search(low, high, declared.log and low > 0, complement=complement)
        inside = min(max(default, low), high) if isinstance(default, int | float) else low
        return replace(setting, values=(self._check(inside),), search=search)

    def _declared_scale(self, prior: Prior) -> Search | None:
        return prior.search or next((m for m in self.info.metadata if isinstance(m, Search)), None)

    def _allows(self, value: float) -> bool:
        try:
            self.adapter.validate_python(value)
        except ValidationError:
            return False
        return True

    def _is_table(self) -> bool:
        return dict in leaf_types(self.info.annotation)

    def _list(self, form: Mapping[str, Any], key: str) -> tuple[Value, ...]:
        if not isinstance(form[key], list) or not form[key]:
            raise UserError(f"{self.where}.{key} must be a list of one or more values.")
        values = tuple(self._check(item) for item in form[key])
        if len({repr(value.used) for value in values}) < len(values):
            raise UserError(f"{self.where}.{key} repeats a value.")
        return values

    def _range(self, form: Mapping[str, Any]) -> tuple[float, float, bool]:
        if form.keys() - {"log"} != {"low", "high"}:
            raise UserError(
                f"{self.where} takes a value, {{ low = ..., high = ... }}, "
                "{ choices = [...] } or { grid = [...] }."
            )
        low, high = self._check(form["low"]).used, self._check(form["high"]).used
        log = form.get("log", False)
        if not {type(low), type(high)} <= {int, float}:
            raise UserError(f"{self.where} is not a number, so use choices in place of a range.")
        if not isinstance(log, bool):
            raise UserError(f"{self.where}.log must be true or false, without quotes.")
        if low >= high:
            raise UserError(
                f"{self.where} needs low < high, but has {low} and {high}. "
                f"To pin it, write {self.key} = {low}."
            )
        if log and low <= 0:
            raise UserError(f"{self.where} has log = true, so low must be above 0.")
        if self.integer:
            try:
                self._check(low + 1)
            except UserError as error:
                raise UserError(f"{error} Use {{ choices = [...] }} in place of a range.") from None
        return low, high, log

    def _check(self, value: Any) -> Value:
        if self.integer and isinstance(value, float) and value.is_integer():
            value = int(value)  # steps = 1e4
        try:
            # Strict JSON takes lists for tuples and text for paths, but no text for a boolean.
            valid = self.adapter.validate_json(json.dumps(value, allow_nan=False), strict=True)
        except ValidationError as error:
            raise UserError(f"{self.where} cannot be {value!r}: {reason(error)}.") from None
        except (TypeError, ValueError):
            raise UserError(f"{self.where} cannot be {value}.") from None
        written = self.adapter.dump_python(valid, mode="json")
        if isinstance(valid, tuple | list) and valid and all(isinstance(p, Path) for p in valid):
            return Value([str(beside(self.folder, path)) for path in valid], written)
        if isinstance(valid, Path) or FolderOrName in self.info.metadata:
            path = beside(self.folder, valid)
            if isinstance(valid, Path) or path.is_dir():
                return Value(str(path), written)
            if valid.startswith((".", "/", "~")):
                raise UserError(f"{self.where}: there is no folder {path}.")
        return Value(written, written)


def beside(folder: Path, path: Path | str) -> Path:
    """Resolve a path that a spec in `folder` gives."""
    try:
        return (folder / Path(path).expanduser()).resolve()
    except (ValueError, RuntimeError) as error:
        raise UserError(f"{str(path)!r} is not a path: {error}") from None


@cache
def adapter(cls: type[Settings], key: str) -> TypeAdapter[Any]:
    info = cls.model_fields[key]
    return TypeAdapter(Annotated[info.annotation, *info.metadata, None])  # type: ignore[arg-type]


def leaf_types(annotation: Any) -> set[Any]:
    """Return the types that a union or an `Annotated` allows; a container counts as itself."""
    origin = getattr(annotation, "__origin__", None)
    if origin in (dict, list, tuple):
        return {origin}
    if hasattr(annotation, "__metadata__"):
        return leaf_types(origin)
    members = get_args(annotation)
    return set().union(*map(leaf_types, members)) if members else {annotation}
