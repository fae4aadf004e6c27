"""What a table or a plot is made with. It loads without torch.

A table is a function from a `View` to a `Table`, and a plot one from a `View` to a `Plot`. Either
raises `view.nothing(reason)` if the study lacks what it needs.
"""

from oodbench.analysis.labels import PANEL, describe, grid_text, groups, some
from oodbench.analysis.statistics import estimate
from oodbench.report.plots import Plot
from oodbench.report.plots.sheet import Scale, Sheet, label_scores
from oodbench.report.plots.style import FAINT, INK, Look, looks
from oodbench.report.tables import MISSING, Table, figure, labelled, scores
from oodbench.report.view import View
from oodbench.store.results import LABELS, Results

__all__ = [
    "FAINT",
    "INK",
    "LABELS",
    "MISSING",
    "PANEL",
    "Look",
    "Plot",
    "Results",
    "Scale",
    "Sheet",
    "Table",
    "View",
    "describe",
    "estimate",
    "figure",
    "grid_text",
    "groups",
    "label_scores",
    "labelled",
    "looks",
    "scores",
    "some",
]
