"""Reading a spec file, applying `--set`, and validating everything but plugins' settings."""

import tomllib
from collections.abc import Sequence
from copy import deepcopy
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import ConfigDict, Field, PositiveFloat, ValidationError, field_validator

from oodbench.errors import UserError, suggest
from oodbench.search import SearchSettings
from oodbench.settings import Settings

MAX_SPEC_BYTES = 1_000_000

Entries = Annotated[list[dict[str, Any]], Field(min_length=1)]


class Spec(Settings):
    """A spec's top level."""

    model_config = ConfigDict(strict=True)

    name: Annotated[str, Field(min_length=1, max_length=200)]
    """Names the study's folder. Default: the file's name."""
    seeds: Annotated[list[Annotated[int, Field(ge=0, lt=2**31)]], Field(min_length=1)] = [0]
    """Independent repeats of the whole search."""
    search: SearchSettings = SearchSettings()
    select: Literal["id", "last", "leave-one-out", "oracle", "test-max"] = "id"
    """The rule that reports use by default. `leave-one-out` adds the held-out pairs it needs."""
    keep: Literal["best", "all", "none"] = "best"
    """Whose selected weights stay on disk: `best` is one trial per cell and seed."""
    save_every: PositiveFloat = 60.0
    """Seconds between saves of a running trial's resume state."""
    datasets: Entries
    optimizers: Entries = [{"name": "adam"}]
    algorithms: Entries = [{"name": "erm"}]

    @field_validator("name")
    @classmethod
    def _name_is_one_folder(cls, name: str) -> str:
        if name.strip(". ") == "" or any(sign in name for sign in "/\\\0"):
            raise ValueError("it names a folder under runs/, so it cannot be a path")
        return name

    @field_validator("seeds")
    @classmethod
    def _seeds_differ(cls, seeds: list[int]) -> list[int]:
        if len(set(seeds)) < len(seeds):
            raise ValueError("a seed is repeated")
        return seeds


def read_spec(path: Path, overrides: Sequence[str] = ()) -> Spec:
    """Read a spec, with `KEY=VALUE` overrides applied."""
    if not path.is_file():
        raise UserError("there is no such file. For a first spec: oodbench init")
    if path.stat().st_size > MAX_SPEC_BYTES:
        raise UserError(f"a spec may have up to {MAX_SPEC_BYTES:,} bytes.")
    try:
        table = {"name": path.stem} | tomllib.loads(path.read_text("utf-8-sig"))
    except (ValueError, RecursionError) as error:
        raise UserError(f"this is not valid TOML in UTF-8: {error}") from None
    try:
        return Spec.model_validate(with_overrides(table, overrides))
    except ValidationError as error:
        raise UserError(_explain(error)) from None


def with_overrides(table: dict[str, Any], overrides: Sequence[str]) -> dict[str, Any]:
    """Apply `KEY=VALUE` overrides to a table, and return it."""
    for override in overrides:
        key, equals, text = override.partition("=")
        if not equals:
            raise UserError(f"--set {override} needs the form KEY=VALUE.")
        _assign(table, key.strip().split("."), _parse(text.strip()), override)
    return table


def reason(error: ValidationError) -> str:
    """Return what pydantic expected, as one phrase."""
    messages = dict.fromkeys(e["msg"].removeprefix("Value error, ") for e in error.errors())
    phrase = ", or ".join(messages).replace(", or Input should be", ", or")
    return phrase.replace("Input should", "it should")


def _parse(text: str) -> Any:
    """Read a value as TOML. What is not TOML is text, so that shells need no nested quotes."""
    try:
        return tomllib.loads(f"value = {text}")["value"]
    except tomllib.TOMLDecodeError:
        return text


def _assign(node: Any, keys: list[str], value: Any, override: str) -> None:
    key, *rest = keys
    if isinstance(node, list):
        slots: list[Any] = [i for i, item in enumerate(node) if key in ("*", str(i), _label(item))]
        if not slots:
            names = [str(i) for i in range(len(node))] + [n for n in map(_label, node) if n]
            raise UserError(f'--set {override}: there is no entry "{key}". {suggest(key, names)}')
    elif isinstance(node, dict):
        slots = [key]
        if rest and key not in node:
            field = Spec.model_fields.get(key)
            default = field.get_default() if field else None
            node[key] = default if isinstance(default, list) else {}
    else:
        raise UserError(f'--set {override}: {node!r} is a plain value and has no "{key}".')
    for slot in slots:
        if rest:
            _assign(node[slot], rest, value, override)
        else:
            node[slot] = deepcopy(value)


def _label(item: Any) -> str | None:
    return item.get("label", item.get("name")) if isinstance(item, dict) else None


def _explain(error: ValidationError) -> str:
    # A misspelt key also shows up as a missing one, and the misspelling is the cause.
    first = min(error.errors(), key=lambda e: e["type"] != "extra_forbidden")
    location = first["loc"]
    key = ".".join(map(str, location[: 2 if location[0] == "search" else 1]))
    if first["type"] == "extra_forbidden":
        owner = SearchSettings if len(location) > 1 else Spec
        return f"{key} is not a key of a spec. {suggest(str(location[-1]), owner.model_fields)}"
    if key in ("datasets", "optimizers", "algorithms"):
        return f'{key} needs one or more entries, each written as [[{key}]] with name = "...".'
    hint = ""
    if first["type"] == "literal_error":
        hint = " " + suggest(str(first["input"]), first["ctx"]["expected"].split("'")[1::2])
    message = first["msg"].removeprefix("Value error, ").replace("Input should", "it should")
    return f"{key} cannot be {first['input']!r}: {message}.{hint}"
