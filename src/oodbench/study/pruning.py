"""A lane under Hyperband, whose trials run a rung at a time."""

from collections import deque

from oodbench.search import FULL, Pruner, Request, count_points
from oodbench.spec import Cell
from oodbench.study.facts import Facts
from oodbench.study.lanes import Lane, Trial
from oodbench.util.errors import UserError


class HyperbandLane(Lane):
    """Makes request n from the results up to n − lag. A trial is `pruned` until it is promoted."""

    def __init__(self, cell: Cell, seed: int, facts: Facts) -> None:
        super().__init__(cell, seed, facts)
        if count_points(self.space) < float("inf"):
            raise UserError(f'{cell}: "hyperband" needs a range of reals. Use "smac" for choices.')
        self._hyperband: Pruner | None = None
        self._untold: deque[Request] = deque()
        self._in_flight: set[int] = set()
        self._failed: set[int] = set()
        self._over = False
        self._contenders: set[int] | None = None

    def next_number(self) -> int | None:
        if self.stopped or self._over or self._waiting():
            return None
        return self._hyperband.started if self._hyperband else 0

    def propose(self) -> Trial | None:
        """Return the next trial to start or promote, passing over what is already known."""
        search = self._hyperband = self._hyperband or self._start()
        while not self._waiting():
            if len(self._untold) == self.cell.search.parallel:
                self._tell_oldest(search)
            self._contenders = search.contenders(self._failed)
            if search.started >= self.budget and not any(n < self.budget for n in self._contenders):
                self._over, self._hyperband = True, None
                return None
            self._untold.append(request := search.ask())
            self._contenders.add(request.number)
            if trial := self._unanswered(request):
                self.finished -= trial.status == "pruned"
                trial.status, trial.rung = "running", request.rung
                self._in_flight.add(trial.number)
                return trial
        return None

    def settle(self, trial: Trial, status: str, val_score: float | None) -> None:
        super().settle(trial, status, val_score)
        self._in_flight.discard(trial.number)
        if status == "failed":
            self._failed.add(trial.number)
        elif trial.rung:
            trial.rungs = trial.rungs | {str(trial.rung): self._cost(trial)}

    def may_run(self, number: int) -> bool:
        if number in self.trials and self.trials[number].status == "pruned":
            return not self._over and (self._contenders is None or number in self._contenders)
        return super().may_run(number)

    def runnable(self) -> int:
        return min(self.budget, self.cell.search.parallel)

    def mean_share(self) -> float:
        search, spent = self._start(), {}
        while (request := search.ask()).number < min(self.budget, 36):  # four rounds of brackets
            search.tell(request, 1 / (2 + request.number * 7 % 11))
            spent[request.number] = request.rung / FULL
        return sum(spent.values()) / len(spent)

    def _start(self) -> Pruner:
        return self.cell.start_pruning(self.space, self.seed)

    def _waiting(self) -> bool:
        full = len(self._untold) == self.cell.search.parallel
        return full and self._untold[0].number in self._in_flight

    def _unanswered(self, request: Request) -> Trial | None:
        # SMAC knows no budget. Settings past it never run, and lose so that their bracket ends.
        if request.number >= self.budget:
            return None
        trial = self.trials.setdefault(request.number, Trial(self, request.number, request.values))
        known = str(request.rung) in trial.rungs or trial.status in ("done", "diverged")
        return None if known else trial

    def _tell_oldest(self, search: Pruner) -> None:
        request = self._untold.popleft()
        if request.number >= self.budget:
            search.tell(request, None)
            return
        trial = self.trials[request.number]
        if str(request.rung) in trial.rungs or trial.status != "failed":
            search.tell(request, trial.rungs.get(str(request.rung), self._cost(trial)))
