"""Finding plugins by name. One package's fault never hides another package's plugins."""

import inspect
import pkgutil
import sys
import traceback
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from functools import cache
from importlib.metadata import entry_points
from pathlib import Path
from types import ModuleType
from typing import Any

import pluggy

from oodbench import hooks
from oodbench.plugin.settings import Plugin, Search
from oodbench.util.errors import UserError, suggest
from oodbench.util.hashing import digest
from oodbench.util.stalls import watched

KINDS = ("dataset", "model", "optimizer", "algorithm")
"""The kinds of plugin that a trial is made of."""
PLURALS = {kind: f"{kind}s" for kind in KINDS} | {
    "search": "searches",
    "table": "tables",
    "plot": "plots",
}
"""Every kind, and the last word of its hook."""

OURS = "oodbench"
RESERVED = {
    "dataset": """rotated-digits colored-digits rotated-mnist colored-mnist pacs vlcs office-home
        terra-incognita domain-net backgrounds amazon civilcomments waterbirds camelyon17 cmnist
        cbmnist sem image-folder table""",
    "model": "linear mlp convnet timm transformers",
    "optimizer": "sgd momentum nesterov rmsprop adam adamw muon",
    "algorithm": "erm irm eiil reiil rei-werm groupdro vrex coral mixup jtt dfr",
    "search": "smac hyperband random none",
}
"""Names that no other package has ever had. Any later built-in yields its name to a user's."""

_FAULTS = (Exception, SystemExit)  # a script that calls sys.exit, or parses its arguments


@dataclass(frozen=True)
class Entry:
    kind: str
    name: str
    target: str  # "module:Class"
    package: str

    def __str__(self) -> str:
        return f'The {self.kind} "{self.name}" of package {self.package}'


@dataclass
class Catalogue:
    entries: dict[str, dict[str, Entry]] = field(default_factory=lambda: {k: {} for k in PLURALS})
    problems: list[str] = field(default_factory=list)
    contested: dict[tuple[str, str], str] = field(default_factory=dict)
    displaced: dict[tuple[str, str], Entry] = field(default_factory=dict)
    """The built-ins whose names a user's plugin has, each under its new name."""
    files: dict[Path, str] = field(default_factory=dict)
    """The digest of each file that `add_file` has loaded."""
    sources: dict[Path, bytes] = field(default_factory=dict)

    def add(self, hook_module: object, package: str) -> None:
        """Take in the names that a module's hooks return."""
        manager = pluggy.PluginManager("oodbench")
        manager.add_hookspecs(hooks)
        manager.register(hook_module)
        manager.check_pending()
        for kind, plural in PLURALS.items():
            for names in getattr(manager.hook, f"oodbench_{plural}")():
                for name, target in names.items():
                    self._claim(Entry(kind, name, target, package))

    def _claim(self, entry: Entry) -> None:
        if not isinstance(entry.target, str):
            raise TypeError(f'"{entry.name}" must map to text such as "module:Class"')
        entries = self.entries[entry.kind]
        first = entries.setdefault(entry.name, entry)
        if first == entry:
            return
        if first.package == OURS and entry.name not in RESERVED.get(entry.kind, "").split():
            moved = replace(first, name=f"{OURS}-{first.name}")
            entries[entry.name], entries[moved.name] = entry, moved
            self.displaced[entry.kind, entry.name] = moved
            return
        problem = (
            f'Package {entry.package} adds the {entry.kind} "{entry.name}", a name that '
            f"{first.package} has taken. Rename it or uninstall one of them."
        )
        self.problems.append(problem)
        if first.package != OURS:  # nobody can say which is meant
            self.contested[entry.kind, entry.name] = problem

    def forget(self, package: str) -> None:
        """Drop a package's names, which go back to any built-in that had them."""
        for kind, entries in self.entries.items():
            for name in [name for name, entry in entries.items() if entry.package == package]:
                del entries[name]
                if moved := self.displaced.pop((kind, name), None):
                    entries[name] = replace(entries.pop(moved.name), name=name)


@cache
def catalogue() -> Catalogue:
    """Return every installed plugin's name, without importing its class."""
    found = Catalogue()
    points = [(p.dist.name if p.dist else p.name, p) for p in entry_points(group="oodbench")]
    for package, point in sorted(points, key=lambda pair: (pair[0] != OURS, pair[0])):
        try:
            with _watching(f"Package {package}"):
                found.add(point.load(), package)
        except _FAULTS as error:
            found.problems.append(f"Package {package} failed to load: {_describe(error)}")
    return found


def use_files(sources: Mapping[Path, bytes | None]) -> dict[Path, bytes]:
    """Take in one study's plugin files, and return their sources.

    Those of an earlier study in this process are dropped, as they may hold a built-in's name.
    """
    if catalogue().files.keys() - {path.resolve() for path in sources}:
        catalogue.cache_clear()
    return {path: add_file(path, source) for path, source in sources.items()}


