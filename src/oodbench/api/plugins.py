"""Datasets, models and algorithms: with optimizers, the kinds of plugin that make a trial."""

from abc import abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, ClassVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from oodbench.api.network import Network
from oodbench.api.run import Run
from oodbench.api.tasks import Task
from oodbench.data.checks import Refusal
from oodbench.data.fetch.sources import Source
from oodbench.data.inputs import Inputs
from oodbench.data.rows import Rows
from oodbench.data.splits import Split
from oodbench.plugin.protocol import Protocol
from oodbench.plugin.settings import NoEffect, Plugin, Regime
from oodbench.util.errors import UserError


@dataclass(frozen=True, eq=False)
class NewRows:
    """Some rows of a file that a user wants predictions for."""

    names: Sequence[str] | None
    """What identifies each row, such as an image's path."""
    inputs: Inputs
    targets: NDArray | None = None
    """If the file has them. A class that the task does not know is -1."""


class Dataset(Plugin):
    """Examples in splits, with their task and the protocol for training on them."""

    kind: ClassVar[str] = "dataset"

    accept: Annotated[tuple[Refusal, ...], NoEffect("it only lets a study begin")] = ()
    """Checks of the data that only report, and do not refuse, such as `["repeated-rows"]`."""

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

    def notes(self) -> Sequence[str]:
        """Say what it decided for the user, such as a column that it left out. Reports show it."""
        return ()

    def read_new(self, path: Path, legend: Mapping[str, Any]) -> Iterator[NewRows]:
        """Yield a new file's or folder's rows a few at a time, for `oodbench predict`."""
        raise UserError(
            "This dataset cannot read new inputs, as it defines no `read_new`. "
            "`oodbench export` writes its model for plain PyTorch."
        )


class Model(Plugin):
    """Builds a network for a task."""

    kind: ClassVar[str] = "model"

    @abstractmethod
    def build(self, task: Task) -> Network:
        """Return a new network on the CPU. Torch's random state is already seeded."""

    def regime(self) -> Regime:
        """Say what trains, which decides the optimizers' default rates and ranges.

        By default that follows the settings `frozen` and `pretrained`, if the model has them.
        """
        if getattr(self, "frozen", False):
            return "frozen"
        return "fine-tuning" if getattr(self, "pretrained", False) else "scratch"

    def encode(self, inputs: Inputs) -> Inputs:
        """Turn inputs into what the network takes, such as tokens, position for position.

        The driver calls this too, so leave heavy work to `Inputs.preload`. Test rows are among the
        inputs, so nothing may be fitted here: see `Task.adapt`.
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


class Algorithm(Plugin):
    """A way to train, written as stages that the engine runs."""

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
