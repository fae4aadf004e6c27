"""Scores over the trials of a search, and over the steps of a trial."""

import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

from oodbench.analysis import progress
from oodbench.analysis.progress import CURVES, TOP
from oodbench.report.plots import Plot
from oodbench.report.plots.sheet import Panel, Sheet, dots, label_scores, optimizer_legend
from oodbench.report.plots.style import FAINT
from oodbench.report.tables.checks import stopping_trials
from oodbench.report.view import View
from oodbench.store.results import READING

_SPLITS = {"train": "Training", "id": "ID", "ood": "OOD"}


def budget(view: View) -> Plot:
    view.scored()
    data = progress.budget(view.results, view.points)
    if data.trials.max() < 2:
        raise view.nothing("A budget curve needs a search of at least two trials.")
    parts = {
        "Best ID score": "id_best",
        "OOD score of the selected trial": "ood_selected",
        "Best OOD score*": "ood_best",
        f"Mean of the top {TOP} by ID score": f"id_top{TOP}",
        f"Mean of the top {TOP} by OOD score*": f"ood_top{TOP}",
        "Mean OOD score of all trials": "ood_mean",
    }

    def draw(plot: Plot) -> Figure:
        legend = optimizer_legend(view, data, lines=True)
        sheet = Sheet(view, plot, (2.3, 1.7), list(parts), legend, across=3)
        for panel in sheet:
            for axes, column in zip(panel.axes, parts.values(), strict=True):
                for optimizer, rows in panel.rows.groupby("optimizer", sort=False):
                    look = sheet.looks[optimizer]
                    style = {"color": look.colour, "linestyle": look.dash, "linewidth": 1.3}
                    axes.plot(rows.trials, rows[column], **style)
                _label_split(axes, column.partition("_")[0], panel)
                _count_along(axes, "Trials")
        return sheet.figure

    notes = [
        *view.notes(),
        "The first n trials in order of proposal, as a mean over seeds.",
        "* has seen the test domain.",
    ]
    return Plot("What a longer search buys", data, notes + view.dependence(), draw)


def curves(view: View) -> Plot:
    points, top = view.scored() if view.filtering else view.points, view.options.top
    known = [name for name, column in CURVES.items() if points[column].notna().any()]
    rank = view.options.rank or next(iter(known), "train")
    if rank not in known:
        raise view.nothing(f"No finished trial has a {rank} score to rank by.")
    data = progress.curves(view.results, points, top, rank)
    if data.index.is_unique:
        raise view.nothing("Learning curves need trials with several checkpoints.")

    def draw(plot: Plot) -> Figure:
        legend = optimizer_legend(view, data, lines=True)
        sheet = Sheet(view, plot, (2.3, 2.0), [""] * len(known), legend)
        for panel in sheet:
            for optimizer, rows in panel.rows.groupby("optimizer", sort=False):
                look = sheet.looks[optimizer]
                for axes, name in zip(panel.axes, known, strict=True):
                    table = rows.pivot(index="step", columns="trial_id", values=CURVES[name])
                    paths = [
                        np.c_[table.index, values][~np.isnan(values)]
                        for values in table.to_numpy().T
                    ]
                    axes.add_collection(
                        LineCollection(paths, color=look.colour, alpha=0.18, linewidth=0.5)
                    )
                    mean = table.dropna().mean(axis=1)
                    axes.plot(mean, color=look.colour, linestyle=look.dash, linewidth=1.7, zorder=3)
            for axes, name in zip(panel.axes, known, strict=True):
                _label_split(axes, name, panel)
                _count_along(axes, "Step")
        return sheet.figure

    by = "training" if rank == "train" else _SPLITS[rank]
    seen = ", which has seen the test domain" if rank == "ood" else ""
    notes = [
        *view.notes(data.drop_duplicates("trial_id")),
        f"Thin: each optimizer's top {top} trials by {by} score{seen}. Thick: their mean. "
        "The checkpoints of a trial are not independent samples.",
    ]
    return Plot("Learning curves", data, notes, draw)


def early_stopping(view: View) -> Plot:
    view, data = stopping_trials(view)
    optimizers = data.optimizer.unique().tolist()

    def draw(plot: Plot) -> Figure:
        sheet = Sheet(view, plot, (1.55, 1.7) if len(optimizers) > 2 else (2.3, 2.2), optimizers)
        for panel in sheet:
            for axes, optimizer in zip(panel.axes, optimizers, strict=True):
                rows = panel.rows[panel.rows.optimizer == optimizer]
                style = dots(len(rows) or 1)
                cloud = axes.scatter(
                    rows.delta_id,
                    rows.delta_ood,
                    s=style["markersize"] ** 2,
                    c=rows.stop,
                    cmap="viridis",
                    vmin=0,
                    vmax=1,
                    edgecolors="0.25",
                    linewidths=0.2,
                    rasterized=style["rasterized"],
                )
                axes.axhline(0, color=FAINT, linewidth=0.7, zorder=0.6)
                axes.axvline(0, color=FAINT, linewidth=0.7, zorder=0.6)
                axes.update_datalim(panel.rows[["delta_id", "delta_ood"]].agg(["min", "max"]))
                axes.autoscale_view()
                axes.xaxis.set_major_locator(MaxNLocator(4, steps=[1, 2, 5, 10]))
                label_scores(axes.xaxis, "ΔID", panel.id, "points")
                label_scores(axes.yaxis, "ΔOOD", panel.ood, "points")
        sheet.figure.colorbar(
            cloud,
            ax=sheet.figure.axes,
            format=PercentFormatter(1),
            ticks=[0, 0.5, 1],
            label="Stopping point",
            aspect=30,
            fraction=0.03,
            pad=0.02,
        )
        return sheet.figure

    notes = [
        *view.notes(data),
        "Δ is the score at the best validation checkpoint minus that at the last; the stopping "
        "point is a share of training. ΔID is the best of many dependent checkpoints.",
    ]
    return Plot("What early stopping changes", data.drop(columns=READING), notes, draw, "id")


def _label_split(axes: Axes, split: str, panel: Panel) -> None:
    label_scores(axes.yaxis, _SPLITS[split], panel.ood if split == "ood" else panel.id)


def _count_along(axes: Axes, name: str) -> None:
    axes.set_xlabel(name)
    axes.xaxis.set_major_locator(MaxNLocator(6, integer=True, steps=[1, 2, 5, 10]))
