"""A dataset as one cell uses it: domains held out, inputs encoded, splits given their roles."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray

from oodbench.api import Inputs, Role, Rows, Split, Task
from oodbench.data.inputs import Subset
from oodbench.spec import PluginSpec, TrialSpec
from oodbench.util.errors import UserError
from oodbench.util.hashing import derive_seed, digest

_KEPT = 5  # trials cycle through the seeds, and few studies have more
_WHEN_HELD_OUT: dict[Role, Role] = {"train": "test", "val": "oracle"}
_CLAIMS: dict[Role, int] = {"train": 1, "unlabeled": 1, "val": 2, "oracle": 3, "test": 3}
_UNLABELED_SHARE = 0.2  # of a fixed test set, as of a domain


@dataclass(frozen=True, eq=False)
class Given:
    """All of the data that an algorithm gets. Its inputs hold no other row."""

    train: Rows
    validation: Rows | None
    unlabeled: Rows | None


@dataclass(frozen=True, eq=False)
class Workload:
    task: Task
    splits: tuple[Split, ...]
    train: Rows
    fingerprint: str
    """Of all the dataset's splits, whichever are held out."""

    @cached_property
    def row_size(self) -> float:
        return self.train.inputs.row_size

    def preload(self, device: torch.device) -> None:
        for inputs in _sources(self.splits):
            inputs.compute_on(device)
            inputs.preload()

    def standing_in(self) -> "Workload":
        """Return a workload that takes as long to train on, and need not be preloaded."""
        splits = _with_inputs(self.splits, lambda inputs: inputs.stand_in())
        return replace(self, splits=splits, train=_training_rows(splits))

    def hand_over(self, spec: TrialSpec, validation_share: float) -> tuple["Workload", Given]:
        """Return what is left to score, and what the algorithm gets."""
        splits, lent = self._lend_validation(validation_share, spec.seed)
        unlabeled = [split.rows for split in splits if split.role == "unlabeled" and spec.unlabeled]
        train, *validation = _restricted([self.train, *lent], spec.train.augment)
        given = Given(train, validation[0] if validation else None, None)
        if unlabeled:
            [rows] = _restricted([Rows.concat(unlabeled)], spec.train.augment)
            blank = Rows(rows.inputs, rows.index, np.full_like(rows.targets, -1), rows.env * 0)
            given = replace(given, unlabeled=blank)
        return replace(self, splits=splits), given

    def _lend_validation(self, share: float, seed: int) -> tuple[tuple[Split, ...], list[Rows]]:
        """Move a random share of each validation split out of scoring, and return it."""
        if not share:
            return self.splits, []
        rng = np.random.default_rng(derive_seed(seed, "lend"))
        splits, lent = list(self.splits), []
        chosen = [position for position, split in enumerate(splits) if split.role == "val"]
        parts = random_parts([splits[position].rows for position in chosen], share, rng)
        for position, part in zip(chosen, parts, strict=True):
            rows = splits[position].rows
            lent.append(rows[part])
            splits[position] = replace(splits[position], rows=rows[~part])
        if not sum(map(len, lent)):
            raise UserError("This algorithm fits on validation rows, and the dataset has none.")
        return tuple(splits), [Rows.concat(lent)]


def random_parts(several: Sequence[Rows], share: float, rng: np.random.Generator) -> list[NDArray]:
    """Return `random_part` of each. An entity that is in several goes where it first went."""
    parts = [random_part(rows, share, rng) for rows in several]
    if not several or not all("entity" in rows.columns for rows in several):
        return parts
    entities = np.concatenate([rows.columns["entity"] for rows in several])
    _, first, units = np.unique(entities, return_index=True, return_inverse=True)
    ends = np.cumsum([len(rows) for rows in several])
    return np.split(np.concatenate(parts)[first][units], ends[:-1])


def random_part(rows: Rows, share: float, rng: np.random.Generator) -> NDArray:
    """Return a mask of this share of the rows or, if they have entities, of those."""
    units = np.arange(len(rows))
    if "entity" in rows.columns:
        units = np.unique(rows.columns["entity"], return_inverse=True)[1]
    count = units.max(initial=-1) + 1
    return np.isin(units, rng.permutation(count)[: int(share * count)])


def load_workload(spec: TrialSpec, raw: Path) -> Workload:
    """Return the data for a trial. A process keeps the last few."""
    return _workload(spec.dataset, spec.model, spec.held_out, spec.unlabeled, raw, spec.seed)


def unencoded_splits(spec: TrialSpec, raw: Path) -> Sequence[Split]:
    """Return a trial's splits, with inputs as a model's `encode` gets them."""
    return _assigned(spec.dataset, spec.held_out, spec.unlabeled, raw, spec.seed)


def fingerprint(dataset: PluginSpec, raw: Path, seed: int) -> str:
    """Identify a dataset's content and its splits under one seed."""
    return _prepared(dataset, raw, seed)[2]


def forget_workloads() -> None:
    """Free the kept datasets. Their files are read again on next use."""
    _workload.cache_clear()
    _assigned.cache_clear()
    _prepared.cache_clear()


