"""A study's results beside those of Gulrajani and Lopez-Paz (2021) and Naganuma et al. (2023)."""

import re
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from oodbench.analysis.selection import RULES, choose_checkpoints, winners
from oodbench.analysis.statistics import estimate
from oodbench.store.results import LABELS, Results

_ALGORITHMS = ("erm", "irm", "groupdro", "coral")
# DomainBed's results file of October 2020, training-domain selection: percent, mean and error.
# A domain is named as DomainBed names it, then as its folder does.
_SCORES: dict[tuple[str, ...], tuple[tuple[float, float], ...]] = {
    ("coloredmnist", "-90%"): ((10.0, 0.1), (10.2, 0.3), (10.0, 0.2), (9.9, 0.1)),
    ("rotatedmnist", "0"): ((95.9, 0.1), (95.5, 0.1), (95.6, 0.1), (95.8, 0.3)),
    ("vlcs", "c", "caltech101"): ((97.7, 0.4), (98.6, 0.1), (97.3, 0.3), (98.3, 0.1)),
    ("pacs", "a", "art_painting"): ((84.7, 0.4), (84.8, 1.3), (83.5, 0.9), (88.3, 0.2)),
    ("officehome", "a", "art"): ((61.3, 0.7), (58.9, 2.3), (60.4, 0.7), (65.3, 0.4)),
    ("terraincognita", "l100", "location_100"): (
        (49.8, 4.4),
        (54.6, 1.3),
        (41.2, 0.7),
        (51.6, 2.4),
    ),
    ("domainnet", "clip", "clipart"): ((58.1, 0.3), (48.5, 2.8), (47.2, 0.5), (59.2, 0.1)),
}
# Table 10 of Naganuma et al.: the best test score of any of their ERM trials with Adam.
_BEST_ADAM = {
    "coloredmnist": 73.92,
    "rotatedmnist": 96.40,
    "vlcs": 99.36,
    "pacs": 89.30,
    "officehome": 63.12,
    "terraincognita": 61.35,
    "domainnet": 58.48,
}
_STEPS = 5001
# The protocol's value of each setting that moves a result. A study may not record them all.
_PROTOCOL: dict[str, tuple[object, ...]] = {
    "dataset.image_size": (224,),
    "dataset.augment": (True,),
    "dataset.holdout": (0.2,),
    "dataset.label_noise": (0.25,),
    "model.frozen": (False,),
    "model.batch_norm": ("frozen", "folded"),
    "model.hidden": (0,),
    "model.lora": (0, None),
    "model.width": (64,),
    "train.augment": ("auto", "domainbed"),
    "train.average": ("none",),
    "train.balance": (True,),
    "train.clip": (0,),
    "train.envs_per_batch": (0,),
    "train.head_lr": (1,),
    "train.l2": (0,),
    "train.layer_decay": (1,),
    "train.schedule": ("constant",),
    "train.warmup": (0,),
}


class Published(NamedTuple):
    score: float
    se: float


def beside_published(results: Results) -> pd.DataFrame:
    """Return the cells that DomainBed also reports. `unlike` names how their protocol differs.

    Like the published figures, `ood_score` is selected by the `id` rule from every step, and
    `highest` is the best test score of any seed, trial and step.
    """
    chosen = winners(choose_checkpoints(results, RULES["id"], any_step=True))
    steps, rows = results.checkpoints, []
    highest = steps.ood_score.groupby(steps.trial).max().groupby(results.trials.cell_id).max()
    for cell_id, scores in chosen.groupby("cell_id", sort=False).ood_score:
        cell = results.cells.loc[cell_id]
        if published := _look_up(cell):
            ours = estimate(scores)
            unlike = list(_differences(cell, results.splits[results.splits.cell_id == cell_id]))
            is_adam = (_plugin(cell, "algorithm"), _plugin(cell, "optimizer")) == ("erm", "adam")
            best_adam = _BEST_ADAM[_plugin(cell, "dataset")] / 100 if is_adam else np.nan
            rows.append(
                {"cell_id": cell_id, **cell[LABELS], "ood_score": ours.mean, "ood_se": ours.se}
                | {"ood_high": ours.high, "published": published.score}
                | {"published_se": published.se, "highest": highest[cell_id]}
                | {"published_highest": best_adam}
                | {"seeds": scores.count(), "unlike": ", ".join(unlike)}
            )
    return pd.DataFrame(rows)


def _plugin(cell: pd.Series, kind: str) -> str:
    return re.sub(r"[-_ ]", "", str(cell.definition.get(f"{kind}.name", cell[kind])).lower())


def _look_up(cell: pd.Series) -> Published | None:
    algorithm = _plugin(cell, "algorithm")
    for (dataset, *domains), scores in _SCORES.items():
        here = dataset == _plugin(cell, "dataset") and cell.test_domain.lower() in domains
        if here and algorithm in _ALGORITHMS:
            return Published(*np.divide(scores[_ALGORITHMS.index(algorithm)], 100))
    return None


def _differences(cell: pd.Series, splits: pd.DataFrame) -> Iterator[str]:
    definition: Mapping[str, Any] = cell.definition
    if _plugin(cell, "optimizer") != "adam":
        yield "not Adam"
    model = str(definition.get("model.arch") or _plugin(cell, "model"))
    expected = "convnet" if _plugin(cell, "dataset").endswith("mnist") else "resnet50"
    if (
        model not in (expected, f"{expected}.tv_in1k")
        or definition.get("model.pretrained") is False
    ):
        yield f"not its {expected}"
    if (steps := definition.get("train.steps")) != _STEPS:
        yield f"{steps} steps, not {_STEPS}" if isinstance(steps, int) else f"not {_STEPS} steps"
    for key, allowed in _PROTOCOL.items():
        if definition.get(key, allowed[0]) not in allowed:
            yield f"another {key}"
    batch = definition.get("train.batch_size")
    domains = splits.split[splits.role == "train"].nunique()
    if batch == "full" or (isinstance(batch, int) and domains and not 8 <= batch / domains <= 512):
        yield "another train.batch_size"
    if cell.unlabeled:
        yield "unlabeled test inputs"
    stated = splits.dropna(subset=["size", "published"])
    if (stated["size"] != stated.published).any():
        yield "other data sizes"
