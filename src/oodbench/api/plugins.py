"""The four kinds of plugin, and what the engine offers an algorithm."""

import typing
from abc import abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor, nn

from oodbench.api.network import Network, State
from oodbench.api.objectives import Objective
from oodbench.api.tasks import Task
from oodbench.data.fetch.sources import Source
from oodbench.data.inputs import Inputs
from oodbench.data.rows import Rows
from oodbench.data.splits import Split
from oodbench.plugin.protocol import Protocol, Train
from oodbench.plugin.settings import Plugin
from oodbench.util.errors import UserError


class Dataset(Plugin):
    kind: ClassVar[str] = "dataset"

    @abstractmethod
    def protocol(self) -> Protocol:
        """Return the model and training settings that the benchmark prescribes."""

    def domains(self) -> Sequence[str]:
        """Name the domains that can be held out. A dataset with a fixed test set has none."""
        return ()

    @abstractmethod
    def task(self) -> Task: ...

    def sources(self) -> Sequence[Source]:
        """Describe the files that it reads, for `fetch` and for `oodbench data get` and `check`."""
        return ()

    def fetch(self, raw: Path) -> None:
        """Make sure the files are in the data folder `raw`, or raise `UserError` saying how.

        Only the driver calls this, before any training, so workers need no network.
        """
        for source in self.sources():
            source.ensure(raw)

    @abstractmethod
    def prepare(self, raw: Path, seed: int) -> Iterator[Split]:
        """Yield every split. Training splits must be selections of one `Rows`."""

    def legend(self, raw: Path) -> Mapping[str, Any]:
        """Return what an exported model's user must know, such as the names of its `classes`."""
        return {}


class Model(Plugin):
    kind: ClassVar[str] = "model"

    @abstractmethod
    def build(self, task: Task) -> Network:
        """Return a new network on the CPU. Torch's random state is already seeded."""

    def encode(self, inputs: Inputs) -> Inputs:
        """Turn inputs into what the network takes, such as tokens, position for position.

        The driver calls this before any worker does. Test rows are among the inputs, so
        nothing may be fitted here: see `Task.adapt`.
        """
        return inputs

    def portable(
        self, net: Network, inputs: Inputs, folder: Path
    ) -> tuple[nn.Module, tuple[Tensor, ...]]:
        """Return all that `oodbench export` traces, and two rows of made-up arguments for it.

        A model with its own `encode` puts that into the module, or saves its files in `folder`.
        `inputs` are the dataset's own.
        """
        rows = inputs.read(np.zeros(2, int))
        if self.encode(inputs) is not inputs or not torch.is_tensor(rows):
            raise UserError("The model does not take plain tensors, and defines no `portable`.")
        return net, (torch.zeros(rows.shape, dtype=rows.dtype),)


class Optimizer(Plugin):
    kind: ClassVar[str] = "optimizer"
    adaptive: ClassVar[bool | None] = None
    """Whether it scales steps by gradient statistics. Reports compare the two families."""
    needs_closure: ClassVar[bool] = False
    """Whether `step` takes several gradients, as SAM does. That rules out fp16."""

    @abstractmethod
    def build(self, net: Network) -> torch.optim.Optimizer: ...

    def step(self, opt: torch.optim.Optimizer, closure: Callable[[], Tensor]) -> None:
        """Make one update, if `needs_closure`. Each call of `closure` recomputes the gradients.

        Only its first call in a step changes BatchNorm statistics and the objective's state.
        """
        opt.step(typing.cast("Callable[[], float]", closure))

    def weights(self, opt: torch.optim.Optimizer, net: Network) -> State:
        """Return the weights to evaluate, leaving the network as it is."""
        return net.state_dict()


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


class Run(typing.Protocol):
    """One trial, as its algorithm sees it. It holds no way to test data.

    After an interruption `fit` is called again from the top, and finished stages load at once.
    So take randomness only from `rng` or from torch's own generator.
    """

    task: Task
    settings: Train
    rng: np.random.Generator
    validation: Rows | None
    """The validation rows that `Algorithm.validation_share` asked for."""

    def train(self, name: str, rows: Rows, phase: Phase) -> Network:
        """Train a stage and return its last weights. Name the result's stage "final"."""

    def checkpoints(self, net: Network) -> Iterator[tuple[int, Network]]:
        """Yield the step and network of each checkpoint of `net`'s stage, latest first."""

    def new_network(self) -> Network:
        """Return an untrained network, for a method that sets weights by other means."""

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


class Algorithm(Plugin):
    kind: ClassVar[str] = "algorithm"

    def check(self, task: Task) -> None:
        """Raise `UserError` if the method cannot work on this task. No trial has begun yet."""

    def validation_share(self) -> float:
        """Return the share of validation rows that `fit` fits on. They then count in no score."""
        return 0.0

    @abstractmethod
    def fit(self, run: Run, data: Rows) -> Network:
        """Train on `data`, in named stages, and return the result.

        If that is a stage's network, its checkpoints are the trial's. Any other network, or one
        changed since, is evaluated as a last stage of its own.
        """
