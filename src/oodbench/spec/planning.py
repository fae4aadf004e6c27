"""Crossing a spec's entries into cells, each validated before anything trains."""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from oodbench.plugin import registry
from oodbench.plugin.protocol import Protocol, Train
from oodbench.spec.cells import Cell
from oodbench.spec.entries import DATASET_KEYS, Resolver, Setting, as_entry
from oodbench.spec.file import Spec, read_spec
from oodbench.util.errors import UserError, suggest
from oodbench.util.tomlfile import reason

MAX_CELLS = 20_000
MAX_TRIALS = 2_000_000

Group = dict[str, Setting]
Labelled = tuple[str, Group]


@dataclass(frozen=True)
class Study:
    spec: Spec
    cells: list[Cell]
    plugins: Mapping[Path, bytes]
    """The source of each file that the spec takes plugins from."""
    accept_edits: bool = False
    """Whether finished trials stand although their plugins' code has been edited."""


def load_study(path: Path, overrides: Sequence[str] = ()) -> Study:
    """Read and validate a whole spec. Errors name the file and the key."""
    try:
        spec = read_spec(path, overrides)
        files = ((path.parent / Path(file).expanduser()).resolve() for file in spec.plugins)
        plugins = {file: registry.add_file(file) for file in files}
        cells = _Planner(spec, path.parent).plan()
        question = spec.compare.resolved(cells, len(spec.seeds))
        return Study(spec.model_copy(update={"compare": question}), cells, plugins)
    except UserError as error:
        raise UserError(f"{path}: {error}") from None


