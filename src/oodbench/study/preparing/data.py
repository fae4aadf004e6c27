"""Preparing and checking one dataset."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from numpy.typing import NDArray

from oodbench.analysis.labels import some
from oodbench.api import Role, Split, Task
from oodbench.data.checks import Note
from oodbench.data.checks.splits import DataChecks
from oodbench.engine.fast.placement import has_convolutions
from oodbench.engine.trainer.scoring import Scoring
from oodbench.engine.workload import fingerprint, load_workload, unencoded_splits
from oodbench.spec import Cell, PluginSpec, TrialSpec
from oodbench.study.facts import Facts, ModelSize, SplitFacts


class DatasetFacts:
    """The facts of the cells on one dataset. Each piece of work is done once for all of them."""

    def __init__(self, dataset: PluginSpec, raw: Path) -> None:
        self._raw, built = raw, dataset.build()
        self._fingerprint = fingerprint(dataset, raw, seed=0)
        self._checks = DataChecks(built)
        self._decided = [Note("decided", message) for message in built.notes()]
        self._of_data: dict[tuple[int, tuple[str, ...], bool], Facts] = {}
        self._last: dict[tuple[str, Role], tuple[NDArray, SplitFacts]] = {}
        self._sizes: dict[PluginSpec, ModelSize] = {}

    def of(self, cell: Cell, seed: int) -> Facts:
        size = max(map(self._size, _each_model(cell, seed)))
        if (key := (seed, cell.held_out, cell.unlabeled)) not in self._of_data:
            self._of_data[key] = self._describe(cell.trial(seed=seed))
        return replace(self._of_data[key], size=size)

    def _size(self, spec: TrialSpec) -> ModelSize:
        """Build and encode for a model, which also downloads its weights."""
        if spec.model not in self._sizes:
            workload = load_workload(spec, self._raw)
            net = spec.model.build().build(workload.task)
            weights = sum(parameter.numel() for parameter in net.parameters())
            self._sizes[spec.model] = ModelSize(weights, workload.row_size, has_convolutions(net))
        return self._sizes[spec.model]

    def _describe(self, spec: TrialSpec) -> Facts:
        workload = load_workload(spec, self._raw)
        scoring = Scoring(workload.task, workload.splits)
        scoring.check()
        splits = tuple(self._of_split(split, workload.task) for split in workload.splits)
        found = self._checks.notes(workload.task, unencoded_splits(spec, self._raw))
        return Facts(
            workload.task,
            workload.fingerprint,
            self._fingerprint,
            len(workload.train),
            workload.train.env_count,
            splits,
            {"val": scoring.val, "id": scoring.id, "ood": scoring.ood},
            (*self._decided, *_odd_sizes(splits), *found),
        )

    def _of_split(self, split: Split, task: Task) -> SplitFacts:
        """Holding out another of many domains leaves nearly every split's targets as they were."""
        key, targets = (split.name, split.role), split.rows.targets
        if key not in self._last or self._last[key][0] is not targets:
            self._last[key] = targets, SplitFacts.of(split, task)
        return self._last[key][1]


def _each_model(cell: Cell, seed: int) -> Iterator[TrialSpec]:
    choices = {
        key: search.choices
        for key, search in cell.searched.items()
        if key.startswith("model.") and search.choices
    }
    for values in itertools.product(*choices.values()):
        yield cell.trial(dict(zip(choices, values, strict=True)), seed)


def _odd_sizes(splits: Sequence[SplitFacts]) -> Iterator[Note]:
    differing = [
        f"{split.split} {split.size:,} of {split.published:,}"
        for split in splits
        if split.published not in (None, split.size)
    ]
    if differing:
        yield Note("sizes", f"sizes differ from the published ones: {some(differing, 12)}")
    if empty := [split.split for split in splits if not split.size]:
        yield Note("empty-splits", f"empty, and so not scored: {some(empty)}")
