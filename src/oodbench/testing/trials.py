"""Short trials on the real engine, whole or interrupted."""

import os
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self
from unittest.mock import patch

from torch import Tensor

from oodbench.api import Rows
from oodbench.engine.hardware import CPU
from oodbench.engine.trainer.run import Finished, Workspace
from oodbench.engine.workload import Workload, forget_workloads
from oodbench.plugin import registry
from oodbench.spec import TrialSpec
from oodbench.store.records import Checkpoint, Event
from oodbench.testing.exercises import TinyModel
from oodbench.testing.findings import DETERMINISTIC, RESUMES, Finding, Verdict, judge
from oodbench.testing.parameters import WatchedTrainer
from oodbench.util.hashing import digest

TINY_MODEL = {"name": "check's own"}

_PARTNERS = {
    "dataset": {"name": "exercise"},
    "model": TINY_MODEL,
    "optimizer": {"name": "adam", "lr": 0.01},
    "algorithm": {"name": "erm"},
}
_CHECKPOINTS = 3  # and one after the first step


@contextmanager
def sandbox() -> Iterator[None]:
    """Lend the tiny model a name, and stay on the CPU, where equal trials give equal bits."""
    target = f"{TinyModel.__module__}:{TinyModel.__name__}"
    entry = registry.Entry("model", TINY_MODEL["name"], target, "oodbench")
    forget_workloads()
    try:
        with (
            patch.dict(registry.catalogue().entries["model"], {entry.name: entry}),
            patch("torch.cuda.is_available", return_value=False),
            patch.dict(os.environ, CUDA_VISIBLE_DEVICES=""),
        ):
            yield
    finally:
        forget_workloads()


@dataclass(frozen=True)
class Trained:
    """What a short trial came to."""

    trainer: WatchedTrainer
    final: Finished
    rows: Rows
    """The training rows."""
    checkpoints: int
    """Of all stages."""

    @property
    def identity(self) -> str:
        """Covers the weights and what they scored. A loss that is only logged changes neither."""
        history = self.final.history
        weights = [value.float().numpy() for value in history.last.values()]
        return digest(weights, [str(checkpoint.scores) for checkpoint in history.checkpoints])

    def outputs(self) -> Tensor:
        return self.trainer.predict(self.final.net, self.rows)


@dataclass(frozen=True)
class ShortTrial:
    workload: Workload
    steps: int
    parts: Mapping[str, Mapping[str, Any]]
    """Settings by kind, and under "train". The rest are the tiny model, Adam and ERM."""

    @property
    def spec(self) -> TrialSpec:
        train = {
            "steps": self.steps,
            "batch_size": 36,
            "eval_every": max(2, -(-self.steps // _CHECKPOINTS)),
            "train_sample": 64,
        }
        params = {**_PARTNERS, **self.parts, "train": {**train, **self.parts.get("train", {})}}
        unlabeled = any(split.role == "unlabeled" for split in self.workload.splits)
        return TrialSpec.from_params(params, unlabeled=unlabeled)

    @cached_property
    def trained(self) -> Trained:
        """Its first run, for checks that only look."""
        return self.run()

    def with_parts(self, **parts: Mapping[str, Any]) -> Self:
        return replace(self, parts={**self.parts, **parts})

    def run(self, stops: Sequence[int] = ()) -> Trained:
        """Train to the end, after one attempt that is cut short at each of `stops` checkpoints."""
        with tempfile.TemporaryDirectory(prefix="oodbench-check-") as scratch:

            def attempt(stop: int | None) -> Trained:
                counter, every = _Counter(stop), 0.0 if stop else float("inf")
                workspace = Workspace(Path(scratch), Path(scratch), counter, every)
                trainer = WatchedTrainer(self.spec, self.workload, CPU, workspace)
                return Trained(trainer, trainer.fit().final, self.workload.train, counter.count)

            for stop in stops:
                with suppress(_Interrupted):
                    attempt(stop)
            return attempt(None)


def check_repeats(trial: ShortTrial) -> Iterator[Finding]:
    """Check that a trial gives the same bits when it is run again, and when it is interrupted."""

    def twice() -> Verdict:
        if trial.trained.identity == trial.run().identity:
            return "pass", ""
        return "fail", (
            "two trials with one seed ended differently. Take randomness only from torch's own "
            "generator or the one that you are given, and keep nothing in globals."
        )

    def interrupted() -> Verdict:
        count = trial.trained.checkpoints
        stops = sorted({count // 3 + 1, 2 * count // 3 + 1, count})
        if trial.run(stops).identity == trial.trained.identity:
            return "pass", ""
        return "fail", (
            "an interrupted trial ended differently. All that lasts between steps must be in a "
            "module's buffers or in the optimizer's state_dict."
        )

    yield (first := judge(DETERMINISTIC, twice))
    yield judge(RESUMES, interrupted) if first.status == "pass" else unrepeatable(RESUMES)


def unrepeatable(check: str) -> Finding:
    return Finding(check, "skip", "this needs results that repeat")


class _Interrupted(BaseException):
    """Like Ctrl-C, it passes through a plugin's `except Exception`."""


class _Counter:
    """Counts checkpoints, and interrupts the trial at a given one."""

    def __init__(self, stop: int | None) -> None:
        self.count, self._stop = 0, stop

    def __call__(self, event: Event) -> None:
        if isinstance(event, Checkpoint):
            self.count += 1
            if self.count == self._stop:
                raise _Interrupted
