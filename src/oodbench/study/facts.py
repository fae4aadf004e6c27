"""Preparing data and weights before anything trains, and what that teaches about each cell."""

import itertools
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from oodbench.analysis.labels import some
from oodbench.api import Metric, Task
from oodbench.engine.hardware import check_precision
from oodbench.engine.trainer.scoring import Reading, Scoring
from oodbench.engine.workload import Workload, fingerprint, forget_workloads, load_workload
from oodbench.metrics.classes import top_share
from oodbench.search import Choices, Space
from oodbench.spec import Cell, PluginSpec, Study
from oodbench.util.errors import UserError

_SMALL_WEIGHTS = 2_000_000
_SMALL_BATCH = 2**19


@dataclass(frozen=True)
class Facts:
    """One cell's data under one seed."""

    task: Task
    fingerprint: str
    data_fingerprint: str
    """Under seed 0, so that it tells whether other seeds' trials saw the same data."""
    train_rows: int
    splits: list[dict[str, Any]]
    """Rows of the `splits` table."""
    unseen_classes: list[int]
    """Those that the test has and training lacks."""
    readings: dict[str, Reading]
    """Of the scores "val", "id" and "ood"."""
    weights: int = 0
    """Parameters of the cell's model."""
    row_size: float = math.inf
    """Numbers in one row, as that model encodes it."""

    @property
    def val_metric(self) -> Metric:
        return self.readings["val"].metric

    def steps(self, cell: Cell, values: dict[str, Any] | None = None) -> int:
        return cell.trial(values).train.total_steps(self.train_rows)

    def is_small(self, cell: Cell) -> bool:
        """Tell whether a step leaves a GPU waiting on Python, so that several trials fit on it."""
        size = cell.trial().train.batch_size
        values = (self.train_rows if size == "full" else size) * self.row_size
        return self.weights <= _SMALL_WEIGHTS and values <= _SMALL_BATCH and not is_reshaped(cell)

    def space(self, cell: Cell) -> Space:
        """Return the cell's space. A range that ends at a share of steps fits every trial."""
        space = cell.space(steps=0)
        keys = [key for key in ("train.steps", "train.epochs", "train.batch_size") if key in space]
        ends = [
            d.choices if isinstance(d := space[key], Choices) else (d.low, d.high) for key in keys
        ]
        corners = (dict(zip(keys, corner, strict=True)) for corner in itertools.product(*ends))
        return cell.space(min(self.steps(cell, corner) for corner in corners))


def is_reshaped(cell: Cell) -> bool:
    """Tell whether a cell's search varies the model or the size of a batch."""
    return any(key.startswith(("model.", "train.batch")) for key in cell.searched)


def gather_facts(
    study: Study, raw: Path, say: Callable[[str], None]
) -> dict[tuple[str, int], Facts]:
    """Fetch, check and cache all that the study reads. The result is by cell id and seed."""
    by_dataset: dict[PluginSpec, list[Cell]] = {}
    for cell in study.cells:
        by_dataset.setdefault(cell.trial().dataset, []).append(cell)
    # Every missing dataset is found before hours go into preparing the others.
    for dataset in by_dataset:
        dataset.build().fetch(raw)
    facts = {}
    forget_workloads()
    for dataset, cells in by_dataset.items():
        say(f"Preparing {cells[0].labels['dataset']}")
        checked: dict[PluginSpec, tuple[int, float]] = {}
        with _naming(cells[0]):
            data_fingerprint = fingerprint(dataset, raw, seed=0)
        for seed in study.spec.seeds:
            known: dict[tuple[str, ...], Facts] = {}
            for cell in cells:
                with _naming(cell):
                    weights, row_size = _check_models(cell, raw, seed, checked)
                    if cell.held_out not in known:
                        workload = load_workload(cell.trial(seed=seed), raw)
                        known[cell.held_out] = _describe(workload, data_fingerprint)
                    _check_cell(cell, known[cell.held_out])
                facts[cell.id, seed] = replace(
                    known[cell.held_out], weights=weights, row_size=row_size
                )
        firsts = [facts[cell.id, study.spec.seeds[0]] for cell in cells]
        for line in (*_surprises(firsts[0]), *_unseen_classes(cells, firsts, raw)):
            say(f"{cells[0].labels['dataset']}: {line}")
    forget_workloads()
    return facts


