"""Each search's settings. SMAC takes a second to import, so that waits until a search starts."""

from typing import Annotated, ClassVar, Literal

from pydantic import Field

from oodbench.api.search import Proposer, Pruner, PruningStrategy, RandomSearch, Space, Strategy
from oodbench.builtin.searches.hyperband import Brackets


class Random(Strategy):
    """Independent draws, which the cells of one optimizer share."""

    learns: ClassVar[bool] = False

    def start(self, space: Space, seed: int) -> Proposer:
        return RandomSearch(space, seed)


class Defaults(Random):
    """One trial, at the defaults."""

    tunes: ClassVar[bool] = False


class Smac(Strategy):
    """SMAC's Bayesian search (Lindauer et al., 2022)."""

    revision: ClassVar[int] = 1

    initial: Annotated[int, Field(gt=0, le=10_000)] = 6
    """Trials taken from a Sobol design, trial 0 among them, before a model is fitted."""
    surrogate: Literal["gp", "forest"] = "gp"
    """The model: a Gaussian process, or a random forest."""

    def start(self, space: Space, seed: int) -> Proposer:
        from oodbench.builtin.searches.bayesian import SmacSearch

        return SmacSearch(space, seed, self.initial, self.surrogate)


class Hyperband(Smac, PruningStrategy):
    """SMAC that stops most trials after a ninth or a third of their steps (Li et al., 2018)."""

    def start_pruning(self, space: Space, seed: int) -> Pruner:
        return Brackets(space, lambda grown: self.start(grown, seed))
