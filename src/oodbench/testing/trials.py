"""Short trials on the real engine, whole or interrupted."""

import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unittest.mock import patch

from oodbench.engine.hardware import CPU
from oodbench.engine.trainer.run import Finished, Trainer, Workspace
from oodbench.engine.workload import Workload, forget_workloads
from oodbench.plugin import registry
from oodbench.spec import TrialSpec
from oodbench.store.records import Checkpoint, Event
from oodbench.testing.findings import DETERMINISTIC, RESUMES, Finding, Verdict, judge
from oodbench.testing.probes import ProbeModel
from oodbench.util.hashing import digest

PROBE_MODEL = {"name": "check's probe"}

_PARTNERS = {
    "dataset": {"name": "probe"},
    "model": PROBE_MODEL,
    "optimizer": {"name": "adam", "lr": 0.01},
    "algorithm": {"name": "erm"},
}
_CHECKPOINTS = 4


@contextmanager
def sandbox() -> Iterator[None]:
    """Lend the probe model a name, and stay on the CPU, where equal trials give equal bits."""
    target = f"{ProbeModel.__module__}:{ProbeModel.__name__}"
    entry = registry.Entry("model", PROBE_MODEL["name"], target, "oodbench")
    forget_workloads()
    try:
        with (
            patch.dict(registry.catalogue().entries["model"], {entry.name: entry}),
            patch("torch.cuda.is_available", return_value=False),
        ):
            yield
    finally:
        forget_workloads()


@dataclass(frozen=True)
class Outcome:
    trainer: Trainer
    final: Finished
    checkpoints: int
    """Of all stages."""

    @property
    def identity(self) -> str:
        """Covers the weights and what they scored. A loss that is only logged changes neither."""
        history = self.final.history
        weights = [value.float().numpy() for value in history.last.values()]
        return digest(weights, [str(checkpoint.scores) for checkpoint in history.checkpoints])


@dataclass(frozen=True)
class Trial:
    workload: Workload
    steps: int
    parts: Mapping[str, Mapping[str, Any]]
    """Settings by kind, and under "train". The rest are the probe model, Adam and ERM."""

    def run(self, stops: Sequence[int] = ()) -> Outcome:
        """Train to the end, after one attempt that is cut short at each of `stops` checkpoints."""
        train = {
            "steps": self.steps,
            "batch_size": 32,
            "eval_every": max(2, self.steps // _CHECKPOINTS),
            "train_sample": 64,
        }
        params = {**_PARTNERS, **self.parts, "train": {**train, **self.parts.get("train", {})}}
        with tempfile.TemporaryDirectory(prefix="oodbench-check-") as scratch:

            def attempt(stop: int | None) -> Outcome:
                counter, every = _Counter(stop), 0.0 if stop else float("inf")
                workspace = Workspace(Path(scratch), Path(scratch), counter, every)
                trainer = Trainer(TrialSpec.from_params(params), self.workload, CPU, workspace)
                return Outcome(trainer, trainer.fit().final, counter.count)

            for stop in stops:
                with suppress(_Interrupted):
                    attempt(stop)
            return attempt(None)


def check_repeats(trial: Trial) -> Iterator[Finding]:
    """Check that a trial gives the same bits when it is run again, and when it is interrupted."""
    runs: list[Outcome] = []

    def twice() -> Verdict:
        runs.extend([trial.run(), trial.run()])
        if runs[0].identity == runs[1].identity:
            return "pass", ""
        return "fail", (
            "two trials with one seed ended differently. Take randomness only from torch's own "
            "generator or the one that you are given, and keep nothing in globals."
        )

    def interrupted() -> Verdict:
        count = runs[0].checkpoints
        stops = sorted({count // 3 + 1, 2 * count // 3 + 1, count})
        if trial.run(stops).identity == runs[0].identity:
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
