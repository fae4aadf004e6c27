"""Methods side by side, the rounds of environment inference, and regrouping."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Patch
from matplotlib.ticker import MaxNLocator, PercentFormatter

from oodbench.api.reports import FAINT, INK, Look, Plot, Scale, Sheet, View, label_scores, looks
from oodbench.builtin.reports.inference import data as inference
from oodbench.builtin.reports.inference.data import MAKE_UP

_BARS = "Bars are means, whiskers their 95% intervals over seeds, and dots the seeds."
_MEASURES = {
    "previous_minority_score": "Reference's score, minority",
    "majority_score": "Reference's score, majority",
    "minority_recall": "Recall of shuffled rows",
    "minority_precision": "Precision",
    "minority_share": "Size of the minority",
}
_KINDS = {"typical": "0.75", "shuffled": "#d1495b"}


def methods(view: View) -> Plot:
    data, panels = inference.seed_scores(view.winners), inference.by_method(view.results.cells)
    names = panels.method[data.cell_id].unique()
    if len(names) < 2:
        raise view.nothing("Comparing methods needs finished trials of two or more algorithms.")

    def draw(plot: Plot) -> Figure:
        width = max(2.3, len(names) * (0.3 + 0.16 * data.optimizer.nunique()))
        legend = _optimizer_patches(view, data)
        sheet = _sheet(view, plot, panels, size=(width, 1.8), legend=legend)
        for panel in sheet:
            _bars(panel.axes[0], panel.rows, "method", sheet.looks, panel.ood)
        return sheet.figure

    return Plot("OOD score by method", data, [*view.notes(), _BARS], draw)


def dynamics(view: View) -> Plot:
    data = inference.rounds(view.results, view.winners)
    if data.empty:
        raise view.nothing('This needs a finished trial of "eiil", "reiil" or "rei-werm".')
    panels = inference.by_method(view.results.cells)
    shown = inference.distinct_rounds(data, panels)
    measures = [measure for measure in _MEASURES if measure in data]
    styles = looks(shown.series.unique().tolist())

    def draw(plot: Plot) -> Figure:
        legend = {name: Line2D([], [], **_line(look)) for name, look in styles.items()}
        parts = [_MEASURES[measure] for measure in measures]
        drawn = replace(plot, data=shown)
        sheet = _sheet(view, drawn, panels, size=(1.5, 1.3), parts=parts, legend=legend)
        for panel in sheet:
            for axes, measure in zip(panel.axes, measures, strict=True):
                for series, rows in panel.rows.groupby("series", sort=False):
                    seeds = rows.pivot(index="round", columns="seed", values=measure)
                    axes.plot(seeds, color=styles[series].colour, alpha=0.3, linewidth=0.6)
                    axes.plot(seeds.mean(axis=1), **_line(styles[series]), clip_on=False)
                _label_rounds(axes, measure, panel.rows, panel.id.percent)
        return sheet.figure

    notes = [
        *view.notes(),
        "Thick: the mean over seeds. From round 2, the minority that the reference is scored on "
        "is the previous round's, which it has not trained on. Recall and precision say how well "
        "the new minority matches the rows marked as shuffled. A method whose rounds repeat "
        "another's is drawn once.",
    ]
    return Plot("Environment inference by round", data, notes, draw)


def regrouping(view: View) -> Plot:
    panels = inference.regrouped(view.results.cells)
    scores = inference.seed_scores(view.winners).join(panels.grouping, on="cell_id", how="inner")
    if scores.grouping.nunique() < 2:
        raise view.nothing(
            'This needs finished trials on "cbmnist" that differ only by grouping = "A" and "B".'
        )
    data = inference.with_make_up(view.results, scores.sort_values("grouping", kind="stable"))

    def draw(plot: Plot) -> Figure:
        legend = {f"{kind} images": Patch(color=colour) for kind, colour in _KINDS.items()}
        parts = ["Grouping A", "Grouping B", "Test result"]
        sheet = _sheet(
            view,
            plot,
            panels.drop(columns="grouping"),
            size=(1.9, 1.8),
            parts=parts,
            legend=legend | _optimizer_patches(view, data),
        )
        for panel in sheet:
            for axes, grouping in zip(panel.axes, "AB", strict=False):
                _make_up(axes, panel.rows[panel.rows.grouping == grouping][MAKE_UP].mean())
                axes.set_ylim(0, 1.12 * panel.rows[MAKE_UP].max(axis=None))
            _bars(panel.axes[2], panel.rows, "grouping", sheet.looks, panel.ood)
            panel.axes[2].set_xlabel("Grouping")
        return sheet.figure

    notes = [*view.notes(), f"Both groupings hold the same images. {_BARS}"]
    return Plot("The same images, grouped in two ways", data, notes, draw)


def _sheet(view: View, plot: Plot, panels: pd.DataFrame, **layout: Any) -> Sheet:
    """Return a sheet on which each cell has the labels that `panels` gives it."""
    cells = view.results.cells.loc[panels.index].assign(**panels.to_dict("series"))
    data = plot.data.drop(columns=panels.columns, errors="ignore").join(panels, on="cell_id")
    relabelled = replace(view, results=replace(view.results, cells=cells))
    return Sheet(relabelled, replace(plot, data=data), **layout)


def _optimizer_patches(view: View, data: pd.DataFrame) -> dict[str, Patch]:
    styles, present = looks(view.results.optimizers), data.optimizer.unique()
    return {name: Patch(**styles[name].fill()) for name in present if len(present) > 1}


def _line(look: Look) -> dict[str, Any]:
    return {"color": look.colour, "linestyle": look.dash, "marker": look.marker, "markersize": 2.5}


def _bars(
    axes: Axes, rows: pd.DataFrame, by: str, styles: Mapping[str, Look], scale: Scale
) -> None:
    """Draw a bar for each value of `by` and each optimizer, from rows of `seed_scores`."""
    names, optimizers = rows[by].unique().tolist(), rows.optimizer.unique().tolist()
    width, alone = 0.7 / len(optimizers), len(optimizers) == 1
    for (name, optimizer), seeds in rows.groupby([by, "optimizer"], sort=False):
        x = names.index(name) - 0.35 + width * (optimizers.index(optimizer) + 0.5)
        mean, high = seeds.ood_mean.iloc[0], seeds.ood_high.iloc[0]
        axes.bar(x, mean, width, **styles[optimizer].fill(hatched=not alone))
        if len(seeds) > 1:
            axes.errorbar(x, mean, high - mean, color=INK, linewidth=0.8, capsize=2)
            axes.plot(np.full(len(seeds), x + width / 4), seeds.ood_score, ".", color=INK, ms=2.5)
        if alone:
            top = np.nanmax([min(high, 1) if scale.percent else high, seeds.ood_score.max()])
            text = f"{100 * mean:.1f}" if scale.percent else f"{mean:.3g}"
            axes.annotate(text, (x, top), (0, 2), textcoords="offset points", ha="center", size=7)
    slanted: dict[str, Any] = {"rotation": 25, "ha": "right"} if max(map(len, names)) > 9 else {}
    axes.set_xticks(range(len(names)), names, **slanted)
    spare = max(0, 3 - len(names)) / 2 + 0.6
    axes.set_xlim(-spare, len(names) - 1 + spare)
    axes.set_ylim(0, 1.05 if scale.percent else 1.08 * axes.get_ylim()[1])
    axes.grid(visible=False, axis="x")
    label_scores(axes.yaxis, "OOD", scale)


def _label_rounds(axes: Axes, measure: str, rows: pd.DataFrame, accuracy: bool) -> None:
    axes.set_xlabel("Round")
    axes.set_xlim(0.5, rows["round"].max() + 0.5)
    axes.xaxis.set_major_locator(MaxNLocator(6, integer=True, min_n_ticks=1))
    if measure.endswith("score") and not accuracy:
        axes.set_ylabel("Error")
    else:
        axes.yaxis.set_major_formatter(PercentFormatter(1))
    whole = measure in ("minority_recall", "minority_precision")
    whole |= measure == "majority_score" and accuracy
    axes.set_ylim(0, 1.04 if whole else max(0.01, 1.1 * rows[measure].fillna(0).max()))
    if rows[measure].isna().all():
        axes.text(0.5, 0.5, "not recorded", color=FAINT, ha="center", transform=axes.transAxes)


def _make_up(axes: Axes, sizes: pd.Series) -> None:
    for offset, (kind, colour) in zip((-0.19, 0.19), _KINDS.items(), strict=True):
        counts = [sizes[f"env{env}/{kind}"] for env in (0, 1)]
        bars = axes.bar([offset, 1 + offset], counts, 0.36, color=colour)
        axes.bar_label(bars, fmt="{:,.0f}", padding=1, fontsize=7)
    axes.set_xticks([0, 1], ["Environment 0", "Environment 1"])
    axes.grid(visible=False, axis="x")
