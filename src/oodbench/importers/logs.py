"""One `results.jsonl` of DomainBed, to which every start of a run in its folder has appended."""

import json
import math
import re
from collections.abc import Iterator
from contextlib import suppress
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
IDENTITY = ("dataset", "algorithm", "test_envs", "hparams_seed", "trial_seed")
OPTIMIZER_NAMES = ("optimizer", "optimizer_name", "optim", "opt")
_BOOKKEEPING = re.compile(
    r"(^|_)(dir|path|seed|save|wandb|gpu|device|workers|id|freq)(_|$)"
    r"|^((exp|experiment|run|job)_)?name$"
)

Record = dict[str, Any]


@dataclass
class LoggedRun:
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

    @cached_property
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
            if key not in (*IDENTITY, *OPTIMIZER_NAMES) and value is not None
            if not _BOOKKEEPING.search(key)
        }

    @property
    def slot(self) -> str:
        return identifier(*(self.args[key] for key in IDENTITY), self.optimizer, self.model)

    @property
    def settings(self) -> str:
        """The same for two starts of one run."""
        given = sorted(self.hparams.items()), sorted(self.choices.items()), self.args.get("seed")
        return identifier(self.slot, given)


def read_log(path: Path, notes: list[str]) -> list[LoggedRun]:
    """Return a run for each set of settings: the attempt that went furthest, and then the last."""
    try:
        attempts = [_run(path, records) for records in _attempts(_records(path, notes))]
        furthest = {run.settings: run for run in sorted(attempts, key=lambda run: run.length)}
    except (KeyError, TypeError, ValueError, AttributeError, OverflowError) as error:
        cause = f"a record has no {error}" if isinstance(error, KeyError) else str(error)
        raise UserError(f"{path} is not in DomainBed's format: {cause}.") from error
    if not attempts:
        notes.append(f"Skipped {path}: it has no records.")
    runs = [run for run in attempts if run is furthest[run.settings]]
    # The marker does not say which of several runs left it.
    for run in runs if (path.parent / "done").exists() else ():
        asked = run.args.get("steps") or max(other.length for other in runs)
        run.finished = len(runs) == 1 or run.length >= asked
    return runs


def _records(path: Path, notes: list[str]) -> Iterator[Record]:
    with path.open("rb") as file:
        for number, line in enumerate(file, start=1):
            try:
                yield from [json.loads(line)] if line.strip() else []
            except ValueError:
                notes.append(f"Skipped {path}, line {number}: it is cut short or is not JSON.")


def _attempts(records: Iterator[Record]) -> list[dict[int, Record]]:
    """Return each attempt's records by step. Runs that shared the file may have taken turns."""
    attempts: list[dict[int, Record]] = []
    latest: dict[str, dict[int, Record]] = {}
    for record in records:
        step, settings = int(record["step"]), repr([record["args"], record.get("hparams")])
        attempt = latest.get(settings)
        if attempt is None and attempts and _continues(record, [*attempts[-1].values()][-1]):
            attempt = attempts[-1]
        if attempt is None or step <= next(iter(attempt)):
            attempts.append(attempt := {})
            latest[settings] = attempt
        attempt[step] = record
    return attempts


def _continues(record: Record, last: Record) -> bool:
    """A run may be resumed with other arguments, or change its own settings as it goes."""
    if any(record["args"].get(key) != last["args"].get(key) for key in IDENTITY):
        return False
    return int(record["step"]) > int(last["step"]) or record.get("hparams") == last.get("hparams")


def _run(path: Path, by_step: dict[int, Record]) -> LoggedRun:
    steps = sorted(by_step)
    records = [by_step[step] for step in steps]
    args = {"hparams_seed": 0, "trial_seed": 0} | records[-1]["args"]
    args |= {key: str(args[key]) for key in ("dataset", "algorithm")}
    args |= {key: int(args[key]) for key in ("hparams_seed", "trial_seed")}
    args["test_envs"] = sorted(map(int, args["test_envs"]))
    keys = {key: None for record in records for key in record if key != "step"}
    logged = {key: np.array([_number(record.get(key)) for record in records]) for key in keys}
    if absent := {f"env{env}_in_acc" for env in args["test_envs"]} - logged.keys():
        raise KeyError(min(absent))
    logged = {key: values for key, values in logged.items() if not np.isnan(values).all()}
    if not logged:
        raise ValueError("its records hold no numbers")
    hparams = dict(records[-1].get("hparams") or {})
    return LoggedRun(path, args, hparams, np.array(steps, np.int64), logged)


def _number(value: Any) -> float:
    """A fork that logs NumPy's numbers may have written them as text."""
    with suppress(ValueError):
        if type(value) in (int, float, str) and math.isfinite(number := float(value)):
            return number
    return math.nan
