"""Random search, and the ask-and-tell interface of every search."""

import random
from typing import Any

from oodbench.search.space import Space
from oodbench.util.hashing import derive_seed, digest


class RandomSearch:
    """Draws each setting from its own stream, so cells that share a setting share its draws."""

    def __init__(self, space: Space, seed: int) -> None:
        self.space, self.seed = space, seed
        self._draws = 0
        self._seen: set[str] = set()

    def ask(self, known: dict[str, Any] | None = None) -> dict[str, Any]:
        """Return values not proposed before. The space must have some left.

        A replay gives the values that this ask is `known` to have led to, which then stand.
        """
        values = self._propose()
        while digest(values) in self._seen:
            values = self._draw()
        values = values if known is None else known
        self._seen.add(digest(values))
        return values

    def tell(self, values: dict[str, Any], cost: float | None) -> None:
        """Take a trial's cost, in [0, 1] with 0 best, or None if it diverged."""

    def _propose(self) -> dict[str, Any]:
        return self._draw()

    def _draw(self) -> dict[str, Any]:
        self._draws += 1
        return {
            key: dimension.at(random.Random(derive_seed(self.seed, self._draws, key)).random())
            for key, dimension in self.space.items()
        }
