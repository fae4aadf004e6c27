"""A spec's `[search]` table."""

from functools import cached_property
from typing import Any

from pydantic import ConfigDict, PositiveInt, model_validator

from oodbench.plugin import registry
from oodbench.plugin.settings import NamedSpace, Settings
from oodbench.search.space import Space
from oodbench.search.strategy import Pruner, PruningStrategy, Strategy
from oodbench.search.tuner import Tuner
from oodbench.util.errors import UserError, suggest
from oodbench.util.tomlfile import validate

DEFAULT = "smac"


class SearchSettings(Settings):
    """How each cell is tuned. Further keys are the settings of the search that `name` names."""

    model_config = ConfigDict(extra="allow")

    name: str = DEFAULT
    """`smac`, `hyperband`, `random`, a plugin's name, or `none` for one trial at the defaults."""
    trials: PositiveInt = 20
    """Trials per cell and seed."""
    parallel: PositiveInt = 4
    """Trial n is proposed from trials up to n − parallel, so this many can run at once."""
    space: NamedSpace | None = None
    """A published protocol's ranges, in place of those that suit the optimizer and the model."""

    @model_validator(mode="before")
    @classmethod
    def _domainbed_draws_at_random(cls, table: Any) -> Any:
        is_domainbed = isinstance(table, dict) and table.get("space") == "domainbed"
        return {"name": "random"} | table if is_domainbed else table

    @cached_property
    def strategy(self) -> Strategy:
        """The plugin. The default one's keys may stay when `--set` names another."""
        try:
            cls, usual = (registry.load("search", name) for name in (self.name, DEFAULT))
        except UserError as error:
            raise UserError(f"search.name: {error}") from None
        given = self.model_extra or {}
        own = {key: value for key, value in given.items() if key in cls.model_fields}
        for key in given.keys() - own.keys() - usual.model_fields.keys():
            keys = [*type(self).model_fields, *cls.model_fields]
            raise UserError(f"search.{key} is not a valid key. {suggest(key, keys)}")
        try:
            return validate(cls, own)
        except UserError as error:
            raise UserError(f"search.{error}") from None

    @property
    def tunes(self) -> bool:
        return self.strategy.tunes

    @property
    def learns(self) -> bool:
        """Whether proposals depend on earlier results."""
        return self.strategy.learns

    @property
    def prunes(self) -> bool:
        return isinstance(self.strategy, PruningStrategy)

    def definition(self) -> dict[str, Any]:
        """Return the settings that decide proposals. `trials` does not, so a study can grow."""
        common = {"name": self.name, "space": self.space or "default"}
        lag = {"parallel": self.parallel} if self.learns else {}
        revision = {"revision": self.strategy.revision} if self.strategy.revision else {}
        return common | lag | revision | self.strategy.model_dump(mode="json")

    def lag(self) -> int | None:
        """Return how far behind its proposals the search's results are, if it uses any."""
        return self.parallel if self.learns else None

    def start(self, space: Space, seed: int) -> Tuner:
        return Tuner(self.strategy, space, seed)

    def start_pruning(self, space: Space, seed: int) -> Pruner:
        assert isinstance(self.strategy, PruningStrategy)
        return self.strategy.start_pruning(space, seed)
