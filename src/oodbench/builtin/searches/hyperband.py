"""Hyperband: many short trials, of which the best go on. Each is proposed from all results."""

import math
from collections import deque
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from itertools import cycle, islice, pairwise
from statistics import median
from typing import NamedTuple

from oodbench.api.search import FULL, Edges, Proposer, Request, Space, Values, defaults, nearest

NINTH, THIRD = FULL // 9, FULL // 3


class Round(NamedTuple):
    trials: int
    rung: int


BRACKETS = (
    (Round(6, NINTH), Round(2, THIRD), Round(1, FULL)),
    (Round(3, THIRD), Round(1, FULL)),
)
"""They take turns. The second is for settings that start slowly."""
SAMPLE = 16
"""The first so many promotions show how a cost changes from one rung to the next."""


@dataclass
class Bracket:
    rounds: deque[Round]
    """The present one, and those to come."""
    members: list[int] = field(default_factory=list)
    asked: int = 0
    """How many of the members this round has requested."""


class Brackets:
    def __init__(self, space: Space, start: Callable[[Space], Proposer]) -> None:
        """`start` begins a search that lets a later cost of a trial replace an earlier one."""
        self._start, self._space, self._proposer = start, space, start(space)
        self._edges = Edges(space)
        self._plans = cycle(BRACKETS)
        self._open: list[Bracket] = []
        self._values: list[Values] = []
        self._costs: dict[int, dict[int, float]] = {NINTH: {}, THIRD: {}, FULL: {}}
        """By rung, and then by trial."""
        self._passed_on: dict[int, float] = {}

    @property
    def started(self) -> int:
        return len(self._values)

    def ask(self) -> Request:
        """Go on with the oldest bracket that waits for no result."""
        bracket = next((one for one in self._open if one.asked < one.rounds[0].trials), None)
        if bracket is None:
            self._open.append(bracket := Bracket(deque(next(self._plans))))
        rung = bracket.rounds[0].rung
        if bracket.asked == len(bracket.members):
            bracket.members.append(self.started)
            self._values.append(self._propose(rung))
        number = bracket.members[bracket.asked]
        bracket.asked += 1
        return Request(number, self._values[number], rung)

    def tell(self, request: Request, cost: float | None) -> None:
        costs = self._costs[request.rung]
        costs[request.number] = math.inf if cost is None else cost
        if request.rung == THIRD:  # a shorter trial would call for too high a rate
            self._edges.tell(request.values, cost)
        bracket = next(one for one in self._open if request.number in one.members)
        if sum(number in costs for number in bracket.members) < bracket.rounds[0].trials:
            return
        bracket.rounds.popleft()
        if bracket.rounds:
            bracket.members = sorted(bracket.members, key=costs.__getitem__)
            bracket.members, bracket.asked = bracket.members[: bracket.rounds[0].trials], 0
        else:
            self._open.remove(bracket)

    def contenders(self, failed: Collection[int] = ()) -> set[int]:
        """A bracket waits for ever on a failure."""
        brackets = (set(bracket.members) for bracket in self._open)
        return set().union(*(members for members in brackets if members.isdisjoint(failed)))

    def _propose(self, rung: int) -> Values:
        if not self._values and (values := defaults(self._space)):
            return values
        if rung == THIRD and (values := self._edges.ask()):
            return values
        if self._edges.space is not self._space:
            self._space, self._passed_on = self._edges.space, {}
            self._proposer = self._start(self._space)
        forecasts = self._forecasts()
        for number, cost in sorted(forecasts.items() - self._passed_on.items()):
            self._proposer.tell(nearest(self._space, self._values[number]), cost)
        self._passed_on = forecasts
        return self._proposer.ask()

    def _forecasts(self) -> dict[int, float]:
        """Return each trial's last cost, plus the usual change from there to the end."""
        forecasts = dict(self._costs[NINTH])
        for before, after in pairwise(self._costs.values()):
            changes = (cost - before.get(number, math.inf) for number, cost in after.items())
            usual = median(list(islice(filter(math.isfinite, changes), SAMPLE)) or [0])
            forecasts = {number: cost + usual for number, cost in forecasts.items()} | after
        return forecasts
