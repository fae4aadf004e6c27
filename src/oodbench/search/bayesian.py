"""SMAC's Bayesian search, driven by ask and tell."""

import warnings
from typing import Any

from smac.main.exceptions import ConfigurationSpaceExhaustedException

from oodbench.search.facade import add_result, build_facade, decode, encode
from oodbench.search.sampling import RandomSearch
from oodbench.search.space import Space


class SmacSearch(RandomSearch):
    """The same asks and tells, in the same order, give the same proposals."""

    def __init__(self, space: Space, seed: int, initial: int, surrogate: str) -> None:
        super().__init__(space, seed)
        self._facade = build_facade(space, seed, initial, surrogate)
        # Every trial is a new setting under one seed, so there is nothing to intensify.
        self._proposals = self._facade.intensifier.config_generator

    def tell(self, values: dict[str, Any], cost: float | None) -> None:
        add_result(self._facade, encode(self._facade, self.space, values), cost, seed=0)

    def _propose(self) -> dict[str, Any]:
        try:
            with warnings.catch_warnings(action="ignore"):
                return decode(self.space, next(self._proposals))
        except (ConfigurationSpaceExhaustedException, StopIteration):
            return self._draw()
