"""Checking one entry's settings against the plugin that owns them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from oodbench.plugin import registry
from oodbench.plugin.settings import OnlyWith, Search, Settings, Under
from oodbench.spec.fields import Field, Setting, Value
from oodbench.spec.ranges import Situation
from oodbench.util.errors import UserError, suggest

Group = dict[str, Setting]
"""Settings by dotted key."""


@dataclass(frozen=True)
class Resolver:
    """Turns entries into settings by dotted key, under one dataset's protocol."""

    folder: Path
    defaults: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    ranges: Mapping[str, Mapping[str, Search]] = field(default_factory=dict)
    situation: Situation = field(default_factory=Situation)
    adjustments: Mapping[str, Sequence[Under]] = field(default_factory=dict)
    """Markers that the cell's algorithm adds to settings, by the setting's name."""

    def plugin(
        self,
        kind: str,
        entry: Any,
        where: str,
        inherited: Mapping[str, Any] | None = None,
        others: Sequence[str] = (),
    ) -> Group:
        """Resolve `{"name": ..., **settings}`. `where` is its key in the spec, for errors.

        `others` are keys that the entry may hold besides, and that the caller reads.
        """
        cls = plugin_class(kind, entry, where)
        name = entry["name"]
        given = {key: value for key, value in entry.items() if key not in ("name", *others)}
        defaults = {**self.defaults.get(name, {}), **(inherited or {})}
        named = {"name": Setting((Value(name, name),))}
        return named | self.settings(cls, given, where, name, defaults, others)

    def settings(
        self,
        cls: type[Settings],
        given: Mapping[str, Any],
        where: str,
        owner: str,
        defaults: Mapping[str, Any],
        others: Sequence[str] = (),
    ) -> Group:
        """Resolve every field of a class: as given, else by the protocol, else as declared."""
        for key in given:
            if key not in cls.model_fields:
                raise UserError(
                    f'{where}.{key} is not a setting of "{owner}".\n  '
                    f"{suggest(key, [*cls.model_fields, *others])} "
                    f"To see them all: oodbench show {owner}"
                )
        ranges = self.ranges.get(owner, {})
        for key in ranges.keys() - cls.model_fields.keys():
            raise UserError(f'{where}: the protocol has a range for {key}, which "{owner}" lacks.')
        resolved: Group = {}
        for key, info in cls.model_fields.items():
            if info.is_required() and key not in given and key not in defaults:
                raise UserError(f"{where}.{key} is required. See: oodbench show {owner}")
            if kind := registry.nested_kind(cls, key):
                inner = self._nested(kind, info.default, given, defaults, key, f"{where}.{key}")
                resolved |= {f"{key}.{name}": setting for name, setting in inner.items()}
                continue
            one = Field(cls, key, f"{where}.{key}", self.folder)
            prior = one.prior(defaults, ranges, self.situation, self.adjustments.get(key, ()))
            if key in given:
                resolved[key] = one.written(given[key], prior)
            else:
                resolved[key] = one.left_out(prior, self._moving_sides(cls))
        return resolved | {key: replace(resolved[key], search=None) for key in _idle(cls, resolved)}

    def _moving_sides(self, cls: type[Settings]) -> tuple[int, ...]:
        if self.situation.space:
            return ()
        # Validation tends to favour the weakest form of a method, which is ERM by another name.
        return (1,) if getattr(cls, "kind", None) == "algorithm" else (-1, 1)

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


def plugin_class(kind: str, entry: Any, where: str) -> type[Any]:
    if not isinstance(entry, dict) or not isinstance(entry.get("name"), str):
        raise UserError(f'{where} needs a name, as in name = "...". See: oodbench plugins')
    try:
        return registry.load(kind, entry["name"])
    except UserError as error:
        raise UserError(f"{where}.name: {error}") from None


def _idle(cls: type[Settings], resolved: Group) -> list[str]:
    """Return the settings with a range of their own whose `OnlyWith` no trial can meet."""

    def may_be(setting: Setting, wanted: Any) -> bool:
        values = [value.written for value in setting.values]
        return bool(setting.search) or (values != [None] if wanted is ... else wanted in values)

    return [
        key
        for key, info in cls.model_fields.items()
        if key in resolved and resolved[key].search and not resolved[key].written
        for marker in info.metadata
        if isinstance(marker, OnlyWith)
        and not all(may_be(resolved[k], v) for k, v in marker.values.items() if k in resolved)
    ]
