"""A plugin's settings in words, as `oodbench show` prints them."""

import inspect
import json
import textwrap
from collections.abc import Iterator
from typing import Any, Literal, get_args, get_origin

from oodbench import registry
from oodbench.protocol import Train
from oodbench.settings import OnlyWith, Plugin, Search, Settings, Steps


def describe(name: str) -> str:
    if name == "train":
        return "\n".join(_lines("train", Train))
    return "\n\n".join(
        "\n".join(_lines(f"{name} ({e.kind}, from {e.package})", registry.load(e.kind, name)))
        for e in registry.find_any(name)
    )


def _lines(title: str, cls: type[Settings]) -> Iterator[str]:
    yield title
    yield inspect.cleandoc(cls.__doc__ or "")
    yield "\nSettings" if cls.model_fields else "\nIt has no settings."
    for key, field in cls.model_fields.items():
        default = field.get_default(call_default_factory=True)
        line = f"  {key} (required)" if field.is_required() else f"  {key} = {_value(default)}"
        if get_origin(field.annotation) is Literal:
            line += f"  (one of {', '.join(map(_value, get_args(field.annotation)))})"
        for search in (m for m in field.metadata if isinstance(m, Search)):
            line += f"  (searched: {_range(search)})"
        for beside in (m for m in field.metadata if isinstance(m, OnlyWith)):
            line += f"  (only with {_value(beside.values).strip('{ }')})"
        yield line
        if field.description:
            yield textwrap.indent(textwrap.fill(field.description, 90), " " * 6)
    required = any(field.is_required() for field in cls.model_fields.values())
    if getattr(cls, "kind", None) == "dataset" and not required:
        yield from _protocol(cls())


def _protocol(dataset: Any) -> Iterator[str]:
    protocol = dataset.protocol()
    yield "\nProtocol"
    if domains := dataset.domains():
        yield f"  test = {_value(protocol.test)}  (of {', '.join(map(_value, domains))})"
    yield f"  model = {_value(protocol.model)}"
    yield f"  train = {_value(protocol.train)}"
    if protocol.batch_per_domain:
        yield f"  batch_size is {protocol.batch_per_domain} for each training domain"
    for name, defaults in protocol.defaults.items():
        yield f"  {name} defaults to {_value(defaults)}"


def _range(search: Search) -> str:
    if search.choices is not None:
        return ", ".join(map(_value, search.choices))
    high = (
        f"{search.high.share:g} × steps" if isinstance(search.high, Steps) else f"{search.high:g}"
    )
    return f"{search.low:g} to {high}{', log' if search.log else ''}"


def _value(value: Any) -> str:
    if isinstance(value, Plugin):
        value = {"name": registry.name_of(value), **value.model_dump(exclude_unset=True)}
    if value is ...:
        return "..."
    if isinstance(value, dict):
        return "{ " + ", ".join(f"{key} = {_value(item)}" for key, item in value.items()) + " }"
    return "unset" if value is None else json.dumps(value, default=str, ensure_ascii=False)
