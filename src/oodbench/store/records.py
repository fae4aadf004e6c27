"""What a trial reports, from the worker through its journal to the database."""

from dataclasses import dataclass
from typing import Literal

Status = Literal["running", "done", "diverged", "pruned", "failed"]
Metrics = dict[str, dict[str, float]]
"""Values by split, then by metric."""


@dataclass(frozen=True)
class Scores:
    """What a dataset's protocol makes of a checkpoint's metrics: a row of `scores`."""

    val_score: float | None = None
    id_score: float | None = None
    ood_score: float | None = None
    train_score: float | None = None
    oracle_score: float | None = None
    val_score_a: float | None = None
    val_score_b: float | None = None
    id_score_a: float | None = None
    id_score_b: float | None = None


@dataclass(frozen=True)
class Attempt:
    """A worker has begun a trial. It repeats the checkpoints that it keeps of earlier attempts."""

    versions: dict[str, str]


@dataclass(frozen=True)
class Progress:
    stage: str
    step: int
    total: int


@dataclass(frozen=True)
class Checkpoint:
    """One evaluation, or without `scores` some values that an algorithm recorded."""

    stage: str
    step: int
    metrics: Metrics
    scores: Scores | None = None


@dataclass(frozen=True)
class TrialResult:
    """How an attempt ended."""

    status: Status
    fingerprint: str | None = None
    """Of the data, as split for the trial's seed."""
    share: float = 1.0
    """Of its steps that the trial was asked to run."""
    val_score: float | None = None
    """Of the selected checkpoint. It is the one number that the search hears."""
    final_stage: str = "final"
    penalty_from: int | None = None
    seconds: float | None = None
    updates: int | None = None
    """Optimizer steps of all its stages, shared ones included."""
    gradients: int | None = None
    """Backward passes over a batch that those steps took."""
    device: str | None = None
    precision: str | None = None
    micro_batch: int | None = None
    """Rows a pass, if the device ran out of memory with those that the spec asks for."""
    error: str | None = None


Event = Attempt | Progress | Checkpoint | TrialResult
