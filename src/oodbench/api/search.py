"""All that a search plugin needs. It loads without torch."""

from oodbench.search.edges import Edges
from oodbench.search.sampling import RandomSearch
from oodbench.search.space import Choices, Range, Space, Values, defaults, nearest
from oodbench.search.strategy import FULL, Proposer, Pruner, PruningStrategy, Request, Strategy

__all__ = [
    "FULL",
    "Choices",
    "Edges",
    "Proposer",
    "Pruner",
    "PruningStrategy",
    "RandomSearch",
    "Range",
    "Request",
    "Space",
    "Strategy",
    "Values",
    "defaults",
    "nearest",
]
