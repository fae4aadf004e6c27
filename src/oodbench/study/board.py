"""Trials' curves in TensorBoard, as they run."""

import re
from collections.abc import Iterator, Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from oodbench.store.records import Attempt, Checkpoint, Event, TrialResult
from oodbench.study.lanes import Trial
from oodbench.util.errors import UserError

FOLDER = "tensorboard"


class Board:
    """Writes a TensorBoard run for each trial. What is of the test stays out unless asked for."""

    def __init__(self, study: Path, shows_test: bool = False) -> None:
        if not find_spec("tensorboard"):
            raise UserError("--tensorboard needs an extra: pip install 'oodbench[tensorboard]'")
        self._folder, self._shows_test = study / FOLDER, shows_test
        self._writers: dict[Trial, Any] = {}

    def heard(self, trial: Trial, events: Sequence[Event]) -> None:
        # Slow to import, and optional.
        from torch.utils.tensorboard import SummaryWriter

        for event in events:
            if isinstance(event, Attempt):
                self._close(trial)
                self._writers[trial] = SummaryWriter(str(self._run(trial)), purge_step=0)
            elif isinstance(event, Checkpoint):
                for tag, value in self._scalars(event):
                    self._writers[trial].add_scalar(f"{event.stage}/{tag}", value, event.step)
        if events:
            self._writers[trial].flush()

    def ended(self, trial: Trial, result: TrialResult) -> None:
        self._close(trial)

    def _scalars(self, checkpoint: Checkpoint) -> Iterator[tuple[str, float]]:
        for name in ("val_score", *(("id_score", "ood_score") if self._shows_test else ())):
            if (score := getattr(checkpoint.scores, name, None)) is not None:
                yield name, score
        for name, value in checkpoint.metrics.get("train", {}).items():
            yield f"train/{name}", value

    def _run(self, trial: Trial) -> Path:
        cell = trial.lane.cell
        name = re.sub(r"[^\w.=+%-]+", "_", str(cell))[:100]
        return (
            self._folder / f"{name}_{cell.id[:6]}" / f"seed-{trial.lane.seed}_trial-{trial.number}"
        )

    def _close(self, trial: Trial) -> None:
        if writer := self._writers.pop(trial, None):
            writer.close()
