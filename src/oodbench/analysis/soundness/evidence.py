"""What a soundness check is given, and what it returns."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

import pandas as pd

from oodbench.analysis.labels import cell_names
from oodbench.analysis.selection import Rule, cross_fitted, winners
from oodbench.store.results import Results


@dataclass(frozen=True)
class Evidence:
    results: Results
    rule: Rule
    points: pd.DataFrame  # each trial at the checkpoint that `rule` takes

    @cached_property
    def winners(self) -> pd.DataFrame:
        """The selected trial of each cell and seed."""
        return cross_fitted(self.results, self.rule, winners(self.points))

    @cached_property
    def names(self) -> dict[str, str]:
        return cell_names(self.results.cells)


@dataclass(frozen=True)
class Judgement:
    flaws: Sequence[str]
    otherwise: str  # the evidence when there is no flaw
    advice: str = ""
    applies: bool = True


Check = Callable[[Evidence], Judgement]


def skipped(reason: str) -> Judgement:
    return Judgement([], reason, applies=False)
