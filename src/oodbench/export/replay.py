"""Scoring a restored model again, to prove that it is the one that its trial scored."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean

import numpy as np
import torch
from torch import Tensor

from oodbench.api import Metric, Predicted, Rows, Task
from oodbench.api.scoring import LOSS
from oodbench.data.progress import progress
from oodbench.engine.trainer.scoring import Pool
from oodbench.export.portable import Predict
from oodbench.export.restoring import Restored, WrongModelError, explaining
from oodbench.export.trial import StoredTrial

_ROUNDING = {"fp32": 1e-4, "fp16": 5e-3, "bf16": 3e-2}
"""How far outputs may lie from those of the trial, as a share of their spread."""
_JITTERS = 8


@dataclass(frozen=True)
class Replay:
    rows: int
    role: str
    metric: Metric
    score: float

    def __str__(self) -> str:
        role = "validation" if self.role == "val" else self.role
        score = f"{self.metric.name} {self.metric.format(self.score)}"
        return f"Replayed {self.rows:,} {role} rows: {score}, as recorded."


def replay(trial: StoredTrial, restored: Restored, predict: Predict, whole: bool = True) -> Replay:
    """Raise `WrongModelError` unless the score and the loss are the recorded ones.

    Without `whole`, only the smallest of the score's splits is replayed.
    """
    task, scoring = restored.task, restored.evaluator.scoring
    recorded = trial.selected_metrics(scoring.val.metric.higher_is_better)
    stored = {name: pool for name, pool in scoring.pools.items() if name in recorded}
    reading = scoring.val if scoring.val.names else scoring.ood
    pools = [stored[name] for name in reading.names if name in stored]
    if not (pools and whole):
        single = [pool for pool in stored.values() if len(pool.splits) == 1]
        pools = [pool for pool in single if pool.splits[0].role == "val"] or single
        pools = pools if whole else sorted(pools, key=lambda pool: len(pool.rows))[:1]
    if not pools:
        raise WrongModelError(f"Trial {trial.id} has no recorded score to hold its model to.")
    splits = {split.name: split for pool in pools for split in pool.splits}
    with explaining("The model fails on the trial's own rows"):
        parts = progress(splits.values(), "Replaying", " splits")
        outputs = {split.name: predict(split.rows) for split in parts}
    has_score = all(reading.metric.name in recorded[pool.name] for pool in pools)
    metric = reading.metric if has_score else LOSS
    # An accelerator's fp32 kernels round otherwise than a CPU's.
    rounding = max(_ROUNDING[trial.precision], _ROUNDING["fp16"] * ("cpu" not in trial.device))
    scores = [
        _held(task, pool, outputs, [metric, LOSS], recorded[pool.name], rounding) for pool in pools
    ]
    rows = sum(len(split.rows) for split in splits.values())
    return Replay(rows, pools[0].splits[0].role, metric, fmean(scores))


def _held(
    task: Task,
    pool: Pool,
    by_split: Mapping[str, Tensor],
    metrics: Sequence[Metric],
    recorded: dict[str, float],
    rounding: float,
) -> float:
    """Hold each metric to its recorded value, and return the first."""
    outputs = torch.cat([by_split[split.name] for split in pool.splits])
    found = [_measure(task, metric, outputs, pool.rows) for metric in metrics]
    for metric, now in zip(metrics, found, strict=True):
        then = recorded.get(metric.name, math.nan)
        if not math.isfinite(then) or math.isclose(now, then, rel_tol=rounding / 3, abs_tol=1e-9):
            continue
        # Rounding may flip a row that lies on a boundary, which a small group's score magnifies.
        nearby = [_measure(task, metric, one, pool.rows) for one in _jittered(outputs, rounding)]
        if not abs(now - then) <= 2 * np.abs(np.subtract(nearby, now)).max():
            raise WrongModelError(
                f'This is not the model that was scored: on "{pool.name}" its {metric.name} is '
                f"{now:.5g}, and the trial recorded {then:.5g}. Rerun the trial. If that does not "
                "help, test its model and algorithm with `oodbench check`."
            )
    return found[0]


def _measure(task: Task, metric: Metric, outputs: Tensor, rows: Rows) -> float:
    with np.errstate(all="ignore"):
        return float(metric.function(Predicted(task, outputs, rows)))


def _jittered(outputs: Tensor, rounding: float) -> Iterator[Tensor]:
    """Yield outputs as rounding might have left them: rows apart, and all rows alike."""
    generator = torch.Generator().manual_seed(0)
    spread = rounding * outputs.std(correction=0) + 1e-6 * outputs.abs()
    for _ in range(_JITTERS):
        own, shared = (
            torch.randn(s, generator=generator) for s in (outputs.shape, outputs[0].shape)
        )
        yield outputs + spread * (own + shared / 2)
