"""What a search plugin provides."""

import typing
from abc import abstractmethod
from collections.abc import Collection
from dataclasses import dataclass
from typing import ClassVar

from oodbench.plugin.settings import Plugin
from oodbench.search.space import Space, Values

FULL = 9
"""A whole trial's budget, for a search that stops trials early."""


class Proposer(typing.Protocol):
    """One search. The same asks and tells, in the same order, must give the same proposals."""

    def ask(self) -> Values:
        """Return a value for each setting of the space."""

    def tell(self, values: Values, cost: float | None) -> None:
        """Take a trial's cost, in [0, 1] with 0 best, or None if it diverged.

        The values lie in the space, and need not be ones that `ask` gave.
        """


@dataclass(frozen=True)
class Request:
    number: int
    """Counts settings in the order of their first request."""
    values: Values
    rung: int
    """Train for this many ninths of the steps."""


class Pruner(typing.Protocol):
    """One search that runs trials a rung at a time, as repeatable as a `Proposer`."""

    @property
    def started(self) -> int:
        """How many settings it has requested."""

    def ask(self) -> Request: ...

    def tell(self, request: Request, cost: float | None) -> None: ...

    def contenders(self, failed: Collection[int] = ()) -> set[int]:
        """Return the numbers that may still be requested."""


class Strategy(Plugin):
    """A way to search. Its fields are further keys of a spec's `[search]` table."""

    kind: ClassVar[str] = "search"
    tunes: ClassVar[bool] = True
    """False runs one trial, at the defaults."""
    learns: ClassVar[bool] = True
    """Whether it is told results. If so, it is started afresh whenever a range grows."""
    revision: ClassVar[int] = 0
    """Raise it when its proposals change, so that a study begun under the old ones is refused."""

    @abstractmethod
    def start(self, space: Space, seed: int) -> Proposer:
        """Begin a search. Trial 0, repeated proposals and a range's ends are not its concern."""


class PruningStrategy(Strategy):
    """A way to search that stops most trials early."""

    @abstractmethod
    def start_pruning(self, space: Space, seed: int) -> Pruner: ...
