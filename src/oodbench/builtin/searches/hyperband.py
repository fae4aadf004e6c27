"""Hyperband through SMAC's multi-fidelity facade: many short trials, of which the best go on."""

import warnings
from collections.abc import Collection, Iterator
from typing import Any

from oodbench.api.search import FULL, Edges, Request, Space, Values, defaults, nearest
from oodbench.builtin.searches.facade import add_result, build_facade, decode, encode


class Brackets:
    """SMAC knows a trial outside its ranges as the nearest one inside, so they never grow."""

    def __init__(self, space: Space, seed: int, initial: int, surrogate: str) -> None:
        self._space = space
        self._facade = build_facade(space, seed, initial, surrogate, budgets=(1, FULL))
        intensifier = self._facade.intensifier
        intensifier._config_generator = self._settings(intensifier.config_generator)
        self._edges = Edges(space)
        self._own: dict[Any, Values] = {}
        self._numbers: dict[Any, int] = {}

    @property
    def started(self) -> int:
        return len(self._numbers)

    def ask(self) -> Request:
        with warnings.catch_warnings(action="ignore"):
            info = self._facade.ask()
        number = self._numbers.setdefault(info.config, len(self._numbers))
        values = self._own.get(info.config) or decode(self._space, info.config)
        return Request(number, values, round(info.budget), info)

    def tell(self, request: Request, cost: float | None) -> None:
        info = request.info
        add_result(self._facade, info.config, cost, seed=info.seed, budget=info.budget)
        if request.rung == FULL:  # a short trial would call for too high a rate
            self._edges.tell(request.values, cost)

    def contenders(self, failed: Collection[int] = ()) -> set[int]:
        """A bracket waits for ever on a failure."""
        brackets = [
            {self._numbers[config] for config in configs if config in self._numbers}
            for stage in self._facade.intensifier._tracker.values()
            for _, configs in stage
        ]
        return set().union(*(numbers for numbers in brackets if numbers.isdisjoint(failed)))

    def _settings(self, proposals: Iterator[Any]) -> Iterator[Any]:
        """Put the defaults, and trials past a range's end, among SMAC's proposals."""
        values = defaults(self._space)
        while True:
            if values:
                inside = nearest(self._space, values)
                config = encode(self._facade, self._space, inside)
                while config in self._own or config in self._numbers:
                    config = next(proposals)
                self._own[config] = values
                yield config
            yield next(proposals)
            values = self._edges.ask()