@lru_cache(maxsize=_KEPT)
def _workload(
    dataset: PluginSpec,
    model: PluginSpec,
    held_out: tuple[str, ...],
    unlabeled: bool,
    raw: Path,
    seed: int,
) -> Workload:
    task, _, fingerprint = _prepared(dataset, raw, seed)
    splits = _with_inputs(_assigned(dataset, held_out, unlabeled, raw, seed), model.build().encode)
    for split in splits:
        if split.name in (task.val.splits or ()) and split.role != "val":
            raise UserError(
                f'Dataset "{dataset.name}" selects on "{split.name}", a {split.role} split.'
            )
    train = _training_rows(splits)
    return Workload(task.fitted(train), splits, train, fingerprint)


@lru_cache(maxsize=1)
def _assigned(
    dataset: PluginSpec, held_out: tuple[str, ...], unlabeled: bool, raw: Path, seed: int
) -> tuple[Split, ...]:
    splits = [
        replace(split, role=_WHEN_HELD_OUT.get(split.role, split.role))
        if split.domain in held_out
        else split
        for split in _prepared(dataset, raw, seed)[1]
    ]
    if not any(len(split.rows) for split in splits if split.role == "train"):
        raise UserError(f'Dataset "{dataset.name}" has no training rows.')
    splits = _keep_entities_apart(list(_set_unlabeled_aside(splits, seed)) if unlabeled else splits)
    train = _training_rows(splits)
    if not len(train):
        raise UserError("every entity of the training rows is also in the validation or test rows.")
    return _with_inputs(splits, lambda inputs: inputs.fitted(train))


def _set_unlabeled_aside(splits: Sequence[Split], seed: int) -> Iterator[Split]:
    """Give up scoring the held-out domain's own validation rows, or else a share of the test."""
    if any(split.role in ("oracle", "unlabeled") and len(split.rows) for split in splits):
        yield from (replace(s, role="unlabeled") if s.role == "oracle" else s for s in splits)
        return
    rng = np.random.default_rng(derive_seed(seed, "unlabeled"))
    for split in splits:
        if split.role == "test":
            part = random_part(split.rows, _UNLABELED_SHARE, rng)
            yield Split(f"{split.name}/unlabeled", "unlabeled", split.rows[part], split.domain)
            split = replace(split, rows=split.rows[~part], published=None)
        yield split


def _keep_entities_apart(splits: list[Split]) -> list[Split]:
    """Leave a patient who was seen in several domains only in the role that matters most."""
    if not all("entity" in split.rows.columns for split in splits):
        return splits
    sizes = [len(split.rows) for split in splits]
    entities = np.concatenate([split.rows.columns["entity"] for split in splits])
    ranks = np.repeat([_CLAIMS.get(split.role, 0) for split in splits], sizes)
    distinct, units = np.unique(entities, return_inverse=True)
    highest = np.zeros(len(distinct), int)
    np.maximum.at(highest, units, ranks)
    kept = np.split((ranks == highest[units]) | (ranks == 0), np.cumsum(sizes)[:-1])
    return [
        split if mask.all() else replace(split, rows=split.rows[mask])
        for split, mask in zip(splits, kept, strict=True)
    ]


def _training_rows(splits: Iterable[Split]) -> Rows:
    return Rows.concat([split.rows for split in splits if split.role == "train"])


def _sources(splits: Iterable[Split]) -> Iterable[Inputs]:
    return {id(split.rows.inputs): split.rows.inputs for split in splits}.values()


def _with_inputs(splits: Sequence[Split], change: Callable[[Inputs], Inputs]) -> tuple[Split, ...]:
    changed = {id(inputs): change(inputs) for inputs in _sources(splits)}
    if all(id(inputs) == before for before, inputs in changed.items()):
        return tuple(splits)
    return tuple(
        replace(s, rows=replace(s.rows, inputs=changed[id(s.rows.inputs)])) for s in splits
    )


def _restricted(parts: Sequence[Rows], augment: str) -> list[Rows]:
    """Return the same rows on inputs that hold nothing else, numbered from 0 part after part."""
    if len({id(part.inputs) for part in parts}) > 1:
        return [rows for part in parts for rows in _restricted([part], augment)]
    numbered = [np.unique(part.index, return_inverse=True) for part in parts]
    kept = np.concatenate([positions for positions, _ in numbered])
    inputs = Subset(parts[0].inputs, kept, augment)
    starts = np.cumsum([0, *(len(positions) for positions, _ in numbered)])
    return [
        replace(part, inputs=inputs, index=start + index)
        for part, start, (_, index) in zip(parts, starts, numbered, strict=False)
    ]


@lru_cache(maxsize=_KEPT)
def _prepared(spec: PluginSpec, raw: Path, seed: int) -> tuple[Task, list[Split], str]:
    dataset = spec.build()
    splits = list(dataset.prepare(raw, seed))
    task = dataset.task()
    if task.classes and not task.class_names and (names := dataset.legend(raw).get("classes")):
        unnamed = range(len(names), task.classes)
        task = replace(task, class_names=tuple(map(str, (*names, *unnamed))))
    return task, splits, digest([_identity(split) for split in splits])


def _identity(split: Split) -> list[object]:
    rows = split.rows
    return [split.name, rows.inputs.fingerprint, rows.index, rows.targets, rows.env, rows.columns]
