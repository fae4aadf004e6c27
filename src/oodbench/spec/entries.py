"""Checking one entry's settings against the plugin that owns them."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path
from typing import Annotated, Any, get_args

from pydantic import TypeAdapter, ValidationError

from oodbench.plugin import registry
from oodbench.plugin.settings import FolderOrName, Search, Settings
from oodbench.util.errors import UserError, suggest
from oodbench.util.tomlfile import reason

DATASET_KEYS = ("label", "test", "model", "train", "optimizers", "algorithms")
"""What a dataset's entry holds besides its plugin's settings."""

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
    is_path: bool = False
    factory: Any = None
    """The default that the class itself declares."""


@dataclass(frozen=True)
class Resolver:
    """Turns entries into settings by dotted key, under one dataset's protocol."""

    folder: Path
    defaults: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)

    def plugin(
        self, kind: str, entry: Any, where: str, inherited: Mapping[str, Any] | None = None
    ) -> dict[str, Setting]:
        """Resolve `{"name": ..., **settings}`. `where` is its key in the spec, for errors."""
        if not isinstance(entry, dict) or not isinstance(name := entry.get("name"), str):
            raise UserError(f'{where} needs a name, as in name = "...". See: oodbench plugins')
        try:
            cls = registry.load(kind, name)
        except UserError as error:
            raise UserError(f"{where}.name: {error}") from None
        given = {key: value for key, value in entry.items() if key != "name"}
        defaults = {**self.defaults.get(name, {}), **(inherited or {})}
        named = {"name": Setting((Value(name, name),))}
        return named | self.settings(cls, given, where, name, defaults)

    def settings(
        self,
        cls: type[Settings],
        given: Mapping[str, Any],
        where: str,
        owner: str,
        defaults: Mapping[str, Any],
    ) -> dict[str, Setting]:
        """Resolve every field of a class: as given, else by the protocol, else as declared."""
        for key in given:
            if key not in cls.model_fields:
                top = where.count(".") == 0
                others = DATASET_KEYS if top and where.startswith("datasets") else ("label",) * top
                raise UserError(
                    f'{where}.{key} is not a setting of "{owner}".\n  '
                    f"{suggest(key, [*cls.model_fields, *others])} "
                    f"To see them all: oodbench show {owner}"
                )
        resolved: dict[str, Setting] = {}
        for key, info in cls.model_fields.items():
            if info.is_required() and key not in given and key not in defaults:
                raise UserError(f"{where}.{key} is required. See: oodbench show {owner}")
            if kind := registry.nested_kind(cls, key):
                inner = self._nested(kind, info.default, given, defaults, key, f"{where}.{key}")
                resolved |= {f"{key}.{name}": setting for name, setting in inner.items()}
            else:
                one = _Field(cls, key, f"{where}.{key}", self.folder)
                resolved[key] = one.resolve(given, defaults)
        return resolved

    def _nested(
        self,
        kind: str,
        declared: Any,
        given: Mapping[str, Any],
        defaults: Mapping[str, Any],
        key: str,
        where: str,
    ) -> dict[str, Setting]:
        default = dict(defaults.get(key, {}))
        if "name" not in default and isinstance(declared, Settings):
            chosen = declared.model_dump(mode="json", exclude_unset=True)
            default = {"name": registry.name_of(declared), **chosen, **default}  # type: ignore[arg-type]
        name = default.pop("name", None)
        entry = as_entry(given.get(key, {}), name)
        inherits = isinstance(entry, dict) and entry["name"] == name
        return self.plugin(kind, entry, where, default if inherits else None)


def as_entry(entry: Any, default_name: str | None) -> Any:
    """Expand the short forms of a nested plugin: a bare name, or settings without one."""
    if isinstance(entry, str):
        return {"name": entry}
    return {"name": default_name} | entry if isinstance(entry, dict) else entry


class _Field:
    """One setting of one class, at one place in the spec."""

    def __init__(self, cls: type[Settings], key: str, where: str, folder: Path) -> None:
        self.key, self.where, self.folder = key, where, folder
        self.info = cls.model_fields[key]
        self.adapter = adapter(cls, key)
        types = leaf_types(self.info.annotation)
        self.integer = int in types and float not in types
        self.is_path = Path in types

    def resolve(self, given: Mapping[str, Any], defaults: Mapping[str, Any]) -> Setting:
        factory = None
        if not self.info.is_required():
            declared = self.info.get_default(call_default_factory=True)
            factory = self.adapter.dump_python(declared, mode="json", warnings=False)
        default = defaults.get(self.key, factory)
        setting = Setting((), integer=self.integer, is_path=self.is_path, factory=factory)
        if self.key not in given:
            search = next((m for m in self.info.metadata if isinstance(m, Search)), None)
            value = Value(None, None) if default is None else self._check(default)
            return replace(setting, values=(value,), search=search)
        form = given[self.key]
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
        inside = min(max(default, low), high) if isinstance(default, int | float) else low
        return replace(setting, values=(self._check(inside),), search=Search(low, high, log))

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
        if isinstance(valid, Path) or FolderOrName in self.info.metadata:
            path = (self.folder / Path(valid).expanduser()).resolve()
            if isinstance(valid, Path) or path.is_dir():
                return Value(str(path), written)
            if valid.startswith((".", "/", "~")):
                raise UserError(f"{self.where}: there is no folder {path}.")
        return Value(written, written)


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
