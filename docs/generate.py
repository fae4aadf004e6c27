"""Write the pages that come from the code: `make docs`. A test fails when they are stale."""

import importlib
import inspect
from collections.abc import Callable, Iterator
from enum import EnumType
from pathlib import Path
from typing import get_args

import pandas as pd
import typer

from oodbench.cli import app
from oodbench.plugin import registry
from oodbench.spec.describe import protocol_lines, settings_of

PACKAGES = ("oodbench", "oodbench-optimizers")
NOTICE = "<!-- Written by `make docs`. To change it, edit the docstrings. -->"


def table(rows: list[dict[str, str]]) -> str:
    frame = pd.DataFrame(rows)
    frame = frame.loc[:, frame.any()]
    lines = [list(frame.columns), ["---"] * frame.shape[1], *frame.to_numpy().tolist()]
    cells = ([" ".join(cell.split()).replace("|", r"\|") for cell in line] for line in lines)
    return "\n".join(f"| {' | '.join(line)} |" for line in cells)


def code(text: str) -> str:
    return text and f"`{text}`"


def plugins() -> Iterator[str]:
    yield "# Plugin reference"
    yield (
        "`oodbench show NAME` prints the same. A setting with a range is searched unless the spec "
        "pins it.\nA dataset's protocol may change other plugins' defaults."
    )
    for kind in (*registry.KINDS, "search"):
        entries = registry.catalogue().entries[kind]
        yield f"## {kind.title()}{'es' if kind == 'search' else 's'}"
        first: dict[str, str] = {}
        for name, entry in entries.items():
            if entry.package in PACKAGES:
                yield f"### `{name}`"
                yield from plugin(entry, first)


def plugin(entry: registry.Entry, first: dict[str, str]) -> Iterator[str]:
    """`first` holds the name under which each table of settings has been printed."""
    cls = registry.load(entry.kind, entry.name)
    origin = f" From `{entry.package}`." if entry.package != "oodbench" else ""
    yield inspect.cleandoc(cls.__doc__ or "") + origin
    rows = [
        {
            "Setting": code(one.key),
            "Default": code(one.default) or "required",
            "Searched": one.searched,
            "Meaning": one.meaning
            + (one.choices and f" One of {code(one.choices)}.")
            + (one.only_with and f" Only with {code(one.only_with)}."),
        }
        for one in settings_of(cls)
    ]
    if rows:
        owner = first.setdefault(text := table(rows), entry.name)
        yield text if owner == entry.name else f"Its settings are those of [`{owner}`](#{owner})."
    if lines := list(protocol_lines(cls)):
        yield "\n".join(["```text", *lines, "```"])


def api() -> Iterator[str]:
    yield "# Python API"
    yield (
        "All that a [plugin](plugins.md) may import. `help()` gives each name's details. "
        "[Reports](reports.md#sql-and-python)\nshows `oodbench.load`, which reads a study."
    )
    for part in ("", ".images", ".text", ".tables", ".files", ".search", ".reports"):
        module = importlib.import_module(f"oodbench.api{part}")
        named = {name: getattr(module, name) for name in sorted(module.__all__)}
        yield f"## `{module.__name__}`"
        told = {name: text for name, value in named.items() if (text := summary(value))}
        yield table([{"Name": code(name), "Is": text} for name, text in told.items()])
        if others := [code(name) for name in named if name not in told]:
            yield f"Also: {', '.join(others)}."


def summary(value: object) -> str:
    own = inspect.isclass(value) or inspect.isfunction(value)
    text = inspect.cleandoc(value.__doc__ or "") if own else ""
    # A dataclass without a docstring has its signature as one.
    return "" if text.startswith(f"{getattr(value, '__name__', '')}(") else text.split("\n\n")[0]


def commands(group: typer.Typer, path: str) -> Iterator[str]:
    if not group.registered_commands and path != "oodbench" and group.registered_callback:
        yield from command(path, group.registered_callback.callback)
    for one in group.registered_commands:
        yield from command(f"{path} {one.callback.__name__}", one.callback)
    for inner in group.registered_groups:
        name = f" {inner.name}" if isinstance(inner.name, str) else ""
        yield from commands(inner.typer_instance, path + name)


def command(path: str, function: Callable[..., None]) -> Iterator[str]:
    yield f"## `{path}`"
    yield inspect.getdoc(function)
    yield table([parameter(one) for one in inspect.signature(function).parameters.values()])


def parameter(one: inspect.Parameter) -> dict[str, str]:
    kind, info = get_args(one.annotation)
    choices = [
        item for part in (kind, *get_args(kind)) if isinstance(part, EnumType) for item in part
    ]
    takes = info.metavar or "|".join(choices) or one.name.upper()
    if isinstance(info, typer.models.OptionInfo):
        flag = info.default if isinstance(info.default, str) else f"--{one.name.replace('_', '-')}"
        takes = flag if kind is bool else f"{flag} {takes}"
    meaning = info.help.replace("<", r"\<")
    if one.default is one.empty:
        meaning = f"Required. {meaning}"
    elif one.default is not None and kind is not bool and info.show_default:
        meaning += f" Default: `{one.default}`."
    return {"Takes": code(takes), "Meaning": meaning}


def pages() -> dict[str, str]:
    about = "Every command takes `--help`. A user's mistake exits non-zero with one message."
    parts = {"reference": plugins(), "commands": ["# Commands", about, *commands(app, "oodbench")]}
    parts["api"] = api()
    return {f"{name}.md": "\n\n".join([NOTICE, *text]) + "\n" for name, text in parts.items()}


if __name__ == "__main__":
    for name, text in pages().items():
        Path(__file__).with_name(name).write_text(text, "utf-8")
