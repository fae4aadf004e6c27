"""How a search's trials are spread: over ID bins, over scores, and over a setting's range."""

import numpy as np
import pandas as pd
from matplotlib.artist import Artist
from matplotlib.collections import PolyCollection
from matplotlib.figure import Figure
from matplotlib.patches import Patch
from matplotlib.ticker import FuncFormatter, LogLocator, NullLocator
from numpy.typing import ArrayLike

from oodbench.analysis import ranges, shape
from oodbench.report.plots import Plot
from oodbench.report.plots.sheet import Sheet, label_scores
from oodbench.report.plots.style import DIAGONAL, FAINT, INK, looks
from oodbench.report.view import NothingToShowError, View
from oodbench.util.errors import suggest

_LEARNING_RATE = "optimizer.lr"


def bins(view: View) -> Plot:
    points = view.accuracies

    def draw(plot: Plot) -> Figure:
        sheet = Sheet(view, plot, (4.3, 2.4), legend=_swatches(view, plot.data), across=2)
        for panel in sheet:
            [axes], by_optimizer = panel.axes, panel.rows.groupby("optimizer", sort=False)
            width = 0.88 / shape.BINS / len(by_optimizer)
            for i, (optimizer, rows) in enumerate(by_optimizer):
                left = rows.id_low + 0.06 / shape.BINS + i * width
                axes.add_collection(
                    _bars(left, left + width, 0, rows.ood_score, sheet.looks[optimizer].fill())
                )
                turn = 90 if len(by_optimizer) > 2 else 0
                for x, y, n in zip(left + width / 2, rows.ood_score, rows.trials, strict=True):
                    axes.text(x, y + 0.012, n, rotation=turn, ha="center", va="bottom", fontsize=5)
            axes.plot([0, 1], [0, 1], zorder=0.6, **DIAGONAL)
            axes.set(xlim=(0, 1), ylim=(0, 1.06), xticks=np.linspace(0, 1, shape.BINS + 1))
            label_scores(axes.xaxis, "ID", panel.id)
            label_scores(axes.yaxis, "Mean OOD", panel.ood)
        return sheet.figure

    notes = [*view.notes(points), "Above each bar is its number of trials. Dashed: OOD = ID."]
    return Plot("OOD accuracy at equal ID accuracy", shape.bins(points), notes, draw)


def box(view: View) -> Plot:
    points = view.scored()

    def draw(plot: Plot) -> Figure:
        sheet = Sheet(view, plot, (2.55, 2.1), [""] * len(shape.MEASURES))
        for panel in sheet:
            for axes, measure in zip(panel.axes, shape.MEASURES, strict=True):
                rows = panel.rows[panel.rows.measure == measure]
                for x, row in enumerate(rows.itertuples()):
                    look = sheet.looks[row.optimizer]
                    axes.vlines([x, x], [row.low, row.q3], [row.q1, row.high], INK, linewidth=0.7)
                    axes.add_collection(
                        _bars([x - 0.3], [x + 0.3], row.q1, row.q3, look.fill(hatched=False))
                    )
                    axes.plot([x - 0.3, x + 0.3], [row.median] * 2, color=INK, linewidth=1.3)
                    axes.plot(
                        [x] * len(row.outliers),
                        row.outliers,
                        look.marker,
                        color=look.colour,
                        markersize=2.5,
                        markeredgewidth=0,
                    )
                names = [
                    f"{row.optimizer}\nn = {row.trials:,}".strip() for row in rows.itertuples()
                ]
                axes.set_xticks(range(len(rows)), names, fontsize=6)
                if len(rows) * max(map(len, rows.optimizer)) > 45:
                    axes.set_xticks(
                        range(len(rows)),
                        rows.optimizer,
                        rotation=35,
                        ha="right",
                        rotation_mode="anchor",
                    )
                axes.set_xlim(-0.55, len(rows) - 0.45)
                axes.grid(False, axis="x")
                unit = "points" if measure == "gap" else "%"
                scale = panel.id if measure == "id_score" else panel.ood
                label_scores(axes.yaxis, shape.MEASURES[measure], scale, unit)
                if measure == "gap":
                    axes.axhline(0, color=FAINT, linewidth=0.7, zorder=0.6)
                elif scale.percent:
                    axes.set_ylim(-0.02, 1.02)
        return sheet.figure

    notes = [
        *view.notes(points),
        "Boxes span the quartiles of the trials; whiskers reach the furthest within 1.5 IQR.",
        *view.dependence(),
    ]
    return Plot("Scores over the search", shape.boxes(points), notes, draw)


def histograms(view: View) -> Plot:
    key, data = _counted(view)

    def draw(plot: Plot) -> Figure:
        height = max(1.3, 0.42 * data.optimizer.nunique())
        sheet = Sheet(view, plot, (3.0, height))
        for panel in sheet:
            [axes], most = panel.axes, panel.rows.trials.max()
            for i, (optimizer, rows) in enumerate(panel.rows.groupby("optimizer", sort=False)):
                top = -i + 0.68 * rows.trials / most
                axes.add_collection(
                    _bars(rows.low, rows.high, -i, top, sheet.looks[optimizer].fill(hatched=False))
                )
                name = f"{optimizer} (n = {rows.trials.sum():,})".strip()
                axes.text(
                    0.01, 0.92 - i, name, transform=axes.get_yaxis_transform(), va="top", fontsize=7
                )
            if panel.rows.log.any():
                axes.set_xscale("log")
                decades = np.log10(panel.rows.high.max() / panel.rows.low.min())
                axes.xaxis.set_major_locator(
                    LogLocator(subs=(1,) if decades > 2 else (1, 2, 5), numticks=7)
                )
                axes.xaxis.set_minor_locator(NullLocator())
            axes.xaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}"))
            axes.set(xlim=(panel.rows.low.min(), panel.rows.high.max()), ylim=(-i, 1), xlabel=key)
            axes.set(yticks=[], ylabel=f"Trials (tallest bar: {most:,})")
        return sheet.figure

    notes = [f"All {data.trials.sum():,} finished trials, diverged ones included; no selection."]
    return Plot("Values tried", data, notes + view.dependence(), draw, "none")


def _counted(view: View) -> tuple[str, pd.DataFrame]:
    varied = list(dict.fromkeys(key for keys in view.results.varied.values() for key in keys))
    if (asked := view.options.setting) is None:
        keys = sorted(varied, key=lambda key: key != _LEARNING_RATE)
    else:
        keys = [key for key in varied if key.endswith(f".{asked}")] or [asked]
    for key in keys:
        if len(data := ranges.histograms(view.results, key)):
            return key, data
    if asked is None:
        raise NothingToShowError("No numeric setting differs between finished trials.")
    raise NothingToShowError(f'No trial has a numeric setting "{asked}". {suggest(asked, varied)}')


def _bars(
    left: ArrayLike, right: ArrayLike, bottom: ArrayLike, top: ArrayLike, fill: dict
) -> PolyCollection:
    x0, x1, y0, y1 = np.broadcast_arrays(left, right, bottom, top)
    corners = np.array([[x0, y0], [x0, y1], [x1, y1], [x1, y0]]).transpose(2, 0, 1)
    return PolyCollection(list(corners), **fill)


def _swatches(view: View, data: pd.DataFrame) -> dict[str, Artist]:
    by_name = looks(view.results.optimizers)
    return {name: Patch(**by_name[name].fill()) for name in data.optimizer.unique() if name}
