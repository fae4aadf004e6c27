"""Proposing settings. A search sees one validation number per trial, and nothing else."""

from typing import Annotated, Any, Literal

from pydantic import Field, PositiveInt

from oodbench.plugin.settings import Settings
from oodbench.search.sampling import RandomSearch
from oodbench.search.space import FULL, Choices, Range, Space, count_points

__all__ = ["FULL", "Choices", "RandomSearch", "Range", "SearchSettings", "Space", "count_points"]


class SearchSettings(Settings):
    """A spec's `[search]` table."""

    name: Literal["smac", "hyperband", "random", "none"] = "smac"
    """`hyperband` is SMAC that stops most trials early. `none` runs one trial at the defaults."""
    trials: PositiveInt = 20
    """Trials per cell and seed."""
    parallel: PositiveInt = 4
    """SMAC proposes trial n from trials up to n − parallel, so this many can run at once."""
    initial: Annotated[int, Field(gt=0, le=10_000)] = 6
    """Trials that SMAC takes from a Sobol design before it fits a model."""
    surrogate: Literal["forest", "gp"] = "forest"
    """SMAC's model: a random forest, or a Gaussian process, which is slow past 200 trials."""

    @property
    def learns(self) -> bool:
        """Whether proposals depend on earlier results."""
        return self.name in ("smac", "hyperband")

    def definition(self) -> dict[str, Any]:
        """Return the settings that decide proposals. `trials` does not, so a study can grow."""
        return self.model_dump(exclude={"trials"}) if self.learns else {"name": self.name}

    def lag(self) -> int | None:
        """Return how far behind its proposals the search's results are, if it uses any."""
        return self.parallel if self.learns else None

    def start(self, space: Space, seed: int) -> RandomSearch:
        if not self.learns or not space:
            return RandomSearch(space, seed)
        from oodbench.search.bayesian import SmacSearch

        return SmacSearch(space, seed, self.initial, self.surrogate)
