"""The checks of a trial's training, validation and test rows."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd
import torch
from numpy.typing import NDArray

from oodbench.analysis.labels import count, some
from oodbench.data.checks import Note, Refusal
from oodbench.data.checks.repeats import Keys, RowKeys, repeats
from oodbench.data.splits import Split
from oodbench.util.errors import UserError

if TYPE_CHECKING:
    from oodbench.api import Dataset, Task

FEW_ROWS = 20
"""Fewer rows give no usable score, and too little evidence to refuse anything."""
_SENTINELS = (-1, -100, *(sign * (10**digits - 1) for digits in range(1, 8) for sign in (1, -1)))
_SENTINEL_SHARE = 0.05
_IMPLAUSIBLE = 1e-6


@dataclass(frozen=True)
class _Fault:
    """What is refused, unless the spec accepts it."""

    kind: Refusal
    message: str
    advice: str


class DataChecks:
    """The checks of one dataset, for any of its seeds and held-out domains."""

    def __init__(self, dataset: "Dataset") -> None:
        self._dataset, self._keys = dataset, RowKeys()

    def notes(self, task: "Task", splits: Sequence[Split]) -> list[Note]:
        """Return what is mild, and raise `UserError` for the rest. Splits have their roles."""
        notes = []
        for found in self._findings(task, [split for split in splits if len(split.rows)]):
            if isinstance(found, _Fault) and not accepts(self._dataset, found.kind):
                raise UserError(
                    f"{found.message}. {found.advice} If the data is meant to be so, "
                    f'add accept = ["{found.kind}"] to the dataset.'
                )
            notes.append(Note(found.kind, found.message))
        return notes

    def _findings(self, task: "Task", splits: list[Split]) -> Iterator[Note | _Fault]:
        train, val, test = ([s for s in splits if s.role == r] for r in ("train", "val", "test"))
        seen, scored = (self._keys.of([split.rows for split in side]) for side in (train, test))
        yield from _alike("training", train, seen)
        if test:
            yield from _alike("test", test, scored)
            yield from _repeated(test, seen, scored, is_benchmark(self._dataset, splits))
            yield from _placeholders(task, train, test)
            yield from _unseen_classes(task, train, test)
        yield from _few_rows(_sizes(test, task.ood.pooled) | _sizes(val, task.val.pooled))


def accepts(dataset: "Dataset", kind: Refusal) -> bool:
    # A plugin may have a setting of its own by this name.
    return isinstance(dataset.accept, tuple) and kind in dataset.accept


def is_benchmark(dataset: "Dataset", splits: Sequence[Split]) -> bool:
    """Tell whether the splits are published ones, which a user could not change."""
    return bool(dataset.sources()) or any(split.published for split in splits)


def _alike(role: str, splits: list[Split], keys: list[Keys]) -> Iterator[Note | _Fault]:
    whole, sizes = np.concatenate(keys), np.array([len(part) for part in keys])
    starts = np.cumsum(sizes) - sizes
    if len(whole) >= FEW_ROWS and (whole == whole[0]).all():
        yield _Fault(
            "alike-inputs",
            f"all {len(whole):,} {role} rows ({_names(splits)}) have the same input once decoded",
            "Check that the files or columns hold what they should.",
        )
        return
    flat = np.minimum.reduceat(whole, starts) == np.maximum.reduceat(whole, starts)
    if alike := [splits[i] for i in np.flatnonzero(flat & (sizes >= FEW_ROWS))]:
        yield Note("alike-inputs", f"every row has the same input once decoded in {_names(alike)}")


def _repeated(
    test: list[Split], seen: list[Keys], scored: list[Keys], excused: bool
) -> Iterator[Note | _Fault]:
    found = repeats(seen, scored)
    message = f"{found.count:,} of {found.rows:,} test rows ({_names(test)}) repeat training rows"
    if found.are_many and not excused:
        yield _Fault("repeated-rows", message, "Its score would reward memory: remove the copies.")
    elif found.unexplained:
        yield Note("repeated-rows", message)


def _placeholders(task: "Task", train: list[Split], test: list[Split]) -> Iterator[Note | _Fault]:
    known, targets = _targets(train), _targets(test)
    if targets.ndim != 1:
        return
    rows = f"{len(targets):,} test rows ({_names(test)})"
    advice = (
        "Rows without labels cannot be scored: leave them out, and give them to `oodbench predict`."
    )
    if (marked := _marked(task, known, targets)).any():
        value = targets[marked][0]
        message = f"{marked.sum():,} of {rows} have the target {value:g}, which is a placeholder"
        yield _Fault("placeholder-targets", message, advice)
    elif len(targets) < FEW_ROWS:
        return
    elif task.classes and targets.max() < task.classes and not np.isin(targets, known).any():
        listed = _classes(task, np.unique(targets))
        message = f"all {rows} are of classes that no training row has: {listed}"
        yield _Fault("placeholder-targets", message, advice)
    elif _is_constant(targets) and not _is_constant(known):
        value = _classes(task, targets[:1]) if task.classes else f"{targets[0]:g}"
        message = f"all {rows} have the same target, {value}"
        # Users or patients may each have one class, but then so do some of those that train.
        is_usual = any(_is_constant(s.rows.targets) for s in train if len(s.rows) >= FEW_ROWS)
        if is_usual or (known == targets[0]).mean() ** len(targets) > _IMPLAUSIBLE:
            yield Note("placeholder-targets", message)
        else:
            yield _Fault("placeholder-targets", f"{message}, as placeholders would", advice)


def _marked(task: "Task", known: NDArray, targets: NDArray) -> NDArray:
    """Return a mask of the targets that stand for no target."""
    if task.classes:
        outside = np.unique(targets[(targets < 0) | (targets >= task.classes)])
        foreign = outside[~np.isin(outside, known)]
        return np.isin(targets, [one for one in foreign if one < 0 or not _has_loss(task, one)])
    if not (finite := np.isfinite(targets)).all():
        return ~finite
    strays = np.isin(targets, _SENTINELS) & ((targets < known.min()) | (targets > known.max()))
    counts = pd.Series(targets).value_counts()
    is_common = counts.iloc[0] >= max(3, _SENTINEL_SHARE * len(targets))
    return strays & (targets == counts.index[0]) & is_common


def _has_loss(task: "Task", target: np.integer) -> bool:
    """A task may have test labels of its own, as ImageNet-9's stand for several outputs each."""
    try:
        task.losses(torch.zeros(1, task.outputs), torch.tensor([target]))
    except (IndexError, RuntimeError):
        return False
    return task.outputs > 1


