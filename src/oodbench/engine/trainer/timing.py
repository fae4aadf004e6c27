"""Timing a trial without running it: a few steps of each stage, and part of each evaluation."""

import math
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from oodbench.api import Network, Phase, Rows
from oodbench.engine.trainer.evaluation import Evaluator
from oodbench.engine.trainer.run import Trainer
from oodbench.engine.trainer.stage import History, Observer, make_checkpoint
from oodbench.engine.workload import Workload
from oodbench.store.journal import Journal

_ENOUGH_SECONDS = 0.15


@dataclass
class Cost:
    seconds: float = 0.0
    shared_seconds: float = 0.0
    """Of stages that another trial trains, and this one may have to wait for."""
    metric_rows: int = 0
    weight_bytes: int = 0
    stages: int = 0


class Probe(Trainer):
    """Runs an algorithm's `fit` on stages that return untrained, and adds up what they would take.

    `seen` holds the seconds of stages that other probes have counted. A study trains each once.
    """

    def __init__(
        self,
        params: Mapping[str, Any],
        workload: Workload,
        seed: int,
        scratch: Path,
        seen: dict[Path, float],
    ) -> None:
        super().__init__(params, workload, seed, Journal(scratch), scratch, math.inf)
        self._workload, self._seen = workload, seen
        self._cost = Cost()
        self._probing = 0.0
        self._predicted = False
        self._checkpoint: tuple[float, dict[str, Any]] | None = None

    def measure(self) -> Cost:
        started = time.perf_counter()
        self._reseed("between")
        self._algorithm.fit(self, self._data)
        self._cost.seconds += time.perf_counter() - started - self._probing
        return self._cost

    def predict(self, net: Network, rows: Rows) -> Tensor:
        return self._on_part(rows, lambda part: Trainer.predict(self, net, part))

    def features(self, net: Network, rows: Rows) -> Tensor:
        return self._on_part(rows, lambda part: Trainer.features(self, net, part))

    def validate(self, net: Network) -> float | None:
        return self._time_checkpoint(net)[1]["scores"]["val_score"]

    def _load_or_train(
        self, net: Network, rows: Rows, phase: Phase, position: int, observer: Observer
    ) -> History:
        started = time.perf_counter()
        train, history = phase.train or self.settings, History()
        seconds, checkpoint = self._time_checkpoint(net)
        history.add(checkpoint, net, self.task.higher_is_better)
        folder = self._folder(rows, phase, position)
        if self._predicted and len(rows) < len(self._data):
            rows = self._data  # an untrained network chose them, and a trained one may keep all
        total = train.total_steps(len(rows))
        checkpoints = sum(train.is_checkpoint(step, len(rows)) for step in range(total))
        self._cost.metric_rows += checkpoints * (1 + sum(map(len, checkpoint["metrics"].values())))
        self._cost.weight_bytes = sum(value.nbytes for value in history.last.values())
        self._cost.stages += 1
        if folder in self._seen:
            self._cost.shared_seconds += self._seen[folder]
        else:
            training = total * self._time_step(net, rows, phase, position)
            self._seen[folder] = training + checkpoints * seconds
            self._cost.seconds += self._seen[folder]
        self._probing += time.perf_counter() - started
        return history

    def _time_step(self, net: Network, rows: Rows, phase: Phase, position: int) -> float:
        stage = self._stage(net, rows, phase, position)
        net.train()
        batches = stage.sampler.batches(range(10**9), self.hardware.device)
        for _ in range(2):  # the first steps allocate, compile and choose kernels
            stage.step(next(batches))
        steps, started = 0, self._now()
        while steps < 3 or time.perf_counter() - started < _ENOUGH_SECONDS:
            stage.step(next(batches))
            steps += 1
        return (self._now() - started) / steps

    def _time_checkpoint(self, net: Network) -> tuple[float, dict[str, Any]]:
        if self._checkpoint is None:
            sample, splits = self.settings.train_sample, self._workload.splits
            sizes = [
                min(sample, len(self._data)),
                *(len(s.rows) for s in splits if s.role != "train"),
            ]

            def measure(cap: int) -> dict[str, Any]:
                cut = tuple(replace(split, rows=_spread(split.rows, cap)) for split in splits)
                part = replace(self._workload, splits=cut)
                evaluator = Evaluator(part, self.hardware, min(sample, cap), self._seed)
                return make_checkpoint(0, evaluator.measure(net), evaluator)

            self._checkpoint = self._extrapolate(sizes, measure)
        return self._checkpoint

    def _on_part(self, rows: Rows, compute: Callable[[Rows], Tensor]) -> Tensor:
        self._predicted = True
        started = time.perf_counter()
        seconds, result = self._extrapolate([len(rows)], lambda cap: compute(_spread(rows, cap)))
        self._cost.seconds += seconds
        self._probing += time.perf_counter() - started
        return result[torch.arange(len(rows)) * len(result) // len(rows)]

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


def _spread(rows: Rows, count: int) -> Rows:
    return rows if len(rows) <= count else rows[np.arange(count) * len(rows) // count]
