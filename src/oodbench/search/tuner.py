"""One cell's search under one seed: the defaults first, then a strategy's proposals."""

from oodbench.search.edges import Edges
from oodbench.search.sampling import RandomSearch
from oodbench.search.space import Space, Values, defaults, nearest
from oodbench.search.strategy import Proposer, Strategy
from oodbench.util.errors import UserError
from oodbench.util.hashing import derive_seed, digest


class Tuner:
    """The same asks and tells, in the same order, give the same proposals."""

    def __init__(self, strategy: Strategy, space: Space, seed: int) -> None:
        self._strategy, self._seed = strategy, seed
        self._space = space
        self._edges = Edges(space)
        self._proposer: Proposer | None = None
        self._spare = RandomSearch(space, derive_seed(seed, "spare"))
        self._results: list[tuple[Values, float | None]] = []
        self._passed_on = 0
        self._seen: set[str] = set()

    def ask(self, known: Values | None = None) -> Values:
        """Return values not proposed before. The space must have some left.

        A replay gives the values that this ask is `known` to have led to, which then stand.
        """
        values = self._edges.ask() if self._seen else defaults(self._space)
        if values is None:
            values = self._propose() if self._space else {}
        while digest(values) in self._seen and self._space:
            values = self._spare.ask()
        values = values if known is None else known
        self._seen.add(digest(values))
        return values

    def tell(self, values: Values, cost: float | None) -> None:
        """Take a trial's cost, in [0, 1] with 0 best, or None if it diverged."""
        if self._strategy.learns:
            self._results.append((values, cost))
            self._edges.tell(values, cost)

    def _propose(self) -> Values:
        if self._proposer is None or self._edges.space is not self._space:
            self._space, self._passed_on = self._edges.space, 0
            self._proposer = self._strategy.start(dict(self._space), self._seed)
        for values, cost in self._results[self._passed_on :]:
            self._proposer.tell(nearest(self._space, values), cost)
        self._passed_on = len(self._results)
        return self._checked(self._proposer.ask())

    def _checked(self, values: Values) -> Values:
        name = type(self._strategy).__name__
        if not isinstance(values, dict) or values.keys() != self._space.keys():
            raise UserError(f"The search {name} must propose a dict of {', '.join(self._space)}.")
        # NumPy's numbers would not reach the store as numbers.
        values = {key: v.item() if hasattr(v, "item") else v for key, v in values.items()}
        if (inside := nearest(self._space, values)) != values:
            raise UserError(f"The search {name} proposed {values}, which is outside its space.")
        return inside