def _unseen_classes(task: "Task", train: list[Split], test: list[Split]) -> Iterator[Note]:
    if not task.classes or (targets := _targets(test)).ndim != 1:
        return
    unseen = targets[~np.isin(targets, _targets(train)) & (targets >= 0) & (targets < task.classes)]
    if len(unseen):
        yield Note(
            "unseen-classes",
            f"{len(unseen):,} of {len(targets):,} test rows ({_names(test)}) are of classes that "
            f"no training row has: {_classes(task, np.unique(unseen))}",
        )


def _sizes(splits: list[Split], pooled: bool) -> dict[str, int]:
    """Return the rows behind each term of a score."""
    if pooled and splits[1:]:
        return {f"all {splits[0].role}": sum(len(split.rows) for split in splits)}
    return {split.name: len(split.rows) for split in splits}


def _few_rows(sizes: dict[str, int]) -> Iterator[Note]:
    if few := [f"{name} has {count(n, 'row')}" for name, n in sizes.items() if n < FEW_ROWS]:
        yield Note("few-rows", f"too few rows for a reliable score: {some(few)}")


def _targets(splits: list[Split]) -> NDArray:
    return np.concatenate([split.rows.targets for split in splits])


def _is_constant(targets: NDArray) -> bool:
    return bool((targets == targets[0]).all())


def _classes(task: "Task", numbers: NDArray) -> str:
    names = dict(enumerate(task.class_names))
    return some(f'"{names[n]}"' if n in names else str(n) for n in numbers.tolist())


def _names(splits: list[Split]) -> str:
    return some(split.name for split in splits)
