"""Timing a trial without running it: a few steps of each stage, and part of each evaluation."""

import copy
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from oodbench.api import Network, Rows
from oodbench.engine.hardware import Hardware
from oodbench.engine.trainer.evaluation import Evaluator, Measurement
from oodbench.engine.trainer.history import History
from oodbench.engine.trainer.rehearsal import Rehearsal, repeated, spread
from oodbench.engine.trainer.run import Planned
from oodbench.engine.trainer.stage import Observer, freezing
from oodbench.engine.workload import Workload
from oodbench.spec import TrialSpec

_ENOUGH_SECONDS = 0.15


@dataclass
class Cost:
    seconds: float = 0.0
    shared_seconds: float = 0.0
    """Of stages that another trial trains, and this one may have to wait for."""
    warm_up_seconds: float = 0.0
    """Of first steps, which compile and choose kernels. A worker pays them once for a model."""
    metric_rows: int = 0
    weight_bytes: int = 0
    stages: int = 0


class Timing(Rehearsal):
    """Adds up what a trial's stages would take.

    `seen` holds the seconds of stages that other timings have counted. A study trains each once.
    """

    def __init__(
        self,
        spec: TrialSpec,
        workload: Workload,
        hardware: Hardware,
        scratch: Path,
        seen: dict[Path, float],
    ) -> None:
        self._workload = workload.standing_in()
        super().__init__(spec, self._workload, hardware)
        self._workspace, self._seen = replace(self._workspace, stages=scratch), seen
        self._cost = Cost()
        self._probing = 0.0
        self._predicted = False
        self._checkpoint: tuple[float, Measurement] | None = None

    def measure(self) -> Cost:
        started = time.perf_counter()
        self._run_algorithm()
        self._cost.seconds += time.perf_counter() - started - self._probing
        return self._cost

    def _load_or_train(self, net: Network, planned: Planned, observer: Observer) -> History:
        started = time.perf_counter()
        seconds, found = self._time_checkpoint(net)
        folder, recipe = self._folder(planned), planned.recipe
        if self._predicted and len(recipe.rows) < len(self._data):
            # An untrained network chose them, and a trained one may keep all.
            recipe = replace(recipe, rows=self._data)
        rows = len(recipe.rows)
        checkpoints = sum(recipe.train.is_checkpoint(step, rows) for step in range(recipe.steps))
        self._cost.metric_rows += checkpoints * (1 + sum(map(len, found.metrics.values())))
        self._cost.weight_bytes = sum(value.nbytes for value in net.state_dict().values())
        self._cost.stages += 1
        if folder in self._seen:
            self._cost.shared_seconds += self._seen[folder]
        else:
            with freezing(net, recipe.frozen):
                step = self._time_step(copy.deepcopy(net), replace(planned, recipe=recipe))
            self._seen[folder] = recipe.steps * step + checkpoints * seconds
            self._cost.seconds += self._seen[folder]
        self._probing += time.perf_counter() - started
        return super()._load_or_train(net, planned, observer)

    def _time_step(self, net: Network, planned: Planned) -> float:
        stage, begun = self._stage(net, planned), self._now()
        batches = stage.sampler.batches(range(10**9), self.hardware.device)
        for _ in range(2):
            stage.step(next(batches))
        steps, started = 0, self._now()
        self._cost.warm_up_seconds += started - begun
        while steps < 3 or time.perf_counter() - started < _ENOUGH_SECONDS:
            stage.step(next(batches))
            steps += 1
        return (self._now() - started) / steps

    def _time_checkpoint(self, net: Network) -> tuple[float, Measurement]:
        if self._checkpoint is None:
            sample, splits = self.settings.train_sample, self._evaluator.scoring.splits
            sizes = [min(sample, len(self._data)), *(len(split.rows) for split in splits)]

            def measure(cap: int) -> Measurement:
                cut = tuple(replace(split, rows=spread(split.rows, cap)) for split in splits)
                part = replace(self._workload, splits=cut)
                return Evaluator(part, self.hardware, min(sample, cap), 0).measure(net)

            self._checkpoint = self._extrapolate(sizes, measure)
        return self._checkpoint

    def _on_part(self, rows: Rows, compute: Callable[[Rows], Tensor]) -> Tensor:
        self._predicted = True
        started = time.perf_counter()
        seconds, result = self._extrapolate([len(rows)], lambda cap: compute(spread(rows, cap)))
        self._cost.seconds += seconds
        self._probing += time.perf_counter() - started
        return repeated(result, len(rows))

    def _extrapolate(self, sizes: list[int], work: Callable[[int], Any]) -> tuple[float, Any]:
        """Time `work` on ever more rows of each split, until that is long enough to scale up."""
        cap = 16
        work(cap)
        while True:
            started = self._now()
            result = work(cap)
            seconds = self._now() - started
            if cap >= max(sizes) or seconds >= 4 * _ENOUGH_SECONDS:
                return seconds * sum(sizes) / sum(min(size, cap) for size in sizes), result
            cap *= 4

    def _now(self) -> float:
        if self.hardware.is_gpu:
            torch.cuda.synchronize()
        return time.perf_counter()
