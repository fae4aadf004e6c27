"""Which code a trial ran. Code that is edited in place is known by a hash of its source."""

import platform
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from functools import cache
from importlib.metadata import PackageNotFoundError, version
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Protocol

from oodbench.plugin import registry
from oodbench.util.hashing import digest
from oodbench.util.places import OODBENCH, is_edited_in_place, is_users_own

_EDITABLE = "+source."
_IMPORT = re.compile(rb"(?:^|[;:])[ \t]*(?:from +(\w+)[\w.]* +import\b|import +([\w., ]+))", re.M)
_DECIDES_TRIALS = ("api", "builtin", "data", "engine", "metrics", "plugin", "search")
_DECIDES_NOTHING = OODBENCH / "builtin/reports"


class Named(Protocol):
    """A plugin's kind, and its name and settings."""

    @property
    def kind(self) -> str: ...
    @property
    def entry(self) -> Mapping[str, Any]: ...


def versions(plugins: Iterable[Named]) -> dict[str, str]:
    """Return the version of Python, and of each package or file behind these plugins."""
    used = {entry.package: _version_of(entry) for entry in _entries(plugins)}
    found = used | {"oodbench": _own(), "torch": _installed("torch"), "smac": _installed("smac")}
    return {"python": platform.python_version()} | dict(sorted(found.items()))


def editable(plugins: Iterable[Named]) -> dict[str, str]:
    """Return those of `versions` that change with every edit."""
    return {name: found for name, found in versions(plugins).items() if _is_hash(found)}


def edits(then: Mapping[str, str], now: Mapping[str, str]) -> list[str]:
    """Name the packages and files that were edited between two results of `versions`."""
    return [name for name in then if name in now and is_edit(then[name], now[name])]


def edited(recorded: Mapping[str, str], plugins: Iterable[Named]) -> list[str]:
    """Name the plugins' packages and files, oodbench apart, edited since a trial ran."""
    alone = registry.catalogue().files.values()  # 0.1 hashed a file without what it imports
    changed = edits(recorded, versions(plugins))
    return [name for name in changed if name != "oodbench" and recorded[name] not in alone]


def is_edit(then: str, now: str) -> bool:
    return then != now and _is_hash(then)


def _is_hash(version: str) -> bool:
    return _EDITABLE in version or ("." not in version and len(version) == len(digest()))


def _entries(plugins: Iterable[Named]) -> Iterator[registry.Entry]:
    pending = [(plugin.kind, plugin.entry) for plugin in plugins]
    for kind, settings in pending:
        yield registry.find(kind, settings["name"])
        cls = registry.load(kind, settings["name"])
        nested = ((registry.nested_kind(cls, key), key) for key in cls.model_fields)
        pending += [(inner, settings[key]) for inner, key in nested if inner and key in settings]


def _version_of(entry: registry.Entry) -> str:
    files = {path.name: source for path, source in registry.catalogue().sources.items()}
    if entry.package in files:
        return _of_file(files[entry.package])
    return _installed(entry.package, re.split("[.:]", entry.target)[0])


# A process keeps the code that it has imported, and so it keeps these too.
@cache
def _of_file(source: bytes) -> str:
    imported = _with_imports(_imports(source))
    return digest(source, imported) if imported else digest(source)


@cache
def _installed(package: str, module: str = "") -> str:
    try:
        number = version(package)
    except PackageNotFoundError:
        return "unknown"
    sources = _with_imports([module]) if module else []
    return number + _EDITABLE + digest(sources) if sources else number


@cache
def _own() -> str:
    """Edits to reports and commands change no trial, and so do not count."""
    if not is_edited_in_place(OODBENCH):
        return _installed("oodbench")
    files = sorted(path for name in _DECIDES_TRIALS for path in (OODBENCH / name).rglob("*.py"))
    sources = [path.read_bytes() for path in files if not path.is_relative_to(_DECIDES_NOTHING)]
    return _installed("oodbench") + _EDITABLE + digest(sources)


def _with_imports(modules: Iterable[str]) -> list[bytes]:
    """Return the source of those that are the user's own, and of all such that they import."""
    pending, sources = list(dict.fromkeys(modules)), []
    for module in pending:
        for path in _files(module):
            with suppress(OSError):  # an editor's lock is a link to nowhere
                sources.append(path.read_bytes())
                pending += dict.fromkeys(m for m in _imports(sources[-1]) if m not in pending)
    return sources


def _files(module: str) -> list[Path]:
    try:
        spec = find_spec(module)
    except (ImportError, ValueError):
        return []
    if spec and spec.submodule_search_locations:
        folders = filter(is_users_own, map(Path, spec.submodule_search_locations))
        return [path for folder in folders for path in sorted(folder.rglob("*.py"))]
    return [Path(spec.origin)] if spec and spec.origin and is_users_own(spec.origin) else []


def _imports(source: bytes) -> Iterator[str]:
    """Yield the top-level names that source imports, also inside its functions."""
    for single, several in _IMPORT.findall(source):
        for clause in (single or several).decode().split(","):
            yield from re.findall(r"^ *(\w+)", clause)
