"""Crossing a spec's entries into cells, each validated before anything trains."""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from oodbench.plugin import registry
from oodbench.plugin.protocol import Protocol
from oodbench.spec.cells import Cell, nested
from oodbench.spec.crossing import Entry, Method, entries, methods
from oodbench.spec.domains import HeldOut, held_out
from oodbench.spec.entries import Group, Resolver, as_entry
from oodbench.spec.exclusions import Exclusions
from oodbench.spec.fields import Setting, beside
from oodbench.spec.file import Spec, read_spec
from oodbench.spec.ranges import Situation
from oodbench.util.errors import UserError
from oodbench.util.tomlfile import reason

MAX_CELLS = 20_000
MAX_TRIALS = 2_000_000


@dataclass(frozen=True)
class Study:
    spec: Spec
    cells: list[Cell]
    plugins: Mapping[Path, bytes]
    """The source of each file that the spec takes plugins from."""


def load_study(path: Path, overrides: Sequence[str] = ()) -> Study:
    """Read and validate a whole spec. Errors name the file and the key."""
    try:
        spec = read_spec(path, overrides)
        files = (beside(path.parent, file) for file in spec.plugins)
        plugins = registry.use_files(dict.fromkeys(files))
        cells = _Planner(spec, path.parent).plan()
        question = spec.compare.resolved(cells, len(spec.seeds))
        return Study(spec.model_copy(update={"compare": question}), cells, plugins)
    except UserError as error:
        raise UserError(f"{path}: {error}") from None


class _Planner:
    def __init__(self, spec: Spec, folder: Path) -> None:
        self.spec, self.folder = spec, folder
        self.exclusions = Exclusions(spec.exclude)
        self.cells: dict[tuple[str, ...], Cell] = {}
        self.by_id: dict[str, Cell] = {}
        self.crossed = 0

    def plan(self) -> list[Cell]:
        spec = self.spec
        if spec.search.learns and spec.select == "leave-one-out":
            raise UserError(
                'select = "leave-one-out" compares the same settings across held-out domains, '
                'so it needs search.name = "random" or "none".'
            )
        for table in (*spec.datasets, *spec.optimizers, *spec.algorithms):
            if isinstance(files := table.get("plugins"), list) and ".py" in str(files):
                raise UserError("move `plugins` above the first table, or TOML puts it inside one.")
        self._admit(len(spec.datasets) * len(spec.optimizers) * len(spec.algorithms))
        for entry in entries(spec, "dataset"):
            for point in self._dataset_points(entry):
                self._add_dataset(entry, point)
        self.exclusions.check_all_used()
        if not self.cells:
            raise UserError("exclude leaves no cell.")
        return list(self.cells.values())

    def _dataset_points(self, entry: Entry) -> list[Group]:
        group = entry.resolve(Resolver(self.folder))
        for key, setting in group.items():
            if setting.search:
                raise UserError(
                    f"{entry.where}.{key.partition('.')[2]} cannot be searched: trials must be "
                    "scored on the same data. Give it one value, or { grid = [...] } for a cell "
                    "each."
                )
        if self.spec.search.tunes:
            searching = _build("dataset", group, entry.where).protocol().when_searching
            group = entry.resolve(Resolver(self.folder), searching)
        return list(self._points(group))

    def _add_dataset(self, entry: Entry, point: Group) -> None:
        dataset = _build("dataset", point, entry.where)
        protocol: Protocol = dataset.protocol()
        domains = list(dataset.domains())
        with_pairs = self.spec.select == "leave-one-out"
        test = entry.get("test", protocol.test)
        splits = held_out(test, domains, with_pairs, entry.where, self._admit)
        situation = Situation(entry.table["name"], space=self.spec.search.space)
        resolver = Resolver(self.folder, protocol.defaults, protocol.ranges, situation)
        model = _model(entry, protocol)
        for settings in self._points(model.resolve(resolver)):
            regime = _build("model", settings, f'model "{model.label}"').regime()
            suited = replace(resolver, situation=replace(situation, regime=regime))
            if regime == "frozen" and protocol.when_frozen is not None:
                suited = replace(suited, defaults=protocol.when_frozen, ranges={})
            by_count: dict[int, list[Method]] = {}
            for split in splits:
                count = len(domains) - len(split.domains) if protocol.batch_per_domain else 0
                if count not in by_count:
                    counted = replace(suited, situation=replace(suited.situation, domains=count))
                    by_count[count] = list(methods(self.spec, entry, protocol, counted))
                for method in by_count[count]:
                    self._add_grid(self._cell(entry, split, model, method, point | settings))

    def _cell(
        self, dataset: Entry, split: HeldOut, model: Entry, method: Method, base: Group
    ) -> Cell:
        if not isinstance(unlabeled := dataset.get("unlabeled", False), bool):
            raise UserError(f"{dataset.where}.unlabeled must be true or false, without quotes.")
        is_marked = unlabeled and "label" not in dataset.table
        labels = {
            "dataset": f"{dataset.label} (unlabeled)" if is_marked else dataset.label,
            "test_domain": "+".join(split.domains) or "test",
            "model": model.label,
            "algorithm": method.algorithm,
            "optimizer": method.optimizer,
        }
        settings = base | method.settings
        return Cell(labels, split.domains, settings, self.spec.search, split.auxiliary, unlabeled)

    def _add_grid(self, template: Cell) -> None:
        for settings in self._points(template.settings):
            self.crossed += 1
            point = replace(template, settings=settings)
            if self.exclusions.covers(point):
                continue
            variant = ", ".join(f"{key}={value}" for key, value in point.grid.items())
            cell = replace(point, labels={**template.labels, "variant": variant})
            named = self.cells.setdefault(tuple(cell.labels.values()), cell)
            if named is not cell or self.by_id.setdefault(cell.id, cell) is not cell:
                raise UserError(
                    f'two entries give the cell {cell}. Tell them apart with label = "...".'
                )
            for kind in ("optimizer", "algorithm"):
                _build(kind, settings, f'{kind} "{cell.labels[kind]}"')

    def _points(self, group: Mapping[str, Setting]) -> Iterator[Group]:
        grids = {key: setting for key, setting in group.items() if setting.grid}
        self._admit(self.crossed + math.prod(len(s.values) for s in grids.values()))
        for values in itertools.product(*(setting.values for setting in grids.values())):
            point = zip(grids.items(), values, strict=True)
            yield {**group, **{key: replace(s, values=(value,)) for (key, s), value in point}}

    def _admit(self, cells: int) -> None:
        spec = self.spec
        seeds = max(len(spec.seeds), spec.compare.max_seeds or 0)
        trials = cells * seeds * (spec.search.trials if spec.search.tunes else 1)
        if cells > MAX_CELLS or trials > MAX_TRIALS:
            raise UserError(
                f"this study has at least {cells:,} cells and {trials:,} trials. The limits are "
                f"{MAX_CELLS:,} and {MAX_TRIALS:,}: shrink a grid, or split it into studies."
            )


def _model(dataset: Entry, protocol: Protocol) -> Entry:
    table = as_entry(dataset.get("model", {}), protocol.model["name"])
    if isinstance(table, dict) and table["name"] == protocol.model["name"]:
        table = {**protocol.model, **table}
    return Entry("model", table, f"{dataset.where}.model")


def _build(kind: str, settings: Group, where: str) -> Any:
    """Make a plugin at its defaults, which runs the checks that span several of its settings."""
    try:
        return registry.build(
            kind, nested({k: s.values[0].used for k, s in settings.items()})[kind]
        )
    except ValidationError as error:
        raise UserError(f"{where}: {reason(error)}.") from None
