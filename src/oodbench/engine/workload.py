"""A dataset as one cell uses it: domains held out, inputs encoded, splits given their roles."""

import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
import torch

from oodbench.api import Inputs, Rows, Split, Task
from oodbench.data.splits import Role
from oodbench.plugin import registry
from oodbench.util.errors import UserError
from oodbench.util.hashing import derive_seed, digest

_KEPT = 5  # trials cycle through the seeds, and few studies have more
_WHEN_HELD_OUT: dict[Role, Role] = {"train": "test", "val": "oracle"}


@dataclass(frozen=True, eq=False)
class Workload:
    task: Task
    splits: tuple[Split, ...]
    train: Rows
    fingerprint: str
    """Of all the dataset's splits, whichever are held out."""

    @property
    def row_size(self) -> float:
        """The numbers in one encoded row, which a frozen backbone makes few. Text has no limit."""
        row = self.train.inputs.read(self.train.index[:1])
        return row.numel() if torch.is_tensor(row) and row.is_floating_point() else math.inf

    def lend_validation(self, share: float, seed: int) -> tuple["Workload", Rows | None]:
        """Move a random share of each validation split out of scoring, and return it."""
        if not share:
            return self, None
        rng = np.random.default_rng(derive_seed(seed, "lend"))
        splits, lent = [], []
        for split in self.splits:
            if split.role == "val":
                order = rng.permutation(len(split.rows))
                cut = int(share * len(order))
                lent.append(split.rows[np.sort(order[:cut])])
                split = replace(split, rows=split.rows[np.sort(order[cut:])])
            splits.append(split)
        if not sum(map(len, lent)):
            raise UserError("This algorithm fits on validation rows, and the dataset has none.")
        return replace(self, splits=tuple(splits)), Rows.concat(lent)


def load_workload(
    params: Mapping[str, Any], held_out: Sequence[str], raw: Path, seed: int
) -> Workload:
    """Return the data for a trial with these settings. A worker keeps the last few."""
    return _workload(_key(params["dataset"]), _key(params["model"]), tuple(held_out), raw, seed)


def fingerprint(params: Mapping[str, Any], raw: Path, seed: int) -> str:
    """Identify a dataset's content and its splits under one seed."""
    return _prepared(_key(params["dataset"]), raw, seed)[2]


def unencoded_inputs(params: Mapping[str, Any], raw: Path, seed: int) -> Inputs:
    """Return the training inputs as the dataset gives them to a model's `encode`."""
    _, splits, _ = _prepared(_key(params["dataset"]), raw, seed)
    return next(split.rows.inputs for split in splits if split.role == "train")


def forget_workloads() -> None:
    """Free the kept datasets. Their files are read again on next use."""
    _workload.cache_clear()
    _prepared.cache_clear()


def _key(settings: Mapping[str, Any]) -> str:
    return json.dumps(settings, sort_keys=True)


@lru_cache(maxsize=_KEPT)
def _workload(
    dataset: str, model: str, held_out: tuple[str, ...], raw: Path, seed: int
) -> Workload:
    task, prepared, fingerprint = _prepared(dataset, raw, seed)
    encode = registry.build("model", json.loads(model)).encode
    sources = {id(split.rows.inputs): split.rows.inputs for split in prepared}
    encoded = {key: encode(inputs) for key, inputs in sources.items()}
    for inputs in encoded.values():
        inputs.preload()
    splits = []
    for split in prepared:
        role = (
            _WHEN_HELD_OUT.get(split.role, split.role) if split.domain in held_out else split.role
        )
        rows = replace(split.rows, inputs=encoded[id(split.rows.inputs)])
        splits.append(replace(split, role=role, rows=rows))
    training = [split.rows for split in splits if split.role == "train"]
    name = json.loads(dataset)["name"]
    if not sum(map(len, training)):
        raise UserError(f'Dataset "{name}" has no training rows.')
    for split in splits:
        if split.name in (task.val.splits or ()) and split.role != "val":
            raise UserError(f'Dataset "{name}" selects on "{split.name}", a {split.role} split.')
    train = Rows.concat(training)
    return Workload(task.fitted(train), tuple(splits), train, fingerprint)


@lru_cache(maxsize=_KEPT)
def _prepared(settings: str, raw: Path, seed: int) -> tuple[Task, list[Split], str]:
    dataset = registry.build("dataset", json.loads(settings))
    splits = list(dataset.prepare(raw, seed))
    fingerprint = digest([_identity(split) for split in splits])
    return dataset.task(), splits, fingerprint


def _identity(split: Split) -> list[Any]:
    rows = split.rows
    return [split.name, rows.inputs.fingerprint, rows.index, rows.targets, rows.env, rows.columns]
