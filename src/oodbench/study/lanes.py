"""A lane is one cell under one seed: a search, and the trials that it has proposed."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from oodbench.cluster.pool import Demand
from oodbench.search import FULL, Tuner, count_points
from oodbench.spec import Cell, TrialSpec
from oodbench.store.journal import FINISHED
from oodbench.study.facts import Facts, is_reshaped

MAX_FAILURES_IN_A_ROW = 3


@dataclass(slots=True, eq=False)
class Trial:
    lane: "Lane"
    number: int
    values: dict[str, Any]
    """What the search chose."""
    status: str = "running"
    val_score: float | None = None
    deaths: int = 0
    """Workers that died on it in a row, without saving any progress."""
    stored: bool = False
    """Whether the database holds rows of it."""
    rung: int = 0
    """Under Hyperband, the ninths of its steps after which it pauses."""
    rungs: dict[str, float | None] = field(default_factory=dict)
    """Under Hyperband, its cost at each rung that it has reached."""
    id: str = field(init=False)

    def __post_init__(self) -> None:
        self.id = self.lane.cell.trial_id(self.lane.seed, self.number, self.values)

    def __str__(self) -> str:
        return f"{self.lane.cell}, seed {self.lane.seed}, trial {self.number}"

    @property
    def share(self) -> float:
        return self.rung / FULL if self.rung else 1.0

    def spec(self) -> TrialSpec:
        lane, cell = self.lane, self.lane.cell
        spec = cell.trial(self.values, lane.seed, lane.facts.steps(cell, self.values))
        return replace(spec, reshaped=is_reshaped(cell))


class Lane:
    """Proposes trial n from the results up to n − lag, whenever and in whatever order they come."""

    def __init__(self, cell: Cell, seed: int, facts: Facts) -> None:
        self.cell, self.seed, self.facts = cell, seed, facts
        self.space = facts.space(cell)
        self.budget = int(min(cell.search.trials, count_points(self.space)))
        self.trials: dict[int, Trial] = {}
        self.best: Trial | None = None
        self.finished = 0
        self.stopped = False
        self._lag = cell.search.lag()
        self._search: Tuner | None = None
        self._asked = 0
        self._next = 0
        self._failures = 0

    def restore(self, trial: Trial, status: str, val_score: float | None) -> None:
        """Take in a stored trial. One that is not finished runs again with the same values."""
        self.trials[trial.number] = trial
        if status in FINISHED:
            self.settle(trial, status, val_score)

    def next_number(self) -> int | None:
        """Return the number of the trial that can start now, if any."""
        while self._next in self.trials and self.trials[self._next].status in FINISHED:
            self._next += 1
        if self.stopped or self._next >= self.budget:
            self._search = None
            return None
        if self._lag:
            due = range(max(0, self._asked - self._lag), self._next - self._lag + 1)
            if any(self.trials[number].status == "running" for number in due):
                return None
        return self._next

    def propose(self) -> Trial | None:
        """Return the trial that `next_number` announced."""
        if self._search is None:
            self._search = self.cell.start_search(self.space, self.seed)
        # After a restart this replays every ask and tell, which restores the search's state.
        for number in range(self._asked, self._next + 1):
            if self._lag and number >= self._lag:
                self._tell(self._search, self.trials[number - self._lag])
            stored = self.trials.get(number)
            values = self._search.ask(stored.values if stored else None)
            self.trials[number] = stored or Trial(self, number, values)
        self._asked = self._next = self._next + 1
        return self.trials[self._next - 1]

    def settle(self, trial: Trial, status: str, val_score: float | None) -> None:
        trial.status, trial.val_score = status, val_score
        self.finished += status in FINISHED and trial.number < self.budget
        self._failures = self._failures + 1 if status == "failed" else 0
        self.stopped |= self._failures >= MAX_FAILURES_IN_A_ROW
        if status == "done" and (self.best is None or self.rank(trial) < self.rank(self.best)):
            self.best = trial

    def stage_group(self, number: int) -> str:
        """Name the trials that may share stages with this lane's trial of that number."""
        return f"{self.cell.stage_key}-{self.seed}-{number}"

    def may_run(self, number: int) -> bool:
        """Tell whether the trial with this number is running, still to come, or to be retried."""
        if number in self.trials:
            return self.trials[number].status not in FINISHED
        return number < self.budget and not self.stopped

    def runnable(self) -> int:
        """Return how many of its trials could ever run at once."""
        return min(self.budget - self.finished, self._lag or self.budget)

    def mean_share(self) -> float:
        """Return the share of its steps that a trial is expected to run."""
        return 1.0

    def _tell(self, search: Tuner, trial: Trial) -> None:
        # A failure says nothing about the settings, so the search does not hear of it.
        if trial.status != "failed":
            search.tell(trial.values, self._cost(trial))

    def _cost(self, trial: Trial) -> float | None:
        if trial.status not in ("done", "pruned") or trial.val_score is None:
            return None
        return self.facts.val_metric.cost(trial.val_score)

    def rank(self, trial: Trial) -> tuple[float, int]:
        """Order trials as the `id` rule does: best score first, then the last proposed."""
        if trial.val_score is None:
            return math.inf, -trial.number
        sign = -1 if self.facts.val_metric.higher_is_better else 1
        return sign * trial.val_score, -trial.number


def demand(lanes: Sequence[Lane]) -> Demand:
    small = all(lane.facts.is_small(lane.cell) for lane in lanes)
    return Demand(sum(lane.runnable() for lane in lanes), small)
