"""A plugin's settings in words, as `oodbench show` prints them."""

import inspect
import json
import textwrap
from collections.abc import Collection, Iterator
from typing import Any, Literal, NamedTuple, get_args, get_origin

from oodbench.plugin import registry
from oodbench.plugin.protocol import Train
from oodbench.plugin.settings import SMALL_IMAGES, OnlyWith, Plugin, Search, Settings, Steps, Under


class Described(NamedTuple):
    """One setting in words. What does not apply is empty, as a required one's default is."""

    key: str
    default: str
    choices: str
    ranges: tuple[str, ...]
    """As declared, and then under each regime or named space that changes it."""
    only_with: str
    meaning: str

    @property
    def searched(self) -> str:
        return "; ".join(filter(None, self.ranges))


def describe(name: str) -> str:
    if name == "train":
        return "\n".join(_lines("train", Train))
    return "\n\n".join(
        "\n".join(_lines(f"{name} ({e.kind}, from {e.package})", registry.load(e.kind, name)))
        for e in registry.find_any(name, (*registry.KINDS, "search"))
    )


def settings_of(cls: type[Settings]) -> Iterator[Described]:
    for key, field in cls.model_fields.items():
        choices = get_args(field.annotation) if get_origin(field.annotation) is Literal else ()
        yield Described(
            key,
            "" if field.is_required() else _value(field.get_default(call_default_factory=True)),
            ", ".join(map(_value, choices)),
            tuple(_ranges(field.metadata)),
            ", ".join(_value(m.values)[2:-2] for m in field.metadata if isinstance(m, OnlyWith)),
            field.description or "",
        )


def protocol_lines(cls: type[Any]) -> Iterator[str]:
    """Yield what a dataset's name alone means. Nothing does for one that needs settings."""
    required = any(field.is_required() for field in cls.model_fields.values())
    if getattr(cls, "kind", None) != "dataset" or required:
        return
    dataset = cls()
    protocol = dataset.protocol()
    if domains := dataset.domains():
        yield f"test = {_value(protocol.test)}  (of {', '.join(map(_value, domains))})"
    yield f"model = {_value(protocol.model)}"
    yield f"train = {_value(protocol.train)}"
    if protocol.batch_per_domain:
        yield f"batch_size is {protocol.batch_per_domain} for each training domain"
    for name, defaults in protocol.defaults.items():
        yield f"{name} defaults to {_value(defaults)}"
    for name, ranges in protocol.ranges.items():
        yield from (f"{name} searches {key} from {_range(one)}" for key, one in ranges.items())


def _lines(title: str, cls: type[Settings]) -> Iterator[str]:
    yield title
    yield inspect.cleandoc(cls.__doc__ or "")
    yield "\nSettings" if cls.model_fields else "\nIt has no settings."
    for one in settings_of(cls):
        notes = {"one of": one.choices, "searched:": one.ranges[0], "only with": one.only_with}
        head = f"  {one.key} = {one.default}" if one.default else f"  {one.key} (required)"
        yield head + "".join(f"  ({words} {text})" for words, text in notes.items() if text)
        if one.meaning:
            yield textwrap.indent(textwrap.fill(one.meaning, 90), " " * 6)
        yield from (f"      - {line}" for line in one.ranges[1:])
    if lines := list(protocol_lines(cls)):
        yield "\nProtocol"
        yield from (f"  {line}" for line in lines)


def _ranges(metadata: list[Any]) -> Iterator[str]:
    yield next((_range(marker) for marker in metadata if isinstance(marker, Search)), "")
    for marker in (marker for marker in metadata if isinstance(marker, Under)):
        when = " or ".join(marker.when)
        when += f" on {_datasets(marker.on)}" if marker.on is not None else ""
        when += f" but not on {_datasets(marker.but)}" if marker.but else ""
        parts = [] if marker.search is ... else [_range(marker.search)]
        parts += [] if marker.default is ... else [f"default {_value(marker.default)}"]
        yield f"{when}: {', '.join(parts)}{' per domain' * marker.per_domain}"


def _datasets(names: Collection[str]) -> str:
    return "MNIST and digits" if names is SMALL_IMAGES else ", ".join(names)


def _range(search: Search | None) -> str:
    if search is None:
        return "not searched"
    if search.choices is not None:
        return ", ".join(map(_value, search.choices))
    high = (
        f"{search.high.share:g} × steps" if isinstance(search.high, Steps) else f"{search.high:g}"
    )
    scale = ", log" if search.log else ", log of 1 − x" if search.complement else ""
    return f"{search.low:g} to {high}{scale}"


def _value(value: Any) -> str:
    if isinstance(value, Plugin):
        value = {"name": registry.name_of(value), **value.model_dump(exclude_unset=True)}
    if value is ...:
        return "..."
    if isinstance(value, dict):
        return "{ " + ", ".join(f"{key} = {_value(item)}" for key, item in value.items()) + " }"
    return "unset" if value is None else json.dumps(value, default=str, ensure_ascii=False)