def add_file(path: Path, source: bytes | None = None) -> bytes:
    """Take in the hooks of one Python file, as if it were an installed package.

    Return its source. Workers are given that, so editing the file changes no running study.
    """
    known, path = catalogue(), path.resolve()
    if source is None:
        if not path.is_file() or path.suffix != ".py":
            raise UserError(f"There is no Python file {path}.")
        source = path.read_bytes()
    content = digest(source)
    if known.files.get(path) == content:
        return source
    # A worker that outlives its study meets files that have been edited or moved.
    known.forget(path.name)
    module = ModuleType(f"oodbench_file_{content}")
    module.__file__ = str(path)
    sys.modules[module.__name__] = module
    problems = len(known.problems)
    try:
        with _watching(str(path)):
            exec(compile(source, path, "exec"), vars(module))
            known.add(module, path.name)
    except _FAULTS as error:
        frames = traceback.extract_tb(error.__traceback__)
        lines = [f", line {frame.lineno}," for frame in frames if frame.filename == str(path)]
        raise UserError(
            f"{path}{''.join(lines[-1:])} failed to load: {_describe(error)}"
        ) from error
    if known.problems[problems:]:
        raise UserError(known.problems[-1])
    if not any(e.package == path.name for of in known.entries.values() for e in of.values()):
        raise UserError(
            f"{path} adds no plugin. It needs a function such as oodbench_algorithms, "
            'under @hookimpl, that returns {"NAME": f"{__name__}:CLASS"}.'
        )
    known.files[path], known.sources[path] = content, source
    return source


def find(kind: str, name: str) -> Entry:
    """Look up a name, or say which was probably meant."""
    known = catalogue()
    if problem := known.contested.get((kind, name)):
        raise UserError(problem)
    if name not in known.entries[kind]:
        lines = [f'There is no {kind} "{name}". {suggest(name, known.entries[kind])}']
        raise UserError("\n  ".join(lines + known.problems))
    return known.entries[kind][name]


def find_any(name: str, among: Sequence[str] = KINDS) -> list[Entry]:
    """Look up a name in several kinds."""
    entries = catalogue().entries
    kinds = [kind for kind in among if name in entries[kind]]
    if not kinds:
        names = [name for kind in among for name in entries[kind]]
        lines = [f'There is no plugin "{name}". {suggest(name, names)}']
        lines.append("For a plugin in a file, give its name and --plugin FILE.")
        raise UserError("\n  ".join(lines + catalogue().problems))
    return [find(kind, name) for kind in kinds]


def load(kind: str, name: str) -> type[Any]:
    """Import a plugin's class and check that it fits its kind."""
    return _load(find(kind, name))


def names(kind: str) -> list[str]:
    """Return the names of one kind, built-in ones first."""
    return list(catalogue().entries[kind])


def load_function(kind: str, name: str) -> Callable[..., Any]:
    """Import a table or a plot."""
    entry = find(kind, name)
    if not callable(function := _import(entry)):
        raise UserError(f"{entry} must be a function.")
    return function


def build(kind: str, settings: Mapping[str, Any]) -> Any:
    """Make a plugin from `{"name": ..., **settings}`, nested plugins included."""
    cls = load(kind, settings["name"])
    values = {key: value for key, value in settings.items() if key != "name"}
    for key, value in values.items():
        if key in cls.model_fields and (nested := nested_kind(cls, key)):
            values[key] = build(nested, value)
    return cls(**values)


def nested_kind(cls: type[Any], setting: str) -> str | None:
    """Return the kind of plugin that a setting holds, if it holds one."""
    annotation = cls.model_fields[setting].annotation
    return annotation.kind if _is_plugin(annotation) else None


def name_of(plugin: Plugin) -> str:
    """Return the name under which a plugin's class is registered."""
    cls = type(plugin)
    for entry in catalogue().entries[plugin.kind].values():
        if entry.target.endswith(f":{cls.__name__}") and _load(entry) is cls:
            return entry.name
    raise UserError(f"{cls.__module__}:{cls.__name__} is used as a default but has no name.")


def _import(entry: Entry) -> Any:
    try:
        with _watching(str(entry)):
            return pkgutil.resolve_name(entry.target)
    except _FAULTS as error:
        raise UserError(f"{entry} failed to import: {_describe(error)}") from error


@cache
def _load(entry: Entry) -> type[Any]:
    cls = _import(entry)
    if not _is_plugin(cls) or getattr(cls, "kind", None) != entry.kind:
        base = "search.Strategy" if entry.kind == "search" else entry.kind.title()
        raise UserError(f"{entry} must subclass oodbench.api.{base}.")
    if missing := sorted(cls.__abstractmethods__):
        raise UserError(f"{entry} does not define {' or '.join(missing)}.")
    for key, setting in cls.model_fields.items():
        if isinstance(setting.default, Search):
            raise UserError(f"{entry} must declare {key}: Annotated[TYPE, Search(...)] = DEFAULT.")
    takes = inspect.signature(cls.__init__).parameters
    if not any(one.kind is one.VAR_KEYWORD for one in takes.values()):
        raise UserError(f"{entry} defines __init__. Declare its settings as fields instead.")
    interface = next(base for base in reversed(cls.__mro__) if "kind" in vars(base))
    for name, method in vars(interface).items():
        if inspect.isfunction(method) and not name.startswith(("_", "model_")):
            expected = list(inspect.signature(method).parameters)
            try:
                inspect.signature(getattr(cls, name)).bind(*expected)
            except TypeError:
                raise UserError(f"{entry} must define {name}({', '.join(expected)}).") from None
    return cls


def _watching(culprit: str) -> AbstractContextManager[None]:
    """Name code that hangs while it loads, such as a script that trains or waits for input."""
    return watched(f"{culprit}, while loading,", sign_of_life=lambda: None)


def _is_plugin(cls: Any) -> bool:
    return isinstance(cls, type) and issubclass(cls, Plugin)


def _describe(error: BaseException) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())}"
