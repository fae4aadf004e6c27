"""What the engine offers an algorithm: stages, predictions and a place for records."""

import typing
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import Tensor

from oodbench.api.network import Network
from oodbench.api.objectives import Objective
from oodbench.api.optimizer import Optimizer
from oodbench.api.tasks import Task
from oodbench.data.rows import Rows
from oodbench.plugin.protocol import Train

FINAL = "final"
"""The name of the stage that holds a trial's result."""


@dataclass(frozen=True)
class Phase:
    """How one stage trains."""

    objective: Objective
    train: Train | None = None
    """Replaces the trial's settings: `run.settings.model_copy(update={"steps": 100})`."""
    start: Network | None = None
    """Train a copy of this network in place of a new one."""
    keep_checkpoints: bool = False
    """Save weights at every checkpoint, so that `Run.checkpoints` need not train again."""
    rate: float = 1.0
    """Multiplies the learning rate of the study's optimizer, whichever that is."""
    optimizer: Optimizer | None = None
    """The study's optimizer with other settings: `run.optimizer.model_copy(update={...})`."""
    freeze: str | Sequence[str] = ()
    """Names parts of the network, such as "features", that stay as they are and in eval mode."""


class Run(typing.Protocol):
    """One trial, as its algorithm sees it. It holds no way to test data.

    After an interruption `fit` is called again from the top, and finished stages load at once.
    So take randomness only from `rng` or from torch's own generator.
    """

    task: Task
    settings: Train
    optimizer: Optimizer
    rng: np.random.Generator
    validation: Rows | None
    """The validation rows that `Algorithm.validation_share` asked for."""
    unlabeled: Rows | None
    """Under `unlabeled = true`, rows of the held-out domain that no score counts. No targets."""

    def train(self, name: str, rows: Rows, phase: Phase) -> Network:
        """Train a stage and return its last weights. Name the result's stage "final"."""

    def checkpoints(self, net: Network) -> Iterator[tuple[int, Network]]:
        """Yield the step and network of each checkpoint of `net`'s stage, latest first."""

    def new_network(self) -> Network:
        """Return an untrained network, to change before it is a `start` or to set by hand.

        The first has the weights that the next stage would begin with.
        """

    def predict(self, net: Network, rows: Rows) -> Tensor:
        """Return [rows, outputs] on the CPU, without augmentation."""

    def features(self, net: Network, rows: Rows) -> Tensor:
        """Return [rows, width] on the CPU, without augmentation."""

    def validate(self, net: Network) -> float | None:
        """Return the validation score, or None if the protocol has no validation set."""

    def record(self, stage: str, split: str, values: Mapping[str, float], step: int = 0) -> None:
        """Add rows to the study's `metrics`."""

    def save(self, name: str, columns: Mapping[str, Any]) -> None:
        """Keep a table with the trial, as `trials/<trial_id>/<name>.parquet`."""
