"""How many seeds a question takes: before a study runs, and while it does."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pandas as pd

from oodbench.analysis.labels import count
from oodbench.analysis.selection import choose_checkpoints, find_rule, planned_seeds
from oodbench.analysis.verdict.contest import contests
from oodbench.analysis.verdict.decision import UNDECIDED, alpha_per_look, stages
from oodbench.analysis.verdict.question import Question, questions, stated
from oodbench.analysis.verdict.scoreboard import Scoreboard
from oodbench.analysis.verdict.seed_noise import detectable_deviations
from oodbench.spec import Compare
from oodbench.spec.cells import Cell
from oodbench.store.results import load_results

_USUAL_SPREAD = 2  # points of accuracy between seeds, for the sake of an example


def seeds_to_run(folder: Path) -> int:
    """Return how many seeds a study should have, now that all that it has are finished.

    That is more than it has while its question is undecided, up to `max_seeds`. The reports'
    intervals allow for a look at each of these stages, and at no other.
    """
    results = load_results(folder)
    seeds, given = max(map(len, planned_seeds(results).values())), stated(results)
    later = [stage for stage in stages(given.max_seeds) if stage > seeds]
    if not later:
        return seeds
    points = choose_checkpoints(results, find_rule(results.facts.get("select") or "id"))
    found = contests(Scoreboard(results, points), questions(results.cells, given))
    undecided = any(
        UNDECIDED in contest.decided.get("outcome", pd.Series()).values for contest in found
    )
    return later[0] if undecided else seeds


def detectable_gap(cells: Sequence[Cell], seeds: int, compare: Compare) -> list[str]:
    """Say, for each question of a spec, roughly what gap its design can detect."""
    table = pd.DataFrame([{**cell.labels, "grid": cell.grid} for cell in cells])
    asked = [question for question in questions(table, compare) if question.has_rivals]
    alpha = alpha_per_look(compare.max_seeds) / max(1, len(asked))
    return [_sentence(question, seeds, alpha) for question in asked]


def _sentence(question: Question, seeds: int, alpha: float) -> str:
    most = question.max_seeds or seeds
    if most < 2:
        return f"One seed cannot tell the {question.noun} apart. Use three or more."
    contenders = question.cells.contender.nunique()
    test_sets = len(question.cells[["dataset", "test_domain"]].drop_duplicates())
    pairs = np.c_[np.triu_indices(contenders, 1)]
    pairs = pairs[pairs[:, 0] == 0] if question.baseline else pairs
    gap = detectable_deviations(pairs, test_sets, most, alpha / len(pairs))
    return (
        f"With {'up to ' * (most > seeds)}{count(most, 'seed')} on {count(test_sets, 'test set')}, "
        f"the study will probably tell {question.noun} apart if they differ by {gap:.1f} times the "
        f"spread between seeds: {_USUAL_SPREAD * gap:.1f} points if that spread is "
        f"{_USUAL_SPREAD}. Small test sets raise this."
    )
