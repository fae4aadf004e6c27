"""Reading a spec file, applying `--set`, and validating everything but plugins' settings."""

import tomllib
import unicodedata
from collections.abc import Sequence
from copy import deepcopy
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import Field, PositiveFloat, field_validator

from oodbench.plugin.settings import Settings
from oodbench.search import SearchSettings
from oodbench.spec.compare import Compare
from oodbench.util.errors import UserError, suggest
from oodbench.util.tomlfile import read_toml, validate

_UNSEEN = ("Cc", "Cs", "Zl", "Zp")  # control characters, stray surrogates and line breaks

Entries = Annotated[list[dict[str, Any]], Field(min_length=1)]


class Spec(Settings):
    """A spec's top level."""

    name: Annotated[str, Field(min_length=1, max_length=200)]
    """Names the study's folder. Default: the file's name."""
    seeds: Annotated[list[Annotated[int, Field(ge=0, lt=2**31)]], Field(min_length=1)] = Field([0])
    """Independent repeats of the whole search."""
    search: SearchSettings = SearchSettings()
    compare: Compare = Compare()
    select: Literal["id", "last", "leave-one-out", "oracle", "test-max"] = "id"
    """The rule that reports use by default. `leave-one-out` adds the held-out pairs it needs."""
    keep: Literal["best", "all", "none"] = "best"
    """Whose selected weights stay on disk: `best` is one trial per cell and seed."""
    save_every: PositiveFloat = 60.0
    """Seconds between saves of a running trial's resume state."""
    plugins: list[str] = Field([])
    """Python files whose hooks add plugins, as an installed package's do."""
    datasets: Entries
    optimizers: Entries = Field([{"name": "adam"}])
    algorithms: Entries = Field([{"name": "erm"}])
    exclude: list[Annotated[dict[str, Any], Field(min_length=1)]] = Field([])
    """Cells to leave out, each described by labels and grid values."""

    @field_validator("name")
    @classmethod
    def _name_is_one_folder(cls, name: str) -> str:
        if name.strip(". ") == "" or any(sign in name for sign in "/\\\0"):
            raise ValueError("it names a folder under runs/, so it cannot be a path")
        if odd := [sign for sign in name if sign == "?" or unicodedata.category(sign) in _UNSEEN]:
            raise ValueError(f"it names a folder, so give one without {odd[0]!r}")
        if len(name.encode()) > 240:
            raise ValueError("it names a folder, so it may have up to 240 bytes")
        return name

    @field_validator("seeds")
    @classmethod
    def _seeds_differ(cls, seeds: list[int]) -> list[int]:
        if len(set(seeds)) < len(seeds):
            raise ValueError("a seed is repeated")
        return seeds


def read_spec(path: Path, overrides: Sequence[str] = ()) -> Spec:
    """Read a spec, with `KEY=VALUE` overrides applied."""
    return validate(Spec, with_overrides({"name": path.stem} | read_toml(path), overrides))


def with_overrides(table: dict[str, Any], overrides: Sequence[str]) -> dict[str, Any]:
    """Apply `KEY=VALUE` overrides to a table, and return it."""
    for override in overrides:
        key, equals, text = override.partition("=")
        if not equals:
            raise UserError(f"--set {override} needs the form KEY=VALUE.")
        _assign(table, key.strip().split("."), _parse(text.strip()), override)
    return table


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
