"""The page that a plot is drawn on: a title, a legend, a grid of panels and a caption."""

import math
import textwrap
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import pandas as pd
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import FuncFormatter, MaxNLocator

from oodbench.analysis.labels import PANEL, describe, groups, telling
from oodbench.report.plots import Plot
from oodbench.report.plots.style import INK, looks
from oodbench.report.view import View
from oodbench.store.results import SHARE
from oodbench.util.errors import UserError

MAX_PANELS, MAX_AXES = 12, 20  # on one page
_AROUND = 0.7  # inches of labels around one axes


class Scale(NamedTuple):
    """What an axis of scores shows."""

    name: str
    percent: bool


class Panel(NamedTuple):
    labels: dict[str, Any]
    rows: pd.DataFrame  # of the plot's data
    axes: list[Axes]
    id: Scale
    ood: Scale


class Sheet:
    """Iterate over it for the panels of the chosen page, each with one axes per part.

    `size` is about that of one axes, in inches, and `across` the most in a row.
    """

    def __init__(
        self,
        view: View,
        plot: Plot,
        size: tuple[float, float],
        parts: Sequence[str] = ("",),
        legend: Mapping[str, Artist] | None = None,
        across: int | None = None,
    ) -> None:
        self.view, self.parts, self.size = view, parts, size
        self.looks = looks(view.results.optimizers)
        panels = list(groups(plot.data, PANEL))
        self.panels = _page(panels, max(1, min(MAX_PANELS, MAX_AXES // len(parts))), view, plot)
        self.telling = telling(plot.data.assign(optimizer=""), PANEL)
        shared = describe(panels[0][0], [label for label in PANEL if label not in self.telling])

        if len(parts) > 1:  # each panel starts a row
            columns = min(len(parts), across or 6)
            self.stride = math.ceil(len(parts) / columns) * columns
        else:
            columns = min(len(self.panels), across or (2 if len(self.panels) == 4 else 3))
            self.stride = 1
        rows = math.ceil(len(self.panels) * self.stride / columns)
        scale = 1.35 if rows * columns == 1 else 1
        width = columns * (scale * size[0] + _AROUND) + 1.1 * bool(legend)
        title = textwrap.wrap(f"{plot.title}: {shared}" if shared else plot.title, int(12 * width))
        caption = textwrap.wrap(" ".join([*plot.notes, *plot.remarks]), int(19 * width))
        height = rows * (scale * size[1] + _AROUND) + 0.2 * len(title) + 0.12 * len(caption)

        self.figure = Figure((width, height), layout="constrained")
        left: dict[str, Any] = {"x": 0.1 / width, "ha": "left"}
        self.figure.suptitle("\n".join(title), size=9.5, weight="bold", color=INK, **left)
        self.figure.supxlabel("\n".join(caption), size=6.5, color="0.35", **left)
        if legend:
            self.figure.legend(list(legend.values()), list(legend), loc="outside right center")
        self.grid = self.figure.add_gridspec(rows, columns)

    def __iter__(self) -> Iterator[Panel]:
        results = self.view.results
        names = {f"{score}_name": results.metric_names(score) for score in ("id", "ood")}
        cells = results.cells.assign(**names).drop_duplicates(PANEL).set_index(PANEL)
        for i, (labels, rows) in enumerate(self.panels):
            axes = [self._axes(i * self.stride + j, part) for j, part in enumerate(self.parts)]
            room = int(13.5 * self.size[0] * min(len(self.parts), 2))
            if title := textwrap.fill(describe(labels, self.telling), room):
                above_parts = "\n" * any(self.parts)
                axes[0].set_title(title + above_parts, loc="left", size=8, weight="bold", color=INK)
            cell = cells.iloc[cells.index.get_indexer([tuple(labels.values())])[0]]
            scales = (
                Scale(cell.id_name, cell.id_unit == SHARE),
                Scale(cell.ood_name, cell.unit == SHARE),
            )
            yield Panel(labels, rows, axes, *scales)

    def _axes(self, place: int, title: str) -> Axes:
        axes = self.figure.add_subplot(self.grid[place])
        axes.set_title(title, loc="center", size=8, pad=3, color="0.3")
        for axis in (axes.xaxis, axes.yaxis):
            axis.set_major_locator(MaxNLocator(7, steps=[1, 2, 5, 10]))
        return axes


def _page(panels: list[Any], most: int, view: View, plot: Plot) -> list[Any]:
    pages, page = math.ceil(len(panels) / most), view.options.page
    if page > pages:
        raise UserError(f"There is no --page {page}: this plot has {pages}.")
    shown = panels[(page - 1) * most : page * most]
    if pages > 1:
        plot.remarks.append(
            f"Page {page} of {pages}: {len(shown)} of {len(panels)} panels. "
            "Choose others with --page, --dataset or --algorithm."
        )
    return shown


def optimizer_legend(view: View, data: pd.DataFrame, lines: bool = False) -> dict[str, Artist]:
    """Return a legend entry for each optimizer in `data`."""
    present = set(data.optimizer.unique())
    return {
        name: Line2D([], [], color=look.colour, linestyle=look.dash)
        if lines
        else Line2D([], [], color=look.colour, marker=look.marker, markersize=5, linestyle="")
        for name, look in looks(view.results.optimizers).items()
        if name and name in present
    }


def label_scores(axis: Axis, name: str, scale: Scale, unit: str = "%") -> None:
    """Label an axis of scores: shares in percent, others as they are."""
    factor = 100 if scale.percent else 1
    axis.set_major_formatter(
        FuncFormatter(lambda value, _: f"{factor * value:z.4g}".replace("-", "−"))
    )
    axis.set_label_text(f"{name} {scale.name}" + f" ({unit})" * scale.percent)


def dots(count: int) -> dict[str, Any]:
    """Return the marker size and opacity that keep `count` points readable."""
    return {
        "markersize": min(4.5, max(1.8, 16 / count**0.27)),
        "alpha": 0.8 if count < 300 else 0.55,
        "markeredgewidth": 0,
        "linestyle": "",
        "rasterized": count > 2000,
    }
