"""Selection rules: which checkpoint stands for a trial, and which trial for a search."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from oodbench.store.journal import FINISHED
from oodbench.store.results import SHARE, Results
from oodbench.util.errors import UserError, suggest


@dataclass(frozen=True)
class Rule:
    name: str
    score: str  # the column of `checkpoints` whose best value it takes
    last_only: bool
    sees_test: bool
    meaning: str

    def __str__(self) -> str:
        seen = "; it has seen the test domain" if self.sees_test else ""
        return f"{self.name} ({self.meaning}{seen})"


RULES = {
    rule.name: rule
    for rule in (
        Rule("id", "val_score", False, False, "trial and checkpoint by validation score"),
        Rule("last", "val_score", True, False, "last checkpoint, trial by validation score"),
        Rule("leave-one-out", "score", False, False, "by each training domain held out in turn"),
        Rule("oracle", "oracle_score", True, True, "last checkpoint, trial by test-domain score"),
        Rule("test-max", "ood_score", False, True, "best test score of all: an upper bound"),
    )
}


def find_rule(name: str) -> Rule:
    if name not in RULES:
        raise UserError(f'There is no selection rule "{name}". {suggest(name, RULES)}')
    return RULES[name]


def sign(rows: pd.DataFrame, score: str = "ood_score") -> NDArray[np.float64]:
    """Return the factor that makes a score of each trial or cell higher when better."""
    column = "higher_is_better" if score == "ood_score" else "id_higher_is_better"
    return np.where(rows[column], 1.0, -1.0)


def unvalidated(results: Results) -> NDArray[np.bool_]:
    """Return, for each trial, whether its cell has no validation scores at all."""
    scored = results.checkpoints.trial[results.checkpoints.val_score.notna()].unique()
    return ~results.trials.cell_id.isin(results.trials.cell_id.iloc[scored].unique()).to_numpy()


def choose_checkpoints(results: Results, rule: Rule, any_step: bool = False) -> pd.DataFrame:
    """Return each selectable trial with the `step` that `rule` takes and the scores there.

    `merit` is the rule's own score, signed so that higher is better. Ties go to the earliest step.
    Without a validation set, validation rules take the last step and prefer the first trial.
    A step before the method's penalty began is not that method's, and counts only for `any_step`
    or where the cell says so.
    """
    trials, checkpoints = results.trials, results.checkpoints
    if rule.name == "leave-one-out":
        checkpoints = checkpoints.merge(results.pair_scores, how="left", on=["trial", "step"])
    trial = checkpoints.trial.to_numpy()
    last = np.diff(trial, append=-1) != 0
    cells = results.cells.loc[trials.cell_id]
    score, higher = rule.score, cells.val_higher_is_better
    if rule.sees_test:
        higher = cells.test_higher_is_better
    if score == "ood_score" and results.metric:
        score = "test_score"
    merit = checkpoints[score].to_numpy(float) * np.where(higher, 1, -1)[trial]
    if rule.score == "val_score":
        blind = unvalidated(results)[trial] & last
        merit[blind] = -trials.number.to_numpy()[trial[blind]]
    first_step = trials.penalty_from.fillna(0).to_numpy(int) * ~cells.select_before_penalty
    counts = any_step | (checkpoints.step.to_numpy() >= first_step.to_numpy()[trial])
    if not results.imported:  # as the engine does; the soundness checks flag such a winner
        counts |= last
    usable = np.flatnonzero(np.isfinite(merit) & counts & (last if rule.last_only else True))
    rows = pd.Series(merit[usable], usable).groupby(trial[usable]).idxmax().to_numpy(int)
    chosen = checkpoints.iloc[rows].assign(merit=merit[rows]).set_index("trial")
    return trials.join(chosen, how="inner")


def winners(points: pd.DataFrame) -> pd.DataFrame:
    """Return the best of `points` for each cell and seed. Ties go to the later trial."""
    return points.loc[np.sort(points[::-1].groupby(["cell_id", "seed"]).merit.idxmax().to_numpy())]


def cross_fitted(results: Results, rule: Rule, chosen: pd.DataFrame) -> pd.DataFrame:
    """Give the winners `chosen` an ID score from rows that did not select them, where stored.

    Selection is repeated on each half of the validation rows, and scored on the other half.
    """
    chosen = chosen.assign(cross_fitted=False)
    if rule.score != "val_score" or results.checkpoints.id_score_a.isna().all():
        return chosen
    halves = [
        winners(choose_checkpoints(results, replace(rule, score=f"val_score_{half}"))).set_index(
            ["cell_id", "seed"]
        )[f"id_score_{other}"]
        for half, other in ("ab", "ba")
    ]
    fair = chosen.join(((halves[0] + halves[1]) / 2).rename("fair"), on=["cell_id", "seed"]).fair
    return chosen.assign(id_score=fair.fillna(chosen.id_score), cross_fitted=fair.notna())


def overall_winner(winners: pd.DataFrame) -> pd.Series:
    """Return the best of `winners` by validation score, if all were validated on one task."""
    winners = winners.dropna(subset="val_score")
    if winners.empty:
        raise UserError(
            "No finished trial has a validation score, so none is best. "
            "Name one from: oodbench report --table params"
        )
    for label in ("dataset", "test_domain"):
        if len(names := winners[label].unique()) > 1:
            option = f"--{label.replace('_', '-')}"
            raise UserError(f"Scores compare only within one {option}. Choose: {', '.join(names)}.")
    if winners.data_point.nunique() > 1:
        raise UserError(
            "The cells of a dataset's grid are scored on different data, so none is best. "
            "Name a trial from: oodbench report --table params"
        )
    return winners.loc[winners.merit[::-1].idxmax()]


def searches(results: Results, points: pd.DataFrame) -> Iterator[tuple[str, int, NDArray, NDArray]]:
    """Yield each cell and seed with two arrays of rows in `points`, one entry per spent trial.

    The first holds the trial itself, and the second the winner so far. -1 stands for none.
    """
    spent = results.trials[results.trials.status.isin(FINISHED)]
    positions = points.index.get_indexer(spent.index)
    merits = np.append(points.merit.to_numpy(), -np.inf)
    for (cell, seed), members in spent.groupby(["cell_id", "seed"], sort=False).indices.items():
        rows = positions[members]
        leads = merits[rows] >= np.maximum.accumulate(merits[rows])
        yield cell, seed, rows, rows[np.maximum.accumulate(np.arange(len(rows)) * leads)]


def take(points: pd.DataFrame, column: str, rows: NDArray) -> NDArray[np.float64]:
    """Return a column at `rows` from `searches`, with NaN for none."""
    return np.append(points[column].to_numpy(float), np.nan)[rows]


def planned_seeds(results: Results) -> dict[str, list[int]]:
    """Return the seeds that each cell should have."""
    tried = results.trials.groupby("cell_id").seed.unique()
    return {
        cell: sorted({*(seeds if np.ndim(seeds) else ()), *tried.get(cell, ())})
        for cell, seeds in results.cells.seeds.items()
    }


def whole_space(results: Results) -> pd.Series:
    """Return the trials after which each cell has nothing left to try: often infinity."""
    sizes = [
        math.prod(
            len(span["choices"]) if "choices" in span else math.inf for span in spans.values()
        )
        for spans in results.cells.space
    ]
    return pd.Series(math.inf if results.imported else sizes, results.cells.index, float)


def above_chance(points: pd.DataFrame, threshold: float | None = None) -> pd.DataFrame:
    """Keep the trials whose ID accuracy is strictly above `threshold`, by default 1/classes."""
    floor = 1 / points.classes.astype(float) if threshold is None else threshold
    return points[~(is_accuracy(points, "id_") & (points.id_score <= floor))]


def is_accuracy(rows: pd.DataFrame, prefix: str = "") -> pd.Series:
    """Is each OOD score, or with the prefix "id_" each ID score, a share that is better higher?"""
    return rows[f"{prefix}higher_is_better"] & (rows[f"{prefix}unit"] == SHARE)
