"""SMAC's Bayesian search, driven by ask and tell."""

import warnings

from smac.main.exceptions import ConfigurationSpaceExhaustedException

from oodbench.api.search import RandomSearch, Space, Values
from oodbench.builtin.searches.facade import add_result, build_facade, decode, encode


class SmacSearch:
    def __init__(self, space: Space, seed: int, initial: int, surrogate: str) -> None:
        self._space = space
        self._facade = build_facade(space, seed, initial, surrogate)
        # Every trial is a new setting under one seed, so there is nothing to intensify.
        self._proposals = self._facade.intensifier.config_generator
        self._design = self._facade.intensifier.config_selector._initial_design_configs
        self._spare = RandomSearch(space, seed)
        self._asked = False

    def tell(self, values: Values, cost: float | None) -> None:
        add_result(self._facade, encode(self._facade, self._space, values), cost, seed=0)
        if self._design and not self._asked:  # a result from before it began stands for a point
            self._design.pop(0)

    def ask(self) -> Values:
        self._asked = True
        try:
            with warnings.catch_warnings(action="ignore"):
                return decode(self._space, next(self._proposals))
        except (ConfigurationSpaceExhaustedException, StopIteration):
            return self._spare.ask()
