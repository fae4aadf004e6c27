"""A DomainBed sweep as a study: a trial per `results.jsonl`."""

import json
import math
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from oodbench.errors import UserError
from oodbench.store.importing import identifier, is_adaptive, save_import
from oodbench.store.results import LABELS, flatten

# Classes, and domains in the order of DomainBed's indices and as its tables name them.
_DATASETS = {
    "ColoredMNIST": (2, ["+90%", "+80%", "-90%"]),
    "RotatedMNIST": (10, ["0", "15", "30", "45", "60", "75"]),
    "VLCS": (5, ["C", "L", "S", "V"]),
    "PACS": (7, ["A", "C", "P", "S"]),
    "OfficeHome": (65, ["A", "C", "P", "R"]),
    "TerraIncognita": (10, ["L100", "L38", "L43", "L46"]),
    "DomainNet": (345, ["clip", "info", "paint", "quick", "real", "sketch"]),
}
_ENV_KEY = re.compile(r"env(\d+)_([a-z]+)_(\w+)")
_IDENTITY = ("dataset", "algorithm", "test_envs", "hparams_seed", "trial_seed")
_BOOKKEEPING = re.compile(
    r"(^|_)(dir|path|seed|save|wandb|gpu|device|workers|id|freq)(_|$)"
    r"|^((exp|experiment|run|job)_)?name$"
)
_OPTIMIZER_NAMES = ("optimizer", "optimizer_name", "optim", "opt")
_OPTIMIZER_SETTINGS = re.compile(r"lr|weight_decay|momentum|eps|alpha|beta_?[12]")


@dataclass
class _Run:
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
        return sorted({int(match[1]) for key in self.logged if (match := _ENV_KEY.fullmatch(key))})

    @property
    def optimizer(self) -> str:
        given = self.args | self.hparams
        return next((given[k] for k in _OPTIMIZER_NAMES if isinstance(given.get(k), str)), "adam")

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
            if key not in (*_IDENTITY, *_OPTIMIZER_NAMES) and value is not None
            if not _BOOKKEEPING.search(key)
        }

    @property
    def slot(self) -> str:
        return identifier(*(self.args[key] for key in _IDENTITY), self.optimizer, self.model)


def import_domainbed(folder: Path, out: Path, include_unfinished: bool = False) -> list[str]:
    """Import every run under `folder`, and return notes on what was odd about them."""
    if not folder.is_dir():
        raise UserError(f"{folder} is not a folder. Name the sweep's output folder.")
    notes: list[str] = []
    runs = [run for path in sorted(folder.rglob("results.jsonl")) if (run := _read(path, notes))]
    if not runs:
        raise UserError(f"{folder} holds no results.jsonl with DomainBed records in it.")
    _mark_finished(runs, notes, include_unfinished)
    _tell_apart(runs, notes)
    runs.sort(key=lambda run: (*(run.args[key] for key in _IDENTITY[:3]), not run.finished))
    single = {run.args["dataset"] for run in runs if len(run.args["test_envs"]) == 1}

    cells: dict[str, dict[str, Any]] = {}
    trials, scores, metrics, splits = [], [], [], set()
    for run, cell, number in _numbered(runs, notes):
        cell["auxiliary"] = len(cell["held_out"]) > 1 and cell["dataset"] in single
        cell = cells.setdefault(cell["cell_id"], cell | {"position": len(cells), "seeds": []})
        seed = run.args["trial_seed"]
        cell["seeds"] = sorted({*cell["seeds"], seed})
        trials.append(_trial(run, cell, number))
        key = {"trial_id": trials[-1]["trial_id"], "stage": "final"}
        scores.append(key | {"step": run.steps} | _scores(run))
        metrics += [key | {"step": run.steps} | series for series in _metrics(run)]
        splits |= {(cell["cell_id"], seed, *split) for split in _splits(run)}
    tables = {
        "cells": list(cells.values()),
        "trials": trials,
        "scores": _stacked(scores),
        "metrics": _stacked(metrics),
        "splits": pd.DataFrame(
            sorted(splits), columns=["cell_id", "seed", "split", "role", "domain"]
        ),
    }
    save_import(out, folder, tables)
    return notes


def _read(path: Path, notes: list[str]) -> _Run | None:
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
    return _Run(path, args, records[-1].get("hparams", {}), np.array(sorted(by_step)), logged)


def _number(value: Any) -> float:
    return float(value) if type(value) in (int, float) and math.isfinite(value) else math.nan


def _mark_finished(runs: Sequence[_Run], notes: list[str], include_unfinished: bool) -> None:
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


def _tell_apart(runs: Sequence[_Run], notes: list[str]) -> None:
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