class _Planner:
    def __init__(self, spec: Spec, folder: Path) -> None:
        self.spec, self.folder = spec, folder
        self.cells: dict[tuple[str, ...], Cell] = {}
        self.by_id: dict[str, Cell] = {}

    def plan(self) -> list[Cell]:
        if self.spec.select == "leave-one-out" and self.spec.search.learns:
            raise UserError(
                'select = "leave-one-out" compares the same settings across held-out domains, '
                'so it needs search.name = "random" or "none".'
            )
        spec = self.spec
        for entry in (*spec.datasets, *spec.optimizers, *spec.algorithms):
            if isinstance(files := entry.get("plugins"), list) and ".py" in str(files):
                raise UserError("move `plugins` above the first table, or TOML puts it inside one.")
        self._admit(len(spec.datasets) * len(spec.optimizers) * len(spec.algorithms))
        for index, entry in enumerate(spec.datasets):
            self._add_dataset(entry, f"datasets[{index}]")
        return list(self.cells.values())

    def _add_dataset(self, entry: Mapping[str, Any], where: str) -> None:
        own = {k: v for k, v in entry.items() if k not in DATASET_KEYS}
        points = self._dataset_points(own, where, None)
        if self.spec.search.name != "none":
            searching = _build_dataset(points[0], where).protocol().when_searching
            points = self._dataset_points(own, where, searching)
        for point in points:
            dataset = _build_dataset(point, where)
            protocol: Protocol = dataset.protocol()
            resolver = Resolver(self.folder, protocol.defaults)
            label, models = _model(resolver, protocol, entry.get("model", {}), where)
            for model in self._points(models):
                self._cross(entry, where, protocol, list(dataset.domains()), label, point | model)

    def _cross(
        self,
        entry: Mapping[str, Any],
        where: str,
        protocol: Protocol,
        domains: list[str],
        model_label: str,
        base: Group,
    ) -> None:
        """Add the cells of one dataset and model, whose settings are `base`."""
        frozen = base.get("model.frozen")
        resolver = Resolver(self.folder, protocol.defaults)
        if frozen and frozen.values[0].used and protocol.when_frozen is not None:
            resolver = Resolver(self.folder, protocol.when_frozen)
        methods = _methods(resolver, self.spec, entry, where)
        for held_out, auxiliary in self._held_out(entry, protocol, domains, where):
            training = len(domains) - len(held_out)
            train = _train(resolver, protocol, entry.get("train", {}), training, where)
            for algorithm, optimizer in methods:
                labels = {
                    "dataset": _label(entry, where),
                    "test_domain": "+".join(held_out) or "test",
                    "model": model_label,
                    "algorithm": algorithm[0],
                    "optimizer": optimizer[0],
                }
                settings = base | train | algorithm[1] | optimizer[1]
                self._add_grid(Cell(labels, held_out, settings, self.spec.search, auxiliary))

    def _dataset_points(self, own: Any, where: str, defaults: Any) -> list[Group]:
        group = Resolver(self.folder).plugin("dataset", own, where, defaults)
        for key, setting in group.items():
            if setting.search:
                raise UserError(
                    f"{where}.{key} cannot be searched: trials must be scored on the same data. "
                    "Give it one value, or { grid = [...] } for a cell each."
                )
        return list(self._points(_under("dataset", group)))

    def _held_out(
        self, entry: Mapping[str, Any], protocol: Protocol, domains: list[str], where: str
    ) -> list[tuple[tuple[str, ...], bool]]:
        """Return each cell's held-out domains, and whether it serves only leave-one-out."""
        pairs_wanted = self.spec.select == "leave-one-out"
        if pairs_wanted and len(domains) < 3:
            raise UserError(f'{where}: select = "leave-one-out" needs three or more domains.')
        test = entry.get("test", protocol.test)
        if not domains:
            if test not in ("each", "test", ["test"], []):
                raise UserError(f"{where}.test: this dataset's test set is fixed, so leave it out.")
            return [((), False)]
        items = domains if test == "each" else test if isinstance(test, list) else [test]
        sets = [_domains(item, domains, f"{where}.test") for item in items]
        if not sets or len(set(sets)) < len(sets):
            raise UserError(f"{where}.test must name one or more domains, each once.")
        pairs = dict.fromkeys(
            _domains([held[0], other], domains, where)
            for held in sets
            for other in domains
            if pairs_wanted and len(held) == 1 and other != held[0]
        )
        return [(held, False) for held in sets] + [(p, True) for p in pairs if p not in sets]

    def _add_grid(self, template: Cell) -> None:
        for settings in self._points(template.settings):
            variant = ", ".join(f"{k}={s.values[0].written}" for k, s in settings.items() if s.grid)
            cell = replace(
                template, labels={**template.labels, "variant": variant}, settings=settings
            )
            named = self.cells.setdefault(tuple(cell.labels.values()), cell)
            if named is not cell or self.by_id.setdefault(cell.id, cell) is not cell:
                raise UserError(
                    f'two entries give the cell {cell}. Tell them apart with label = "...".'
                )
            params = cell.params()
            for kind in ("model", "optimizer", "algorithm"):
                _build(kind, params[kind], f'{kind} "{cell.labels[kind]}"')

    def _points(self, group: Mapping[str, Setting]) -> Iterator[Group]:
        grids = {key: setting for key, setting in group.items() if setting.grid}
        self._admit(len(self.cells) + math.prod(len(s.values) for s in grids.values()))
        for values in itertools.product(*(setting.values for setting in grids.values())):
            point = zip(grids.items(), values, strict=True)
            yield {**group, **{key: replace(s, values=(value,)) for (key, s), value in point}}

    def _admit(self, cells: int) -> None:
        search = self.spec.search
        trials = cells * len(self.spec.seeds) * (1 if search.name == "none" else search.trials)
        if cells > MAX_CELLS or trials > MAX_TRIALS:
            raise UserError(
                f"this study has at least {cells:,} cells and {trials:,} trials. The limits are "
                f"{MAX_CELLS:,} and {MAX_TRIALS:,}: shrink a grid, or split it into studies."
            )


