"""What a study asks: who the contenders are, and over which contexts they are averaged."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import pandas as pd

from oodbench.analysis.labels import grid_text, written
from oodbench.spec.compare import CONTENDERS, Compare
from oodbench.store.results import LABELS, Results
from oodbench.util.errors import UserError, suggest


@dataclass(frozen=True)
class Question:
    """Cells that differ only in `between` are rivals. All else about a cell is its context."""

    between: str  # one of CONTENDERS, or a grid's dotted key
    all_cells: pd.DataFrame
    baseline: str | None = None
    margin: float | None = None
    max_seeds: int | None = None

    @cached_property
    def cells(self) -> pd.DataFrame:
        """The cells that take part, with their `entry`, `contender` and context's labels.

        A grid over an entry's own setting makes a contender of each point.
        """
        cells, key = self.all_cells, self.between
        if key in CONTENDERS:
            own, rest = grid_text(cells, f"{key}.")
            entry, blank = cells[key], {key: ""}
            names = entry.where(own == "", entry + " (" + own + ")")
        else:
            cells = cells[[key in grid for grid in cells.grid]]
            entry, blank = cells.grid.map(lambda grid: written(grid[key])), {}
            names, rest = f"{key.rpartition('.')[2]}=" + entry, grid_text(cells, key)[1]
        return cells.assign(entry=entry, contender=names, variant=rest, **blank)

    @property
    def has_rivals(self) -> bool:
        return bool(self.cells.duplicated(LABELS).any())

    @property
    def noun(self) -> str:
        """What the contenders are, in the plural."""
        return f"{self.between}s" if self.between in CONTENDERS else f"values of {self.between}"


def stated(results: Results) -> Compare:
    """Return the `[compare]` of the spec that the study last ran under."""
    return Compare.model_validate_json(results.facts.get("compare") or "{}")


def questions(
    cells: pd.DataFrame, given: Compare, between: str | None = None, baseline: str | None = None
) -> list[Question]:
    """Return the question that the last arguments or else `given` state, or those that cells pose.

    If nothing varies, the one question has one contender.
    """
    grids = list(dict.fromkeys(key for grid in cells.grid for key in grid))
    if between is not None:
        candidates = [[_full_key(between, grids)]]
    else:
        in_spec = [key for key in (*CONTENDERS, *grids) if key == given.between]
        settings = [key for key in grids if not key.startswith("dataset.")]
        candidates = [in_spec, ["algorithm", "optimizer"], ["model"], settings]

    def ask(key: str) -> Question:
        name, rivals = baseline, Question(key, cells).cells
        if name is None and given.baseline is not None and given.between in (key, None):
            name = written(given.baseline)
        known = name in {*rivals.entry, *rivals.contender}
        return Question(key, cells, name if known else None, given.margin, given.max_seeds)

    if baseline is not None:  # it says which question is meant
        offered = [ask(key) for key in (candidates[0] if between else (*CONTENDERS, *grids))]
        if not (named := [question for question in offered if question.baseline]):
            names = [name for question in offered for name in question.cells.contender.unique()]
            raise UserError(
                f'--baseline "{baseline}" is not a contender. {suggest(baseline, names)}'
            )
        candidates.insert(0, [question.between for question in named])
    for keys in candidates:
        if asked := [question for question in map(ask, keys) if question.has_rivals]:
            return asked
    return [ask(candidates[0][0] if between else CONTENDERS[0])]


def _full_key(name: str, grids: Sequence[str]) -> str:
    known = [*CONTENDERS, *grids]
    keys = [name] if name in known else [key for key in grids if key.endswith(f".{name}")]
    if len(keys) != 1:
        raise UserError(f'--between cannot be "{name}". {suggest(name, keys or known)}')
    return keys[0]