@contextmanager
def _naming(cell: Cell) -> Iterator[None]:
    try:
        yield
    except UserError as error:
        raise UserError(f"{cell.labels['dataset']}: {error}") from None


def _check_models(
    cell: Cell, raw: Path, seed: int, checked: dict[PluginSpec, tuple[int, float]]
) -> tuple[int, float]:
    """Build and encode for each model that the cell may use, which also downloads weights.

    Return the last one's parameter count and row size. `checked` holds those of earlier ones.
    """
    choices = {
        key: search.choices
        for key, search in cell.searched.items()
        if key.startswith("model.") and search.choices
    }
    for values in itertools.product(*choices.values()):
        spec = cell.trial(dict(zip(choices, values, strict=True)), seed)
        if (key := spec.model) not in checked:
            workload = load_workload(spec, raw)
            net = spec.model.build().build(workload.task)
            weights = sum(parameter.numel() for parameter in net.parameters())
            checked[key] = weights, workload.row_size
    return checked[key]


def _check_cell(cell: Cell, facts: Facts) -> None:
    spec = cell.trial()
    algorithm = spec.algorithm.build()
    algorithm.check(facts.task)
    validates = any(split["role"] == "val" and split["size"] for split in facts.splits)
    if cell.searched and not validates:
        raise UserError(
            "a search needs validation rows, and this dataset has none. "
            'Hold some out of training, or set search.name = "none".'
        )
    if not validates and (algorithm.validation_share() or spec.train.average == "swad"):
        needy = cell.labels["algorithm"] if algorithm.validation_share() else "swad"
        raise UserError(
            f'"{needy}" needs validation rows, and this dataset has none. '
            f"To hold some out of training, see: oodbench show {spec.dataset.name}"
        )
    check_precision(spec.train.precision, spec.optimizer.load().needs_closure)


def _describe(workload: Workload, data_fingerprint: str) -> Facts:
    classifies = workload.task.classes is not None
    splits = [
        {
            "split": split.name,
            "role": split.role,
            "domain": split.domain,
            "size": len(split.rows),
            "published": split.published,
            "majority": top_share(split.rows.targets) if classifies and len(split.rows) else None,
        }
        for split in workload.splits
    ]
    unseen = []
    if classifies:
        tested = [split.rows.targets for split in workload.splits if split.role == "test"]
        labels = np.setdiff1d(np.concatenate([[], *tested]), workload.train.targets)
        unseen = labels[labels < workload.task.classes].astype(int).tolist()
    scoring = Scoring(workload.task, workload.splits)
    scoring.check()
    return Facts(
        workload.task,
        workload.fingerprint,
        data_fingerprint,
        len(workload.train),
        splits,
        unseen,
        {"val": scoring.val, "id": scoring.id, "ood": scoring.ood},
    )


def _unseen_classes(cells: list[Cell], facts: list[Facts], raw: Path) -> Iterator[str]:
    pairs = zip(cells, facts, strict=True)
    lacking = {cell.labels["test_domain"]: found.unseen_classes for cell, found in pairs}
    if not any(lacking.values()):
        return
    names = cells[0].trial().dataset.build().legend(raw).get("classes")
    for domain, classes in lacking.items():
        if classes:
            listed = some(str(names[i] if names else i) for i in classes)
            yield f"{domain} has classes that no training row has: {listed}"


def _surprises(facts: Facts) -> Iterator[str]:
    differing = [
        f"{split['split']} {split['size']:,} of {split['published']:,}"
        for split in facts.splits
        if split["published"] not in (None, split["size"])
    ]
    if differing:
        yield f"sizes differ from the published ones: {'; '.join(differing)}"
    if empty := [split["split"] for split in facts.splits if not split["size"]]:
        yield f"empty, and so not scored: {', '.join(empty)}"
