"""Reading the logs of a DomainBed sweep, as its forks and its interrupted runs leave them."""

import json
import math
import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from oodbench.importers.saving import identifier
from oodbench.store.results import flatten
from oodbench.util.errors import UserError

ENV_KEY = re.compile(r"env(\d+)_([a-z]+)_(\w+)")
_IDENTITY = ("dataset", "algorithm", "test_envs", "hparams_seed", "trial_seed")
_BOOKKEEPING = re.compile(
    r"(^|_)(dir|path|seed|save|wandb|gpu|device|workers|id|freq)(_|$)"
    r"|^((exp|experiment|run|job)_)?name$"
)
OPTIMIZER_NAMES = ("optimizer", "optimizer_name", "optim", "opt")


@dataclass
class Run:
    path: Path
    args: dict[str, Any]
    hparams: dict[str, Any]
    steps: NDArray[np.int64]
    logged: dict[str, NDArray[np.float64]]  # each number in the records, by step
    finished: bool = False
    variant: dict[str, Any] = field(default_factory=dict)

    @property
    def length(self) -> int:
        return int(self.steps[-1]) + 1

    @property
    def envs(self) -> list[int]:
        return sorted({int(match[1]) for key in self.logged if (match := ENV_KEY.fullmatch(key))})

    @property
    def optimizer(self) -> str:
        given = self.args | self.hparams
        return next((given[k] for k in OPTIMIZER_NAMES if isinstance(given.get(k), str)), "adam")

    @property
    def model(self) -> str:
        if "MNIST" in self.args["dataset"]:
            return "convnet"
        flags = [name for name in ("vit", "resnet18", "resnet50_augmix") if self.hparams.get(name)]
        return str(self.hparams.get("backbone") or next(iter(flags), "resnet50"))

    @cached_property
    def choices(self) -> dict[str, Any]:
        """The arguments that may change a result, those in `--hparams` included."""
        args = dict(self.args)
        if isinstance(args.get("hparams"), str):
            args["hparams"] = json.loads(args["hparams"])
        return {
            key.removeprefix("hparams."): value
            for key, value in flatten(args)
            if key not in (*_IDENTITY, *OPTIMIZER_NAMES) and value is not None
            if not _BOOKKEEPING.search(key)
        }

    @property
    def slot(self) -> str:
        return identifier(*(self.args[key] for key in _IDENTITY), self.optimizer, self.model)


def read_sweep(folder: Path, notes: list[str], include_unfinished: bool) -> list[Run]:
    """Return every run under `folder`, in order. What is odd about them goes into `notes`."""
    if not folder.is_dir():
        raise UserError(f"{folder} is not a folder. Name the sweep's output folder.")
    runs = [run for path in sorted(folder.rglob("results.jsonl")) if (run := _read(path, notes))]
    if not runs:
        raise UserError(f"{folder} holds no results.jsonl with DomainBed records in it.")
    _mark_finished(runs, notes, include_unfinished)
    _tell_apart(runs, notes)
    runs.sort(key=lambda run: (*(run.args[key] for key in _IDENTITY[:3]), not run.finished))
    return runs


def _read(path: Path, notes: list[str]) -> Run | None:
    records = []
    for number, line in enumerate(path.read_bytes().splitlines(), start=1):
        try:
            records += [json.loads(line)] if line.strip() else []
        except ValueError:
            notes.append(f"Skipped {path}, line {number}: it is cut short or is not JSON.")
    if not records:
        notes.append(f"Skipped {path}: it has no records.")
        return None
    try:
        # A restarted run appends to its file; only the last attempt counts.
        steps = [int(record["step"]) for record in records]
        start = max(i for i, step in enumerate(steps) if i == 0 or step <= steps[0])
        by_step = dict(zip(steps[start:], records[start:], strict=True))
        args = {"hparams_seed": 0, "trial_seed": 0} | records[-1]["args"]
        args |= {key: str(args[key]) for key in ("dataset", "algorithm")}
        args["test_envs"] = sorted(args["test_envs"])
        ordered = [by_step[step] for step in sorted(by_step)]
        keys = {key: None for record in ordered for key in record if key != "step"}
        logged = {key: np.array([_number(record.get(key)) for record in ordered]) for key in keys}
        for env in args["test_envs"]:
            logged[f"env{env}_in_acc"]
    except (KeyError, TypeError, ValueError) as error:
        cause = f"a record has no {error}" if isinstance(error, KeyError) else str(error)
        raise UserError(f"{path} is not in DomainBed's format: {cause}.") from error
    logged = {key: values for key, values in logged.items() if not np.isnan(values).all()}
    return Run(path, args, records[-1].get("hparams", {}), np.array(sorted(by_step)), logged)


def _number(value: Any) -> float:
    return float(value) if type(value) in (int, float) and math.isfinite(value) else math.nan


def _mark_finished(runs: Sequence[Run], notes: list[str], include_unfinished: bool) -> None:
    """A run has finished if it is marked so, or if its log reaches the last step."""
    longest: dict[str, int] = defaultdict(int)
    for run in runs:
        run.finished = (run.path.parent / "done").exists()
    # Where the markers were not copied, the longest logs stand for finished runs.
    for run in [run for run in runs if run.finished] or runs:
        longest[run.args["dataset"]] = max(longest[run.args["dataset"]], run.length)
    for run in runs:
        steps = run.args.get("steps") or longest.get(run.args["dataset"], math.inf)
        run.finished |= run.length >= steps
    if unfinished := [run for run in runs if not run.finished]:
        fate = "Kept them, as DomainBed's own tables do."
        if not include_unfinished:
            fate = "They are not selected from; --include-unfinished counts them as DomainBed does."
        notes.append(
            f"Unfinished runs: {len(unfinished)}, such as {unfinished[0].path.parent}. {fate}"
        )
    for run in unfinished:
        run.finished = include_unfinished


def _tell_apart(runs: Sequence[Run], notes: list[str]) -> None:
    """Give runs a variant where DomainBed would pool different experiments into one."""
    slots = defaultdict(list)
    for run in runs:
        slots[run.slot].append(run)
    keys: dict[str, set[str]] = defaultdict(set)
    for rivals in slots.values():
        choices = [run.choices for run in rivals] if len(rivals) > 1 else []
        for key in {key for given in choices for key in given}:
            values = [given.get(key) for given in choices]
            # Real numbers are a fork's own search; they make trials, not cells.
            if len(set(map(repr, values))) > 1 and not any(type(v) is float for v in values):
                keys[rivals[0].args["dataset"]].add(key)
    for run in runs:
        run.variant = {
            key: run.choices.get(key) for key in sorted(keys.get(run.args["dataset"], ()))
        }
    notes += [
        f"{name}: runs differ in {', '.join(sorted(k))}; each value has its own cell."
        for name, k in keys.items()
    ]
