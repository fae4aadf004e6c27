"""Random draws from a space."""

import random

from oodbench.search.space import Space, Values
from oodbench.util.hashing import derive_seed


class RandomSearch:
    """Draws each setting from its own stream, so cells that share a setting share its draws."""

    def __init__(self, space: Space, seed: int) -> None:
        self.space, self.seed = space, seed
        self._draws = 0

    def ask(self) -> Values:
        self._draws += 1
        return {
            key: dimension.at(random.Random(derive_seed(self.seed, self._draws, key)).random())
            for key, dimension in self.space.items()
        }

    def tell(self, values: Values, cost: float | None) -> None:
        pass
