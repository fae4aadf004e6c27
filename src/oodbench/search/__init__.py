"""Proposing settings. A search sees one validation number per trial, and nothing else."""

from oodbench.search.sampling import RandomSearch
from oodbench.search.settings import SearchSettings
from oodbench.search.space import Choices, Range, Space, Values, count_points
from oodbench.search.strategy import FULL, Pruner, Request
from oodbench.search.tuner import Tuner

__all__ = [
    "FULL",
    "Choices",
    "Pruner",
    "RandomSearch",
    "Range",
    "Request",
    "SearchSettings",
    "Space",
    "Tuner",
    "Values",
    "count_points",
]
