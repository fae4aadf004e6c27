"""ID against OOD scores, a point per trial."""

from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from scipy.special import ndtr, ndtri

from oodbench.analysis.labels import count
from oodbench.analysis.statistics import line
from oodbench.report.plots import Plot
from oodbench.report.plots.sheet import Panel, Sheet, dots, label_scores, optimizer_legend
from oodbench.report.plots.style import DIAGONAL, INK
from oodbench.report.tables.shape import clipping
from oodbench.report.view import View
from oodbench.store.results import LABELS

_COLUMNS = [*LABELS, "seed", "trial_id", "step", "id_score", "ood_score"]
_FIT: dict[str, Any] = {"color": INK, "linewidth": 1.1}
_TICKS = [50, 90, 10, 99, 1, 70, 30, 99.9, 0.1, 80, 20, 95, 5, 98, 2, 60, 40, 99.99, 0.01]


def probit(view: View) -> Plot:
    points = view.accuracies

    def draw(plot: Plot) -> Figure:
        legend = optimizer_legend(view, points) | {
            "linear fit": Line2D([], [], **_FIT),
            "OOD = ID": Line2D([], [], **DIAGONAL),
        }
        sheet = Sheet(view, plot, (2.7, 2.7), legend=legend)
        for panel in sheet:
            axes = _cloud(sheet, panel, "id_probit", "ood_probit")
            x = panel.rows.id_probit.to_numpy()
            slope, intercept, r2 = line(x, panel.rows.ood_probit.to_numpy())
            ends = np.array([x.min(), x.max()])
            axes.plot(ends, slope * ends + intercept, **_FIT)
            fit = f"slope {slope:.2f}, intercept {intercept:.2f}, R² {r2:.2f}".replace("-", "−")
            _annotate(axes, count(len(x), "trial") + (f"\n{fit}" if np.isfinite(r2) else ""))
            _probit_ticks(axes.xaxis, f"ID {panel.id.name}")
            _probit_ticks(axes.yaxis, f"OOD {panel.ood.name}")
        return sheet.figure

    notes = [*view.notes(points), *clipping(view), *view.dependence()]
    data = points[[*_COLUMNS, "id_probit", "ood_probit"]]
    return Plot("ID against OOD accuracy, probit scale", data, notes, draw)


def scatter(view: View) -> Plot:
    points = view.scored()

    def draw(plot: Plot) -> Figure:
        legend = optimizer_legend(view, points) | {"OOD = ID": Line2D([], [], **DIAGONAL)}
        sheet = Sheet(view, plot, (2.7, 2.7), legend=legend)
        for panel in sheet:
            axes = _cloud(sheet, panel, "id_score", "ood_score")
            _annotate(axes, count(len(panel.rows), "trial"))
            label_scores(axes.xaxis, "ID", panel.id)
            label_scores(axes.yaxis, "OOD", panel.ood)
            if panel.id.percent and panel.ood.percent:
                axes.set(xlim=(-0.02, 1.02), ylim=(-0.02, 1.02))
        return sheet.figure

    return Plot("ID against OOD score", points[_COLUMNS], view.notes(points), draw)


def _cloud(sheet: Sheet, panel: Panel, x: str, y: str) -> Axes:
    [axes], rows = panel.axes, panel.rows
    # In interleaved layers, or the last optimizer would bury the others.
    layer = rows.groupby("optimizer").cumcount() % 4
    for (_, optimizer), part in rows.groupby([layer, "optimizer"]):
        look = sheet.looks[optimizer]
        axes.plot(part[x], part[y], color=look.colour, marker=look.marker, **dots(len(rows)))
    # Panels of one dataset and domain share their limits, so that they can be compared.
    place = ["dataset", "test_domain"]
    alike = pd.concat(
        other[[x, y]]
        for labels, other in sheet.panels
        if all(labels[key] == panel.labels[key] for key in place)
    )
    axes.set(xlim=_limits(alike[x], 0.05), ylim=_limits(alike[y], 0.17))
    axes.axline((0, 0), slope=1, zorder=1, **DIAGONAL)
    return axes


def _limits(values: pd.Series, headroom: float) -> tuple[float, float]:
    low, high = values.min(), values.max()
    span = high - low or abs(high) or 1
    return low - 0.05 * span, high + headroom * span


def _annotate(axes: Axes, text: str) -> None:
    box = {"facecolor": "white", "edgecolor": "none", "alpha": 0.8, "pad": 1}
    axes.text(0.025, 0.985, text, transform=axes.transAxes, va="top", fontsize=7, bbox=box)


def _probit_ticks(axis: Axis, name: str) -> None:
    """Tick round accuracies, the roundest first, as long as they keep their distance."""
    low, high = axis.get_view_interval()
    local = 100 * ndtr(np.linspace(low, high, 40))
    fine = [np.round(local / step) * step for step in (5, 1, 0.5, 0.1, 0.01)]
    ticks: dict[float, float] = {}
    for candidates in [_TICKS, *fine]:
        if len(ticks) >= 4:
            break
        for percent in candidates:
            at = ndtri(percent / 100)
            if low <= at <= high and all(abs(at - other) > (high - low) / 10 for other in ticks):
                ticks[at] = percent
    axis.set_ticks(list(ticks), [f"{percent:g}" for percent in ticks.values()])
    axis.set_label_text(f"{name} (%)")
