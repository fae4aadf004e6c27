"""A JSON Schema of the spec, from which editors complete keys and mark mistakes.

It knows each setting's type and bounds. Rules that span settings are left to `load_study`.
"""

import inspect
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from oodbench.plugin import registry
from oodbench.plugin.protocol import Train
from oodbench.plugin.settings import Settings
from oodbench.spec.fields import adapter, leaf_types
from oodbench.spec.file import Spec
from oodbench.util.errors import UserError

Schema = dict[str, Any]

_REFERENCE = "#/definitions/{model}"


def spec_schema() -> Schema:
    schema = Spec.model_json_schema(ref_template=_REFERENCE)
    definitions = schema.pop("$defs")
    label = {"type": "string", "description": "Tells two entries of one plugin apart."}
    only = _list({"type": "string"}) | {"description": "Labels of the only ones to cross with."}
    domain = {"type": ["string", "integer"]}
    test = {"anyOf": [domain, _list({"anyOf": [domain, _list(domain)]})]}
    definitions["train"] = _table(_settings(Train, definitions, searched=True))
    definitions["SearchSettings"] = _search(definitions["SearchSettings"], definitions)
    own_keys: dict[str, Schema] = {
        "dataset": {
            "test": test | {"description": 'The held-out domain, a list of them, or "each".'},
            "model": _nested("model"),
            "unlabeled": {"type": "boolean", "description": "Offer the held-out domain's inputs."},
            "train": _reference("train"),
            "optimizers": only,
            "algorithms": only,
        },
        "optimizer": {"train": _reference("train")},
        "algorithm": {"train": _reference("train"), "optimizers": only},
    }
    for kind in registry.KINDS:
        names, cases = list(registry.catalogue().entries[kind]), []
        for name, cls in _loadable(kind):
            keys = {"name": {}, "label": label} | own_keys.get(kind, {})
            keys |= _settings(cls, definitions, searched=kind != "dataset")
            cases.append(
                {
                    "if": {"properties": {"name": {"const": name}}, "required": ["name"]},
                    "then": _table(keys) | {"description": inspect.cleandoc(cls.__doc__ or "")},
                }
            )
        definitions[f"{kind}-name"] = {"enum": names}
        named = {"name": _reference(f"{kind}-name")}
        definitions[kind] = {"type": "object", "properties": named, "allOf": cases}
        if entries := schema["properties"].get(f"{kind}s"):
            entries["items"] = {"allOf": [_reference(kind)], "required": ["name"]}
    return (
        {"$schema": "http://json-schema.org/draft-07/schema#"}
        | schema
        | {
            "title": "oodbench spec",
            "required": ["datasets"],
            "definitions": definitions,
        }
    )


def _search(common: Schema, definitions: Schema) -> Schema:
    """Add the names of the installed searches, and the keys of any of them."""
    keys: Schema = {}
    for _, cls in _loadable("search"):
        own = cls.model_json_schema(ref_template=_REFERENCE)
        definitions |= own.get("$defs", {})
        keys |= own["properties"]
    common["properties"]["name"]["enum"] = registry.names("search")
    return _table(keys | common["properties"])


def _loadable(kind: str) -> Iterator[tuple[str, type[Settings]]]:
    for name in registry.catalogue().entries[kind]:
        with suppress(UserError):  # one broken package must not cost the others their schema
            yield name, registry.load(kind, name)


def _settings(cls: type[Settings], definitions: Schema, searched: bool) -> Schema:
    """Return the forms that each setting may take."""
    keys: Schema = {}
    for key, field in cls.model_fields.items():
        keys[key] = {"description": field.description or ""}
        if kind := registry.nested_kind(cls, key):
            keys[key] |= _nested(kind)
            continue
        value = adapter(cls, key).json_schema(ref_template=_REFERENCE)
        definitions |= value.pop("$defs", {})
        forms = [value, _table({"grid": _list(value)}, "grid")]
        if searched:
            forms.append(_table({"choices": _list(value)}, "choices"))
        if searched and leaf_types(field.annotation) & {int, float}:
            ends = {"low": value, "high": value, "log": {"type": "boolean"}}
            forms.append(_table(ends, "low", "high"))
        keys[key]["anyOf"] = forms
    return keys


def _nested(kind: str) -> Schema:
    return {"anyOf": [_reference(f"{kind}-name"), _reference(kind)]}


def _reference(name: str) -> Schema:
    return {"$ref": _REFERENCE.format(model=name)}


def _list(item: Schema) -> Schema:
    return {"type": "array", "items": item, "minItems": 1}


def _table(keys: Schema, *required: str) -> Schema:
    closed = {"type": "object", "properties": keys, "additionalProperties": False}
    return closed | {"required": list(required)}
