"""Checking a dataset, on its real files."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import combinations
from pathlib import Path
from typing import Any

import numpy as np
import torch

from oodbench.analysis.labels import some
from oodbench.api import Array, Dataset, Rows, Split, Task
from oodbench.data.checks.repeats import Keys, RowKeys, repeats
from oodbench.data.checks.splits import accepts, is_benchmark
from oodbench.engine.workload import Workload, load_workload
from oodbench.spec import TrialSpec
from oodbench.testing.effects import check_effects
from oodbench.testing.findings import (
    DETERMINISTIC,
    DISJOINT,
    EFFECTIVE,
    LEARNS,
    RESUMES,
    WELL_FORMED,
    Finding,
    Verdict,
    explain,
    judge,
)
from oodbench.testing.subject import Changes, Subject
from oodbench.testing.trials import TINY_MODEL, ShortTrial, check_repeats, unrepeatable
from oodbench.util.errors import UserError
from oodbench.util.hashing import digest

_FITTED, _UNSEEN, _SCORED = 1024, 512, 16  # rows
_ENOUGH_UNSEEN = 100
_SPLITS_IN_PAIRS = 32  # more are compared role against role


def check_dataset(subject: Subject, raw: Path) -> Iterator[Finding]:
    dataset: Dataset = subject.build()
    try:
        dataset.fetch(raw)
        splits = list(dataset.prepare(raw, 0))
    except UserError:
        raise  # the user's files are at fault, and not the plugin
    except Exception as error:
        yield Finding(WELL_FORMED, "fail", explain(error))
        return
    yield (form := judge(WELL_FORMED, lambda: _check_form(dataset, splits)))
    if form.status == "fail":
        return
    yield judge(DISJOINT, lambda: _check_disjoint(dataset, splits))
    trials: list[ShortTrial] = []

    def learn() -> Verdict:
        trial, unseen = _small_trial(subject, splits, raw)
        trials.append(trial)
        return _check_learning(trial, unseen)

    yield judge(LEARNS, learn)

    def observe(changes: Changes) -> str:
        changed = subject.build(changes)
        changed.fetch(raw)
        return _identity(changed, list(changed.prepare(raw, 0)))

    def prepare_again() -> Verdict:
        if observe({}) == _identity(dataset, splits):
            return "pass", ""
        return "fail", (
            "one seed gave different data twice. `prepare` may draw only from its seed, and "
            "augmentation only from the generator that `load` is given."
        )

    if (again := judge(DETERMINISTIC, prepare_again)).status == "fail":
        yield from (again, unrepeatable(RESUMES), unrepeatable(EFFECTIVE))
        return
    yield from check_repeats(trials[0]) if trials else [again, unrepeatable(RESUMES)]
    yield judge(EFFECTIVE, lambda: check_effects(subject, [observe], None))


def _check_form(dataset: Dataset, splits: list[Split]) -> Verdict:
    task, problems = dataset.task(), []
    names = Counter(split.name for split in splits)
    problems += [f'two splits are named "{name}"' for name, count in names.items() if count > 1]
    if not any(split.role == "train" and len(split.rows) for split in splits):
        problems.append("there are no training rows")
    for domain in sorted(set(dataset.domains()) - {split.domain for split in splits}):
        problems.append(f'no split has the domain "{domain}", so holding it out would do nothing')
    for split in (split for split in splits if len(split.rows)):
        problems += [f'"{split.name}" has {fault}' for fault in _misfits(task, split)]
    if problems:
        return "fail", "\n".join(problems)
    return "pass", f"{sum(len(split.rows) for split in splits):,} rows in {len(splits)} splits"


def _misfits(task: Task, split: Split) -> Iterator[str]:
    x, targets = _sample(split.rows, None), split.rows.targets
    classes = task.classes if split.role == "train" else None  # a test may have labels of its own
    if task.shape and isinstance(x, torch.Tensor) and x.shape[1:] != task.shape:
        yield f"inputs of shape {tuple(x.shape[1:])}, and the task says {task.shape}"
    if not np.isfinite(targets).all():
        yield "targets that are not finite"
    elif classes and not 0 <= targets.min() <= targets.max() < classes:
        yield f"labels from {targets.min()} to {targets.max()}, for {classes} classes"


def _check_disjoint(dataset: Dataset, splits: list[Split]) -> Verdict:
    """Compare splits that differ in role or domain, by position and by content."""
    splits = [split for split in splits if split.role != "extra" and len(split.rows)]
    hashes = RowKeys().of([split.rows for split in splits])
    sides: dict[tuple[str, str | None], list[tuple[Split, Keys]]] = {}
    for split, keys in zip(splits, hashes, strict=True):
        domain = split.domain if len(splits) <= _SPLITS_IN_PAIRS else None
        sides.setdefault((split.role, domain), []).append((split, keys))
    excused = is_benchmark(dataset, splits) or accepts(dataset, "repeated-rows")
    problems: list[str] = []
    notes: list[str] = []
    for first, second in combinations(sides.values(), 2):
        (a, in_a), (b, in_b) = (zip(*side, strict=True) for side in (first, second))
        both = " and ".join(f'"{some(s.name for s in side)}" ({side[0].role})' for side in (a, b))
        copies = repeats(in_a, in_b)
        if shared := _shared_positions(a, b):
            problems.append(f"{both} share {shared} rows")
        elif copies.are_many:
            (notes if excused else problems).append(f"{both} share {copies.count} rows")
    return ("fail", "\n".join(problems)) if problems else ("pass", "\n".join(notes))


def _shared_positions(first: Sequence[Split], second: Sequence[Split]) -> int:
    content = first[0].rows.inputs.fingerprint
    ours, theirs = (
        np.concatenate([[], *(s.rows.index for s in side if s.rows.inputs.fingerprint == content)])
        for side in (first, second)
    )
    return len(np.intersect1d(ours, theirs))


def _small_trial(subject: Subject, splits: list[Split], raw: Path) -> tuple[ShortTrial, Rows]:
    """Return a trial on a sample of every split, and training rows that it does not see."""
    dataset: Dataset = subject.build()
    protocol, domains = dataset.protocol(), dataset.domains()
    held_out = [protocol.test if protocol.test in domains else domains[0]] if domains else []
    # A protocol's own model for images or text may be huge, and may need a download.
    x = _sample(next(split.rows for split in splits if len(split.rows)), None)
    generic = isinstance(x, list) or (isinstance(x, torch.Tensor) and x.ndim == 4)
    model = TINY_MODEL if generic else Subject.resolve("model", protocol.model).settings()
    parts = {"dataset": subject.settings(), "model": model}
    partners: dict[str, Any] = {"optimizer": {}, "algorithm": {}, "train": {}}
    whole = load_workload(TrialSpec.from_params(parts | partners, held_out=tuple(held_out)), raw)
    rng = np.random.default_rng(0)
    train = whole.train[rng.permutation(len(whole.train))]
    unseen = min(_UNSEEN, len(train) // 3)
    scored = (replace(s, rows=s.rows[rng.permutation(len(s.rows))[:_SCORED]]) for s in whole.splits)
    workload = Workload(whole.task, tuple(scored), train[unseen:][:_FITTED], whole.fingerprint)
    return ShortTrial(workload, 6, parts), train[:unseen]


def _check_learning(trial: ShortTrial, unseen: Rows) -> Verdict:
    """A tiny model must generalise on arrays. On photographs or prose it need only fit."""
    task = trial.workload.task
    generalises = isinstance(unseen.inputs, Array) and len(unseen) >= _ENOUGH_UNSEEN
    for steps in (40, 400):
        trained = replace(trial, steps=steps).run()
        if generalises:
            outputs = trained.trainer.predict(trained.final.net, unseen)
            if _beats_chance(task, outputs, unseen):
                score = task.scores(outputs, unseen).mean()
                return "pass", f"{task.metric} {score:.2f} on unseen rows, in {steps} steps"
            continue
        first, *_, last = (c.metrics["train"]["loss"] for c in trained.final.history.checkpoints)
        if last < 0.95 * first:
            return "pass", f"the training loss fell from {first:.3g} to {last:.3g} in {steps} steps"
    if generalises:
        return "fail", (
            "on unseen training rows, predictions fit the targets no better than they fit "
            "shuffled ones. Do inputs and targets line up?"
        )
    return "fail", f"the training loss went from {first:.3g} to {last:.3g}"


def _beats_chance(task: Task, outputs: torch.Tensor, rows: Rows) -> bool:
    """Tell whether the true targets give a lower loss than each of 200 shuffles of them."""
    rng = np.random.default_rng(0)
    true, *shuffled = (
        task.losses(outputs, torch.from_numpy(targets)).mean().item()
        for targets in [rows.targets, *(rng.permutation(rows.targets) for _ in range(200))]
    )
    return true < min(shuffled) - 1e-5 * abs(true)


def _identity(dataset: Dataset, splits: Sequence[Split]) -> str:
    parts: list[Any] = [repr(dataset.task()), repr(dataset.protocol()), list(dataset.domains())]
    for split in (split for split in splits if len(split.rows)):
        rows = split.rows
        parts += [split.name, split.role, split.domain, rows.inputs.fingerprint]
        parts += [rows.index, rows.targets, rows.env, dict(rows.columns)]
        for rng in (None, np.random.default_rng(0) if rows.inputs.augments else None):
            x = _sample(rows, rng)
            parts.append(x.numpy() if isinstance(x, torch.Tensor) else isinstance(x, list) and x)
    return digest(parts)


def _sample(rows: Rows, rng: np.random.Generator | None) -> Any:
    return rows.inputs.read(rows.index[:8], rng)
