"""Time every report, status, sql and merge on a study of 20,000 trials of 50 checkpoints.

    python benchmarks/speed/reports.py [FOLDER]

The study is built in FOLDER, or reused if it is there. Each command runs in a process of its own,
so the figures include start-up.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from itertools import product
from pathlib import Path

import numpy as np
import pandas as pd

from oodbench.plugin import registry
from oodbench.store import DATABASE, insert, writing

DATASETS, SEEDS, TRIALS, CHECKPOINTS = 4, 5, 100, 50
ALGORITHMS = ["erm", "irm"]
OPTIMIZERS = ["sgd", "momentum", "nesterov", "rmsprop", "adam"]
SPACE = {
    "optimizer.lr": {"low": 1e-5, "high": 1e-2, "log": True},
    "optimizer.weight_decay": {"low": 1e-6, "high": 1e-2, "log": True},
    "optimizer.eps": {"low": 1e-8, "high": 1e-3, "log": True},
}
# Four domains in two parts each, and three metrics: 24 rows a checkpoint, as on PACS.
NEED_OTHER_STUDIES = ("sem", "published", "notes", "ei-dynamics", "regrouping")
SPLITS = """
SELECT cell_id, seed, domain || '/' || part AS split, domain, 2000 AS size, 0.2 AS majority,
       CASE WHEN domain = 'a' THEN if(part = 'in', 'test', 'oracle')
            ELSE if(part = 'in', 'train', 'val') END AS role
FROM (SELECT DISTINCT cell_id, seed FROM trials), unnest(['a', 'b', 'c', 'd']) d(domain),
     unnest(['in', 'out']) p(part)
"""
METRICS = """
SELECT trial_id, stage, step, split, metric, 0.2 + id_score * random() / 2 AS value
FROM scores, (SELECT DISTINCT split FROM splits),
     unnest(['accuracy', 'loss', 'top_share']) m(metric)
"""
PREDICTIONS = """
SELECT trial_id, step, 'a/in' AS split, "row", "row" % 7 AS target,
       (hash(trial_id, "row") % 2)::INTEGER AS score, ("row" + 1 - score) % 7 AS prediction
FROM (SELECT DISTINCT ON (cell_id, seed) trial_id, step FROM scores JOIN trials USING (trial_id)
      ORDER BY cell_id, seed, val_score DESC), range(2000) rows("row")
"""


def build(folder: Path) -> None:
    random = np.random.default_rng(0)
    cells, trials = [], []
    for dataset, algorithm, optimizer in product(range(DATASETS), ALGORITHMS, OPTIMIZERS):
        cell = {"cell_id": f"{dataset}-{algorithm}-{optimizer}", "dataset": f"set-{dataset}"}
        cell |= {"test_domain": "a", "model": "mlp", "algorithm": algorithm, "optimizer": optimizer}
        cells.append(
            cell
            | {"position": len(cells), "held_out": ["a"], "search": "smac", "classes": 7}
            | {"adaptive": optimizer in OPTIMIZERS[3:], "space": json.dumps(SPACE)}
            | dict.fromkeys(["val_metric", "id_metric", "ood_metric"], "accuracy")
        )
        for seed, number in product(range(SEEDS), range(TRIALS)):
            params = {
                "dataset": {"name": "pacs", "image_size": 224},
                "model": {"name": "mlp", "width": 256, "depth": 3, "dropout": 0.0},
                "train": {"steps": 5001, "batch_size": 96, "eval_every": 100, "clip": None},
                "algorithm": {"name": algorithm},
                "optimizer": {"name": optimizer}
                | {
                    key.partition(".")[2]: s["low"] * (s["high"] / s["low"]) ** random.random()
                    for key, s in SPACE.items()
                },
            }
            trials.append(
                cell
                | {"trial_id": random.bytes(6).hex(), "seed": seed, "number": number}
                | {"status": "done", "params": json.dumps(params)}
            )
    steps = np.arange(1, CHECKPOINTS + 1) * 100
    level = random.uniform(0.1, 0.8, (len(trials), 1)) * (1 - np.exp(-steps / 1500))
    noise = random.normal(0, 0.01, (3, *level.shape))
    scores = pd.DataFrame(
        {
            "trial_id": np.repeat([trial["trial_id"] for trial in trials], CHECKPOINTS),
            "stage": "final",
            "step": np.tile(steps, len(trials)),
            "id_score": (0.14 + level + noise[0]).ravel(),
            "ood_score": (0.14 + level**2 + noise[1]).ravel(),
            "oracle_score": (0.14 + level**2 + noise[2]).ravel(),
            "train_score": (0.16 + level).ravel(),
        }
    )
    with writing(folder) as connection:
        insert(connection, "cells", cells)
        insert(connection, "trials", trials)
        halves = [f"{score}_score_{half}" for score in ("val", "id") for half in "ab"]
        copies = dict.fromkeys(["val_score", *halves], scores.id_score)
        insert(connection, "scores", scores.assign(**copies))
        connection.execute(f"INSERT INTO splits BY NAME {SPLITS}")
        connection.execute(f"INSERT INTO metrics BY NAME {METRICS}")
        connection.execute(f"INSERT INTO predictions BY NAME {PREDICTIONS}")


def measure(folder: Path, arguments: list[str]) -> None:
    """Run a command, in which STUDY stands for the study's folder."""
    words = [str(folder) if word == "STUDY" else word for word in arguments]
    command = [sys.executable, "-m", "oodbench", *words]
    start = time.perf_counter()
    child = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True)
    notes = child.stderr.read()
    _, status, usage = os.wait4(child.pid, 0)
    wall, cpu = time.perf_counter() - start, usage.ru_utime + usage.ru_stime
    name = " ".join(arguments).replace(" --study STUDY", "")[:40]
    result = f"{wall:6.1f} {cpu:6.1f} {usage.ru_maxrss / 1024:6.0f}"
    if status:
        sys.exit(f"{name} failed:\n{notes}")
    print(f"{name:40} {result}", flush=True)


def main(folder: Path) -> None:
    if not (folder / DATABASE).exists():
        # In another process: Linux counts a parent's peak memory into its children's.
        subprocess.run([sys.executable, __file__, "--build", str(folder)], check=True)
    print(f"{'command':40} wall s  CPU s     MB")
    report = ["report", "--study", "STUDY"]
    for kind in ("table", "plot"):
        for name in (name for name in registry.names(kind) if name not in NEED_OTHER_STUDIES):
            measure(folder, [*report, f"--{kind}", name])
    measure(folder, [*report, "--table", "ranking", "--metric", "loss"])
    measure(folder, [*report, "early-stopping"])
    measure(folder, report)
    measure(folder, ["status", "--study", "STUDY"])
    measure(folder, ["sql", "--study", "STUDY", "--format=csv", "FROM checkpoints"])
    with tempfile.TemporaryDirectory() as merged:
        measure(folder, ["merge", "STUDY", "--out", merged])


if __name__ == "__main__":
    if sys.argv[1:2] == ["--build"]:
        build(Path(sys.argv[2]))
    else:
        with tempfile.TemporaryDirectory() as scratch:
            main(Path(sys.argv[1] if sys.argv[1:] else scratch))
