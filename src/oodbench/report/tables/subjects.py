"""Naming what a contest compares, and where."""

from oodbench.analysis.labels import count, describe, telling
from oodbench.analysis.verdict.contest import Contest
from oodbench.report.view import View
from oodbench.store.results import LABELS

_NOUNS = {"test_domain": "held-out domain", "variant": "grid point"}


def place_of(view: View, contest: Contest) -> str:
    """Name the datasets, if the question has other contests."""
    if sum(other.question is contest.question for other in view.contests) == 1:
        return ", given unlabeled test inputs" * bool(contest.cells.unlabeled.any())
    return f" on {' and '.join(contest.cells.dataset.unique())}"


def subject(view: View, contest: Contest) -> str:
    """Return such as "algorithms, over 4 held-out domains: pacs, resnet50, adam"."""
    cells = contest.cells
    varying = telling(cells)
    sizes = {label: cells[label].nunique() for label in varying}
    if "dataset" in varying:
        sizes.pop("test_domain", None)
    over = " and ".join(count(n, _NOUNS.get(label, label)) for label, n in sizes.items())
    shared = [label for label in LABELS if cells[label].nunique() == 1]
    place = describe(cells.iloc[0], shared)
    noun = contest.question.noun + place_of(view, contest) * ("dataset" in varying)
    return noun + f", over {over}" * bool(over) + f": {place}" * bool(place)
