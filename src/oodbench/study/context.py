"""What every part of one `oodbench run` shares."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol, TypeVar

from oodbench.engine.worker.gpus import DeviceChoice
from oodbench.engine.worker.trial import Job
from oodbench.spec import Study
from oodbench.store import DATABASE, StoreBusyError
from oodbench.store.journal import trial_folder
from oodbench.store.records import Event, TrialResult
from oodbench.study.display import Display
from oodbench.study.lanes import Trial
from oodbench.study.tidying import stages_folder

T = TypeVar("T")


class Watcher(Protocol):
    """Shows trials as they run."""

    def heard(self, trial: Trial, events: Sequence[Event]) -> None: ...

    def ended(self, trial: Trial, result: TrialResult) -> None: ...


@dataclass(frozen=True)
class Context:
    study: Study
    folder: Path
    raw: Path
    """The data folder."""
    device: DeviceChoice
    display: Display
    watchers: Sequence[Watcher]
    precisions: dict[str, str] = field(default_factory=dict)
    """What `precision = "auto"` has come to mean, by cell id."""

    def job(self, trial: Trial) -> Job:
        spec, lane = trial.spec(), trial.lane
        auto = spec.train.precision == "auto"
        settled = self.precisions.get(lane.cell.id) if auto else None
        return Job(
            spec,
            self.raw,
            trial_folder(self.folder, trial.id),
            stages_folder(self.folder, trial),
            lane.facts.fingerprint,
            self.study.spec.save_every,
            self.study.plugins,
            trial.share,
            self.device,
            settled,
            auto and not settled and lane.facts.is_heavy(lane.cell),
        )

    def patiently(self, action: Callable[[], T]) -> T:
        """Do something with the database, however long another program holds it."""
        told = False
        while True:
            try:
                return action()
            except StoreBusyError:
                if not told:
                    self.display.say(
                        f"Waiting for another program to close {self.folder / DATABASE}. "
                        "Stopping now loses nothing: the same command stores the results later."
                    )
                told = True