def _methods(
    resolver: Resolver, spec: Spec, dataset: Mapping[str, Any], where: str
) -> list[tuple[Labelled, Labelled]]:
    """Resolve the pairs of algorithm and optimizer that a dataset's entry crosses with."""
    algorithms, optimizers = (
        [_labelled(resolver, kind, entry, f"{kind}s[{i}]") for i, entry in enumerate(entries)]
        for kind, entries in (("algorithm", spec.algorithms), ("optimizer", spec.optimizers))
    )
    allowed = _only(dataset, "algorithm", algorithms, where)
    allowed += _only(dataset, "optimizer", optimizers, where)
    pairs = [
        (algorithm, optimizer)
        for i, (algorithm, entry) in enumerate(zip(algorithms, spec.algorithms, strict=True))
        for optimizer in _only(entry, "optimizer", optimizers, f"algorithms[{i}]")
        if algorithm in allowed and optimizer in allowed
    ]
    if not pairs:
        raise UserError(f"{where}: none of its algorithms crosses with any of its optimizers.")
    return pairs


def _only(entry: Mapping[str, Any], kind: str, found: list[Labelled], where: str) -> list[Labelled]:
    """Keep those that an entry lists under `optimizers` or `algorithms`, if it has that key."""
    labels = [label for label, _ in found]
    wanted = entry.get(f"{kind}s", labels)
    if not isinstance(wanted, list) or not wanted:
        raise UserError(f'{where}.{kind}s must be a list of labels, such as ["{labels[0]}"].')
    for label in wanted:
        if label not in labels:
            hint = suggest(str(label), labels)
            raise UserError(f'{where}.{kind}s: the spec has no {kind} "{label}". {hint}')
    return [(label, group) for label, group in found if label in wanted]


def _labelled(resolver: Resolver, kind: str, entry: Any, where: str) -> Labelled:
    ours = ("label", "optimizers") if kind == "algorithm" else ("label",)
    own = {k: v for k, v in entry.items() if k not in ours} if isinstance(entry, dict) else entry
    group = resolver.plugin(kind, own, where)
    return _label(entry, where), _under(kind, group)


def _model(resolver: Resolver, protocol: Protocol, given: Any, where: str) -> Labelled:
    entry = as_entry(given, protocol.model["name"])
    if isinstance(entry, dict) and entry["name"] == protocol.model["name"]:
        entry = {**protocol.model, **entry}
    return _labelled(resolver, "model", entry, f"{where}.model")


def _train(resolver: Resolver, protocol: Protocol, given: Any, domains: int, where: str) -> Group:
    if not isinstance(given, dict):
        raise UserError(f"{where}.train must be a table, such as {{ steps = 200 }}.")
    defaults = dict(protocol.train)
    if protocol.batch_per_domain:
        defaults["batch_size"] = protocol.batch_per_domain * domains
    if "epochs" in given:
        defaults.pop("steps", None)
    return _under("train", resolver.settings(Train, given, f"{where}.train", "train", defaults))


def _domains(item: Any, domains: list[str], where: str) -> tuple[str, ...]:
    names = {str(name) for name in (item if isinstance(item, list) else [item])}
    for name in names - set(domains):
        raise UserError(f'{where}: there is no domain "{name}". {suggest(name, domains)}')
    if not 0 < len(names) < len(domains):
        raise UserError(f"{where} must hold out a domain and leave one to train on.")
    return tuple(domain for domain in domains if domain in names)


def _label(entry: Mapping[str, Any], where: str) -> str:
    label = entry.get("label", entry["name"])
    if not isinstance(label, str) or not label:
        raise UserError(f"{where}.label must be text.")
    return label


def _under(prefix: str, group: Group) -> Group:
    return {f"{prefix}.{key}": setting for key, setting in group.items()}


def _build_dataset(point: Group, where: str) -> Any:
    settings = {key.removeprefix("dataset."): s.values[0].used for key, s in point.items()}
    return _build("dataset", settings, where)


def _build(kind: str, settings: Mapping[str, Any], where: str) -> Any:
    """Make a plugin, which runs the checks that span several of its settings."""
    try:
        return registry.build(kind, settings)
    except ValidationError as error:
        raise UserError(f"{where}: {reason(error)}.") from None