def _numbered(runs: Sequence[_Run], notes: list[str]) -> Iterator[tuple[_Run, dict[str, Any], int]]:
    """Yield each run with its cell and its number, leaving out repeats of the same settings."""
    stride = 1 + max(run.args["hparams_seed"] for run in runs)
    seen: set[str] = set()
    taken: Counter[str] = Counter()
    for run in runs:
        slot = identifier(run.slot, run.variant)
        given = sorted(run.hparams.items()), sorted(run.choices.items()), run.args.get("seed")
        settings = identifier(slot, given)
        if settings in seen:
            notes.append(f"Skipped {run.path.parent}: it repeats another run.")
            continue
        seen.add(settings)
        yield run, _cell(run), run.args["hparams_seed"] + stride * taken[slot]
        taken[slot] += 1


def _domain(run: _Run, env: int) -> str:
    _, names = _DATASETS.get(run.args["dataset"], (None, []))
    return names[env] if env < len(names) else f"env{env}"


def _cell(run: _Run) -> dict[str, Any]:
    held_out = [_domain(run, env) for env in run.args["test_envs"]]
    labels = {
        "dataset": run.args["dataset"],
        "test_domain": "+".join(held_out),
        "model": run.model,
        "algorithm": run.args["algorithm"],
        "optimizer": run.optimizer,
        "variant": ", ".join(f"{key}={value}" for key, value in run.variant.items()),
    }
    classes, _ = _DATASETS.get(run.args["dataset"], (None, []))
    return labels | {
        "cell_id": identifier(labels),
        "held_out": held_out,
        "adaptive": is_adaptive(run.optimizer),
        "search": "random",
        "classes": classes,
        "definition": json.dumps({"train.steps": run.args.get("steps") or run.length}),
        **dict.fromkeys(["val_metric", "id_metric", "ood_metric"], "accuracy"),
    }


def _trial(run: _Run, cell: dict[str, Any], number: int) -> dict[str, Any]:
    given = {k: v for k, v in (run.choices | run.hparams).items() if k not in _OPTIMIZER_NAMES}
    given = json.loads(json.dumps(given), parse_constant=lambda _: None)
    stepping = {key: given.pop(key) for key in list(given) if _OPTIMIZER_SETTINGS.fullmatch(key)}
    params = {
        "optimizer": {"name": run.optimizer, **stepping},
        "algorithm": {"name": run.args["algorithm"]},
        "train": given,
    }
    anneals = [value for key, value in run.hparams.items() if key.endswith("penalty_anneal_iters")]
    times = np.nan_to_num(run.logged.get("step_time", 0.0 * run.steps))
    labels = ("cell_id", *LABELS)
    return {label: cell[label] for label in labels} | {
        "trial_id": identifier(cell["cell_id"], run.args["trial_seed"], number),
        "seed": run.args["trial_seed"],
        "number": number,
        "status": "done" if run.finished else "running",
        "params": json.dumps(params),
        "seconds": float(np.diff(run.steps, prepend=-1) @ times) or None,
        "penalty_from": anneals[0] if anneals else None,
    }


def _scores(run: _Run) -> dict[str, NDArray]:
    absent = np.full(len(run.steps), np.nan)

    def mean(envs: Sequence[int], part: str) -> NDArray:
        return np.mean([run.logged.get(f"env{e}_{part}_acc", absent) for e in envs] or [absent], 0)

    test = run.args["test_envs"]
    train = [env for env in run.envs if env not in test]
    return dict.fromkeys(["val_score", "id_score"], mean(train, "out")) | {
        "train_score": mean(train, "in"),
        "ood_score": mean(test, "in"),
        "oracle_score": mean(test, "out"),
    }


def _metrics(run: _Run) -> Iterator[dict[str, Any]]:
    """Yield every logged series, a fork's own included."""
    for key, values in run.logged.items():
        split, metric = "train", key
        if match := _ENV_KEY.fullmatch(key):
            split = f"{_domain(run, int(match[1]))}/{match[2]}"
            metric = "accuracy" if match[3] == "acc" else match[3]
        yield {"split": split, "metric": metric, "value": values}


def _stacked(series: Sequence[dict[str, Any]]) -> pd.DataFrame:
    """Join series of arrays into rows, repeating their names. A sweep can have ten million."""
    lengths = [len(one["step"]) for one in series]
    return pd.DataFrame(
        {
            column: pd.Categorical([one[column] for one in series]).repeat(lengths)
            if isinstance(first, str)
            else np.concatenate([one[column] for one in series])
            for column, first in series[0].items()
        }
    )


def _splits(run: _Run) -> Iterator[tuple[str, str, str]]:
    for env in run.envs:
        roles = ("test", "oracle") if env in run.args["test_envs"] else ("train", "val")
        for part, role in zip(("in", "out"), roles, strict=True):
            yield f"{_domain(run, env)}/{part}", role, _domain(run, env)
