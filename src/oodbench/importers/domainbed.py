"""A DomainBed sweep as a study: a trial for each run in its logs."""

import json
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from oodbench.importers.logs import ENV_KEY, OPTIMIZER_NAMES, LoggedRun
from oodbench.importers.saving import MEASURE_COLUMNS, identifier, importing, is_adaptive
from oodbench.importers.sweeps import read_sweep
from oodbench.store.results import LABELS, SHARE
from oodbench.util.hashing import digest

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
_MEASURES = [("accuracy", True, SHARE), ("loss", False, "loss"), ("ece", False, SHARE)]
_SPLIT_COLUMNS = ["cell_id", "seed", "split", "role", "domain"]
_RUNS_AT_ONCE = 500
_OPTIMIZER_SETTINGS = re.compile(r"lr|weight_decay|momentum|eps|alpha|beta_?[12]")


def import_domainbed(folder: Path, out: Path, include_unfinished: bool = False) -> list[str]:
    """Import every run under `folder`, and return notes on what was odd about them."""
    notes: list[str] = []
    runs = read_sweep(folder, notes, include_unfinished)
    single = {run.args["dataset"] for run in runs if len(run.args["test_envs"]) == 1}

    cells: dict[str, dict[str, Any]] = {}
    kept, splits = [], set()
    for run, cell, number in _numbered(runs, notes):
        cell["auxiliary"] = len(cell["held_out"]) > 1 and cell["dataset"] in single
        cell = cells.setdefault(cell["cell_id"], cell | {"position": len(cells), "seeds": []})
        seed = run.args["trial_seed"]
        cell["seeds"] = sorted({*cell["seeds"], seed})
        kept.append((run, _trial(run, cell, number)))
        splits |= {(cell["cell_id"], seed, *split) for split in _splits(run)}
    logged = {series["metric"] for run in runs for series in _metrics(run)}
    measures = [(cell, *one) for cell in cells for one in _MEASURES if one[0] in logged]
    with importing(out, folder, notes) as add:
        add("cells", list(cells.values()))
        add("measures", pd.DataFrame(measures, columns=MEASURE_COLUMNS))
        add("splits", pd.DataFrame(sorted(splits), columns=_SPLIT_COLUMNS))
        add("trials", [trial for _, trial in kept])
        for start in range(0, len(kept), _RUNS_AT_ONCE):
            part = [
                (run, {"trial_id": trial["trial_id"], "stage": "final", "step": run.steps})
                for run, trial in kept[start : start + _RUNS_AT_ONCE]
            ]
            add("scores", _stacked([key | _scores(run) for run, key in part]))
            add("metrics", _stacked([key | one for run, key in part for one in _metrics(run)]))
    return notes


def _numbered(
    runs: Sequence[LoggedRun], notes: list[str]
) -> Iterator[tuple[LoggedRun, dict[str, Any], int]]:
    """Yield each run with its cell and its number, leaving out copies and abandoned starts."""
    stride = 1 + max(run.args["hparams_seed"] for run in runs)
    seen: dict[str, set[str]] = defaultdict(set)  # results, by settings
    taken: Counter[str] = Counter()
    for run in runs:
        slot, earlier = identifier(run.slot, run.variant), seen[run.settings]
        results = digest(run.steps, {k: v for k, v in run.logged.items() if ENV_KEY.fullmatch(k)})
        if results in earlier or (earlier and not run.finished):
            notes.append(f"Skipped {run.path.parent}: it repeats another run.")
            continue
        if earlier:
            notes.append(
                f"Kept {run.path.parent}: it has another run's settings, and other results."
            )
        earlier.add(results)
        yield run, _cell(run), run.args["hparams_seed"] + stride * taken[slot]
        taken[slot] += 1


def _domain(run: LoggedRun, env: int) -> str:
    _, names = _DATASETS.get(run.args["dataset"], (None, []))
    return names[env] if env < len(names) else f"env{env}"


def _cell(run: LoggedRun) -> dict[str, Any]:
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
        "grid": json.dumps(run.variant),
        "adaptive": is_adaptive(run.optimizer),
        "search": "random",
        "classes": classes,
        "definition": json.dumps({"train.steps": run.args.get("steps") or run.length}),
        **dict.fromkeys(["val_metric", "id_metric", "ood_metric"], "accuracy"),
    }


def _trial(run: LoggedRun, cell: dict[str, Any], number: int) -> dict[str, Any]:
    given = {k: v for k, v in (run.choices | run.hparams).items() if k not in OPTIMIZER_NAMES}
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
        "updates": run.length,
        "penalty_from": anneals[0] if anneals else None,
    }


def _scores(run: LoggedRun) -> dict[str, NDArray]:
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


def _metrics(run: LoggedRun) -> Iterator[dict[str, Any]]:
    """Yield every logged series, a fork's own included."""
    for key, values in run.logged.items():
        split, metric = "train", key
        if match := ENV_KEY.fullmatch(key):
            split = f"{_domain(run, int(match[1]))}/{match[2]}"
            metric = "accuracy" if match[3] == "acc" else match[3]
        yield {"split": split, "metric": metric, "value": values}


def _stacked(series: Sequence[dict[str, Any]]) -> pd.DataFrame:
    """Join series of arrays into rows, repeating their names."""
    lengths = [len(one["step"]) for one in series]
    return pd.DataFrame(
        {
            column: pd.Categorical([one[column] for one in series]).repeat(lengths)
            if isinstance(first, str)
            else np.concatenate([one[column] for one in series])
            for column, first in series[0].items()
        }
    )


def _splits(run: LoggedRun) -> Iterator[tuple[str, str, str]]:
    for env in run.envs:
        roles = ("test", "oracle") if env in run.args["test_envs"] else ("train", "val")
        for part, role in zip(("in", "out"), roles, strict=True):
            yield f"{_domain(run, env)}/{part}", role, _domain(run, env)
