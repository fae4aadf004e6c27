"""Small studies written straight into a store, and a way to call the command line on them."""

import json
from collections import Counter

import numpy as np
import pandas as pd
from typer.testing import CliRunner

from oodbench.cli import app
from oodbench.store import insert, writing

LABELS = {"dataset": "digits", "test_domain": "c", "model": "mlp", "algorithm": "erm"}
LABELS |= {"optimizer": "adam", "variant": ""}
LR = {"optimizer.lr": {"low": 1e-5, "high": 1e-1, "log": True}}
OPTIMIZERS = ["sgd", "momentum", "nesterov", "rmsprop", "adam"]


def trial(val, ood, **fields):
    """Return a trial whose checkpoints, at steps 10, 20, ..., have these scores."""
    return (
        LABELS
        | {"seed": 0, "status": "done", "lr": 1e-3, "top_share": 0.3, "oracle": None}
        | {"val": np.atleast_1d(val).tolist(), "ood": np.atleast_1d(ood).tolist()}
        | fields
    )


def build(folder, trials, size=1000, published=None, facts=None, **cell_fields):
    """Write the trials as a study. Trial ids are t0, t1, ... in the order given."""
    cells, numbers, rows, scores, metrics, splits = {}, Counter(), [], [], [], {}
    predictions = []
    for i, given in enumerate(trials):
        labels = {label: given[label] for label in LABELS}
        cell = {"cell_id": "/".join(labels.values()), **labels}
        search = (cell["cell_id"], given["seed"])
        cells.setdefault(
            cell["cell_id"],
            cell
            | {"position": len(cells), "held_out": labels["test_domain"].split("+")}
            | {"auxiliary": "+" in labels["test_domain"], "search": "random", "classes": 10}
            | {"adaptive": labels["optimizer"] in OPTIMIZERS[3:], "id_metric": "accuracy"}
            | {"space": json.dumps(LR), "ood_metric": "accuracy", "val_metric": "accuracy"}
            | {"grid": json.dumps(given.get("grid", {}))}
            | cell_fields
            | given.get("cell", {}),
        )
        params = {kind: {"name": labels[kind]} for kind in ("dataset", "model", "algorithm")}
        params["optimizer"] = {"name": labels["optimizer"], "lr": given["lr"], "eps": None}
        params["algorithm"] |= given.get("algorithm_settings", {})
        rows.append(
            cell
            | {"trial_id": f"t{i}", "number": numbers[search], "params": json.dumps(params)}
            | {key: given.get(key) for key in ("seed", "status", "penalty_from", "updates")}
            | {"device": "cpu", "precision": given.get("precision", "fp32")}
            | {"fingerprint": given.get("fingerprint", f"data-{given['seed']}")}
            | {"versions": json.dumps({"torch": given.get("torch", "2.14")})}
        )
        numbers[search] += 1
        for k, (val, ood) in enumerate(zip(given["val"], given["ood"], strict=True)):
            at = {"trial_id": f"t{i}", "stage": "final", "step": 10 * (k + 1)}
            scores.append(
                at
                | {"val_score": val, "id_score": val, "ood_score": ood, "train_score": val}
                | {"oracle_score": given["oracle"] and given["oracle"][k]}
                | {name: values[k] for name, values in given.get("scores", {}).items()}
            )
            metrics.append(
                at | {"split": "c/in", "metric": "top_share", "value": given["top_share"]}
            )
            metrics += [
                at | {"split": split, "metric": metric, "value": values[k]}
                for (split, metric), values in given.get("metrics", {}).items()
            ]
        if "predictions" in given:
            at = {"trial_id": f"t{i}", "step": 10, "split": "c/in"}
            predictions.append(pd.DataFrame(given["predictions"] | at).reset_index(names="row"))
        for split, role in (
            ("a/in", "train"),
            ("b/in", "train"),
            ("a/out", "val"),
            ("c/in", "test"),
        ):
            splits[*search, split] = {"cell_id": search[0], "seed": search[1], "split": split} | {
                "role": role,
                "domain": split[0],
                "size": size,
                "published": published,
                "majority": 0.12,
            }
    with writing(folder) as connection:
        insert(connection, "cells", list(cells.values()))
        insert(connection, "trials", rows)
        insert(connection, "scores", scores)
        insert(connection, "metrics", metrics)
        insert(connection, "splits", list(splits.values()))
        for rows in predictions:
            insert(connection, "predictions", rows)
        insert(connection, "study", [{"key": k, "value": v} for k, v in (facts or {}).items()])
    return folder


def add(folder, table, *rows):
    with writing(folder) as connection:
        insert(connection, table, rows)
    return folder


def sound_trials(optimizers=("momentum", "adam"), seeds=3, **fields):
    """Return searches of 12 trials that cover their range and peak early, in its middle."""
    random = np.random.default_rng(0)
    places = np.array([5, 0, 11, 3, 8, 6, 1, 10, 4, 7, 2, 9]) / 11
    return [
        trial(
            (0.9 - (place - 0.5) ** 2) * np.array([0.7, 1, 0.95]) + random.normal(0, 0.002, 3),
            (0.7 - (place - 0.5) ** 2) * np.array([0.7, 1, 0.9]) + random.normal(0, 0.01, 3),
            **{"optimizer": optimizer, "seed": seed, "lr": 1e-5 * 1e4**place} | fields,
        )
        for optimizer in optimizers
        for seed in range(seeds)
        for place in places
    ]


def cli(*arguments):
    """Run a command in this process. A `UserError` is raised, for the test to catch."""
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)


def rows_of(study, *arguments):
    return json.loads(cli("report", "--study", study, "--format", "json", *arguments).stdout)
