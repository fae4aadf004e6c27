"""Running an algorithm's `fit` without training, to learn what it would do."""

import copy
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from oodbench.api import Network, Phase, Rows
from oodbench.engine.hardware import CPU, Hardware
from oodbench.engine.trainer.history import History
from oodbench.engine.trainer.optimizing import Optimizing, rate_multiples
from oodbench.engine.trainer.run import Planned, Trainer, Workspace
from oodbench.engine.trainer.scaling import LossScale
from oodbench.engine.trainer.stage import Observer, freezing
from oodbench.engine.workload import Workload
from oodbench.spec import TrialSpec
from oodbench.store.records import Checkpoint

_ROWS = 64


class Rehearsal(Trainer):
    """Its stages return untrained, and its predictions are those of a few rows, repeated."""

    def __init__(self, spec: TrialSpec, workload: Workload, hardware: Hardware = CPU) -> None:
        super().__init__(spec, workload, hardware, Workspace(Path(), Path()))

    def network(self) -> Network:
        """Return a network with the modules, but not the weights, of the trial's result."""
        return self._run_algorithm()

    def predict(self, net: Network, rows: Rows) -> Tensor:
        return self._on_part(rows, lambda part: Trainer.predict(self, net, part))

    def features(self, net: Network, rows: Rows) -> Tensor:
        return self._on_part(rows, lambda part: Trainer.features(self, net, part))

    def validate(self, net: Network) -> float | None:
        return 0.5 if self._evaluator.scoring.val.names else None

    def save(self, name: str, columns: Mapping[str, Any]) -> None:
        pass

    def _load_or_train(self, net: Network, planned: Planned, observer: Observer) -> History:
        return History([Checkpoint("", planned.recipe.steps - 1, {})], net.state_dict())

    def _on_part(self, rows: Rows, compute: Callable[[Rows], Tensor]) -> Tensor:
        return repeated(compute(spread(rows, _ROWS)), len(rows))


def check_method(spec: TrialSpec, workload: Workload, net: Network) -> None:
    """Raise `UserError` if the trial's first stage could not train, reading no input.

    `net` is the model's network for this task. Later stages are checked as they begin.
    """
    with suppress(_Enough), CPU.own_randomness():
        _FirstStage(spec, workload, net).network()


class _Enough(BaseException):
    """Like an interrupt, it passes through an algorithm's own `except Exception`."""


class _FirstStage(Rehearsal):
    def __init__(self, spec: TrialSpec, workload: Workload, net: Network) -> None:
        super().__init__(spec, workload)
        self._net = net

    def train(self, name: str, rows: Rows, phase: Phase) -> Network:
        recipe, net = self._plan(rows, phase).recipe, phase.start or self._net
        with freezing(net, recipe.frozen):
            recipe.objective.envs = rows.env_count
            recipe.check(recipe.objective, net)
            multiples = rate_multiples(net, recipe.train, {})
            # The first optimizer takes a second to import, and the built-in ones need no check.
            if not type(recipe.optimizer).__module__.startswith("oodbench."):
                Optimizing(recipe.optimizer, net, multiples, recipe.train, LossScale())
        raise _Enough

    def _build(self) -> Network:
        return copy.deepcopy(self._net)

    def _on_part(self, rows: Rows, compute: Callable[[Rows], Tensor]) -> Tensor:
        raise _Enough


def spread(rows: Rows, count: int) -> Rows:
    return rows if len(rows) <= count else rows[np.arange(count) * len(rows) // count]


def repeated(values: Tensor, rows: int) -> Tensor:
    return values[torch.arange(rows) * len(values) // max(rows, 1)]
