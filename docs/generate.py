"""Write the pages that come from the code: `make docs`. A test fails when they are stale."""

import importlib
import inspect
from collections.abc import Callable, Iterator
from enum import EnumType
from functools import cached_property
from importlib.resources import files
from pathlib import Path
from typing import get_args

import pandas as pd
import typer
from sphinx.pycode import ModuleAnalyzer

from oodbench.cli import app
from oodbench.cluster.description import Slurm
from oodbench.plugin import registry
from oodbench.plugin.protocol import Train
from oodbench.plugin.settings import Settings
from oodbench.report.frames import StudyFrames, load
from oodbench.search import SearchSettings
from oodbench.spec import Spec
from oodbench.spec.compare import Compare
from oodbench.spec.describe import protocol_lines, settings_of

PACKAGES = ("oodbench", "oodbench-optimizers")
NOTICE = "<!-- Written by `make docs`. To change it, edit the docstrings. -->"


def table(rows: list[dict[str, str]]) -> str:
    if not rows:
        return ""
    frame = pd.DataFrame(rows)
    frame = frame.loc[:, frame.any()]
    lines = [list(frame.columns), ["---"] * frame.shape[1], *frame.to_numpy().tolist()]
    cells = ([" ".join(cell.split()).replace("|", r"\|") for cell in line] for line in lines)
    return "\n".join(f"| {' | '.join(line)} |" for line in cells)


def code(text: str) -> str:
    return text and f"`{text}`"


def settings(cls: type[Settings]) -> str:
    """A table of the settings. One that is a table of its own has a section in its place."""
    rows = [
        {
            "Setting": code(one.key),
            "Default": code(one.default) or ("" if "Default:" in one.meaning else "required"),
            "Searched": one.searched,
            "Meaning": one.meaning
            + (one.choices and f" One of {code(one.choices)}.")
            + (one.only_with and f" Only with {code(one.only_with)}."),
        }
        for one in settings_of(cls)
        if cls.model_fields[one.key].annotation not in (Compare, SearchSettings)
    ]
    return table(rows)


def keys() -> Iterator[str]:
    yield "# Keys of a spec"
    yield "[Describe a study](spec.md) explains these. [Plugins](reference.md) have more."
    parts = {"Top level": Spec, "`compare`": Compare, "`search`": SearchSettings, "`train`": Train}
    for title, cls in (parts | {"`slurm`, in a cluster file": Slurm}).items():
        yield f"## {title}"
        yield settings(cls)


def store() -> Iterator[str]:
    yield "# Tables of a study"
    yield "These are in its `results.duckdb`, for [`oodbench sql`](reports.md#sql-and-python)."
    yield f"```sql\n{(files('oodbench.store') / 'schema.sql').read_text('utf-8')}```"


def plugins() -> Iterator[str]:
    yield "# Plugins' settings"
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
    if text := settings(cls):
        owner = first.setdefault(text, entry.name)
        yield text if owner == entry.name else f"Its settings are those of [`{owner}`](#{owner})."
    if lines := list(protocol_lines(cls)):
        yield "\n".join(["```text", *lines, "```"])


def api() -> Iterator[str]:
    yield "# Python API"
    yield "`oodbench.load` reads a study. The rest is all that a [plugin](plugins.md) may import."
    yield "## `oodbench`"
    yield from names({"load": load, "StudyFrames": StudyFrames})
    for part in ("", ".images", ".text", ".tables", ".files", ".search", ".reports"):
        module = importlib.import_module(f"oodbench.api{part}")
        yield f"## `{module.__name__}`"
        yield from names({name: getattr(module, name) for name in sorted(module.__all__)})


def names(named: dict[str, object]) -> Iterator[str]:
    classes = {name: value for name, value in named.items() if inspect.isclass(value)}
    classes = {name: cls for name, cls in classes.items() if is_ours(cls)}
    functions = {name: value for name, value in named.items() if inspect.isfunction(value)}
    yield table([{"Function": call(n, f), "Does": docstring(f)} for n, f in functions.items()])
    if others := [code(name) for name in named if name not in classes | functions]:
        yield f"Constants and types: {', '.join(others)}."
    for name, cls in classes.items():
        listed = [base for base in cls.__mro__[1:] if base in classes.values()]
        yield f"### `{name}`"
        yield docstring(cls) + "".join(f" It extends `{base.__name__}`." for base in listed[:1])
        own = [base for base in cls.__mro__ if not any(issubclass(one, base) for one in listed)]
        found = {
            member: row
            for base in reversed(list(filter(is_ours, own)))
            for member, row in members(base)
            if not member.startswith(("_", "model_"))
            and (row["Meaning"] or not any(hasattr(one, member) for one in listed))
        }
        yield table([row for row in found.values() if row["Meaning"]])
        if plain := [row["Member"] for row in found.values() if not row["Meaning"]]:
            yield f"It {'also ' * (len(plain) < len(found))}has {', '.join(plain)}."


def members(cls: type) -> Iterator[tuple[str, dict[str, str]]]:
    said = ModuleAnalyzer.for_module(cls.__module__).find_attr_docs()
    for name in inspect.get_annotations(cls):
        meaning = " ".join(said.get((cls.__qualname__, name), ()))
        yield name, {"Member": code(name), "Meaning": meaning}
    for name, value in vars(cls).items():
        if isinstance(value, property | cached_property):
            yield name, {"Member": code(name), "Meaning": docstring(value)}
        elif inspect.isfunction(function := getattr(value, "__func__", value)):
            yield name, {"Member": call(name, function), "Meaning": docstring(function)}


def is_ours(cls: type) -> bool:
    return cls.__module__.startswith("oodbench.")


def call(name: str, function: Callable[..., object]) -> str:
    """The signature without its types, which `help()` shows."""
    taken = inspect.signature(function).parameters.values()
    plain = [one.replace(annotation=one.empty) for one in taken if one.name not in ("self", "cls")]
    return code(f"{name}{inspect.Signature(plain)}")


def docstring(value: object) -> str:
    text = inspect.cleandoc(value.__doc__ or "")
    # A dataclass without a docstring has its signature as one.
    return "" if text.startswith(f"{getattr(value, '__name__', '')}(") else text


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
    parts |= {"keys": keys(), "api": api(), "store": store()}
    return {
        f"{name}.md": "\n\n".join([NOTICE, *filter(None, text)]) + "\n"
        for name, text in parts.items()
    }


if __name__ == "__main__":
    for name, text in pages().items():
        Path(__file__).with_name(name).write_text(text, "utf-8")
