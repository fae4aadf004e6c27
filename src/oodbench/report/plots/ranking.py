"""The contenders of a study's question, best first, with their intervals."""

import textwrap

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from oodbench.report.plots import Plot
from oodbench.report.plots.sheet import Scale, label_scores
from oodbench.report.plots.style import FAINT, INK, LEADER
from oodbench.report.tables.verdict import answer
from oodbench.report.view import View
from oodbench.store.results import SHARE

_WIDTH, _ROW = 6.4, 0.2  # inches


def ranking(view: View) -> Plot:
    parts = [data for _, data in view.rankings]
    if all(part.ood_score.isna().all() for part in parts):
        raise view.nothing("No contender has a score yet.")

    def draw(plot: Plot) -> Figure:
        title = textwrap.wrap(answer(view), 88)
        caption = textwrap.wrap(" ".join(plot.notes), 125)
        heights = [_ROW * len(part) + 0.1 for part in parts]
        height = sum(heights) + 0.55 * len(parts) + 0.17 * len(title) + 0.12 * len(caption)
        figure = Figure((_WIDTH, height), layout="constrained")
        figure.suptitle("\n".join(title), x=0.015, ha="left", size=9, weight="bold", color=INK)
        figure.supxlabel("\n".join(caption), x=0.015, ha="left", size=6.5, color="0.35")
        grid = figure.subplots(len(parts), 2, squeeze=False, sharey="row", height_ratios=heights)
        for contest, part, (left, right) in zip(view.contests, parts, grid, strict=True):
            scale = Scale(view.metric_of(contest), part.unit.iloc[0] == SHARE)
            _intervals(left, part.ood_score, part.ood_low, part.ood_high)
            left.set_yticks(range(len(part)), part["first"])
            left.set_ylim(len(part) - 0.5, -0.5)
            label_scores(left.xaxis, "OOD", scale)
            right.set_visible(bool(part.difference.notna().any()))
            right.axvspan(-contest.margin, contest.margin, color="0.92", linewidth=0)
            right.axvline(0, color=FAINT, linewidth=0.8)
            _intervals(right, part.difference, part.low, part.high)
            label_scores(right.xaxis, "Gap in", scale, "points")
            for row, one in enumerate(part.itertuples()):
                if isinstance(one.outcome, str):
                    right.annotate(
                        f"{one.outcome}, against {one.second}",
                        (1.02, row),
                        xycoords=("axes fraction", "data"),
                        va="center",
                        size=7,
                    )
        return figure

    notes = [*view.notes(), "Bars are 95% intervals. A gap inside the grey band counts as none."]
    return Plot("Ranking", pd.concat(parts), notes, draw)


def _intervals(axes: Axes, values: pd.Series, low: pd.Series, high: pd.Series) -> None:
    rows = np.arange(len(values))
    colours = [LEADER if row == 0 else INK for row in rows]
    axes.hlines(rows, low.astype(float), high.astype(float), colours, linewidth=1.2)
    axes.scatter(values.astype(float), rows, 14, colours, zorder=3)
    axes.grid(axis="y", visible=False)
