"""Which code a trial ran. Code that is edited in place is known by a hash of its source."""

import json
import platform
from collections.abc import Iterable, Iterator, Mapping
from functools import cache
from importlib.metadata import PackageNotFoundError, distribution
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Protocol

from oodbench.plugin import registry
from oodbench.util.hashing import digest

_EDITABLE = "+source."


class Named(Protocol):
    """A plugin's kind, and its name and settings."""

    @property
    def kind(self) -> str: ...
    @property
    def entry(self) -> Mapping[str, Any]: ...


def versions(plugins: Iterable[Named]) -> dict[str, str]:
    """Return the version of Python, and of each package or file behind these plugins."""
    used = {entry.package: _version_of(entry) for entry in _entries(plugins)}
    found = {name: _installed(name) for name in ("oodbench", "torch", "smac")} | used
    return {"python": platform.python_version()} | dict(sorted(found.items()))


def editable(plugins: Iterable[Named]) -> dict[str, str]:
    """Return those of `versions` that change with every edit."""
    return {name: found for name, found in versions(plugins).items() if _is_hash(found)}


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
    files = {path.name: content for path, content in registry.catalogue().files.items()}
    return files.get(entry.package) or _installed(entry.package, entry.target)


@cache
def _installed(package: str, target: str = "") -> str:
    try:
        found = distribution(package)
    except PackageNotFoundError:
        return "unknown"
    origin = json.loads(found.read_text("direct_url.json") or "{}")
    in_place = origin.get("dir_info", {}).get("editable") and package != "oodbench"
    top = target.replace(":", ".").partition(".")[0]
    if not (in_place and top and (spec := find_spec(top))):
        return found.version
    folders = map(Path, spec.submodule_search_locations or ())
    sources = [path for folder in folders for path in sorted(folder.rglob("*.py"))]
    return (
        found.version
        + _EDITABLE
        + digest([p.read_bytes() for p in sources or [Path(str(spec.origin))]])
    )
