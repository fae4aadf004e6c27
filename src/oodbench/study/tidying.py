"""Removing files that no trial needs any more. Only those that oodbench made are ever touched."""

import re
import shutil
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from oodbench.store.journal import FINISHED, JOURNAL, WEIGHTS, trial_folder
from oodbench.store.predictions import PREDICTIONS
from oodbench.study.lanes import Lane, Trial

_STAGE_GROUP = re.compile(r"[0-9a-f]{16}-\d+-\d+")
_DRAFTS = "." + "[0-9a-f]" * 8 + ".*"


def stages_folder(study: Path, trial: Trial) -> Path:
    return study / "stages" / trial.lane.stage_group(trial.number)


def remove_all_stages(study: Path) -> None:
    for folder in study.glob("stages/*"):
        if _STAGE_GROUP.fullmatch(folder.name):
            shutil.rmtree(folder, ignore_errors=True)
    with suppress(OSError):
        (study / "stages").rmdir()


class Tidier:
    def __init__(self, folder: Path, keep: str, lanes: Sequence[Lane]) -> None:
        """Take over the folders of the trials that earlier runs stored."""
        self._folder, self._keep = folder, keep
        self._kept: dict[Lane, Trial] = {}
        self._sharing: dict[str, list[Lane]] = defaultdict(list)  # by their first stage group
        self._staged: dict[str, set[Trial]] = defaultdict(set)
        present = {path.name for path in folder.glob("trials/*")}
        for lane in lanes:
            self._sharing[lane.stage_group(0)].append(lane)
            self._adopt(
                [t for t in lane.trials.values() if t.status in FINISHED and t.id in present]
            )

    def ended(self, trial: Trial) -> None:
        """Remove the stages that no trial can resume from or share any more."""
        key = trial.lane.stage_group(0)
        self._staged[key].add(trial)
        for one in list(self._staged[key]):
            if not any(lane.may_run(one.number) for lane in self._sharing[key]):
                self._staged[key].remove(one)
                shutil.rmtree(stages_folder(self._folder, one), ignore_errors=True)

    def stored(self, trial: Trial) -> None:
        """Remove what the database now holds, and the weights of a trial that has been beaten."""
        loser = None if self._keep == "all" else trial
        if self._keep == "best" and trial is trial.lane.best:
            loser, self._kept[trial.lane] = self._kept.get(trial.lane), trial
        folder = trial_folder(self._folder, trial.id)
        leftovers = [
            *folder.glob(_DRAFTS),
            *(folder / name for name in ("lock", PREDICTIONS, JOURNAL)),
        ]
        for path in [self._file(loser, WEIGHTS), *leftovers] if loser else leftovers:
            path.unlink(missing_ok=True)
            with suppress(OSError):
                path.parent.rmdir()

    def _adopt(self, trials: Sequence[Trial]) -> None:
        untidy = [trial for trial in trials if self._file(trial, JOURNAL).exists()]
        for trial in trials:
            if trial not in untidy and self._file(trial, WEIGHTS).exists():
                rival = self._kept.get(trial.lane, trial)
                self._kept[trial.lane] = min(trial, rival, key=trial.lane.rank)
        for trial in untidy:
            self.stored(trial)

    def _file(self, trial: Trial, name: str) -> Path:
        return trial_folder(self._folder, trial.id) / name
