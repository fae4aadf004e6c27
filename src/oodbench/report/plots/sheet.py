"""The page that a plot is drawn on: a title, a legend, a grid of panels and a caption.

It is laid out in inches, as matplotlib's automatic layout would triple the time to draw.
"""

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
from oodbench.util.errors import UserError

MAX_PANELS, MAX_AXES = 12, 20  # on one page
_LEFT, _RIGHT, _ABOVE, _BELOW = 0.58, 0.16, 0.1, 0.5
_LINE = 0.135


class Panel(NamedTuple):
    labels: dict[str, Any]
    rows: pd.DataFrame  # of the plot's data
    axes: list[Axes]
    accuracy: bool  # or else its scores are errors


class Sheet:
    """Iterate over it for the panels of the chosen page, each with one axes per part.

    `size` is that of one axes, `across` the most in a row, and `margin` spare room on the right.
    """

    def __init__(
        self,
        view: View,
        plot: Plot,
        size: tuple[float, float],
        parts: Sequence[str] = ("",),
        legend: Mapping[str, Artist] | None = None,
        across: int | None = None,
        margin: float = 0,
    ) -> None:
        self.view, self.parts = view, parts
        self.looks = looks(view.results.optimizers)
        panels = list(groups(plot.data, PANEL))
        per_page = min(MAX_PANELS, max(1, MAX_AXES // len(parts)))
        pages, page = math.ceil(len(panels) / per_page), view.options.page
        if page > pages:
            raise UserError(f"There is no --page {page}: this plot has {pages}.")
        self.panels = panels[(page - 1) * per_page : page * per_page]
        if pages > 1:
            plot.remarks.append(
                f"Page {page} of {pages}: {len(self.panels)} of {len(panels)} panels. "
                "Choose others with --page, --dataset or --algorithm."
            )

        names = telling(plot.data.assign(optimizer=""), PANEL)
        shared = describe(panels[0][0], [label for label in PANEL if label not in names])
        self.titles = [
            textwrap.wrap(describe(labels, names), int(13.5 * size[0] * min(len(parts), 2)))
            for labels, _ in self.panels
        ]
        cells = len(self.panels) * len(parts)
        if len(parts) > 1:
            self.columns = min(len(parts), across or 6)
        else:
            self.columns = min(cells, across or (2 if cells == 4 else 3))
        self.rows_each = math.ceil(len(parts) / self.columns)
        rows = (
            math.ceil(cells / self.columns)
            if len(parts) == 1
            else len(self.panels) * self.rows_each
        )
        scale = 1.35 if cells == 1 else 1
        self.size = (scale * size[0], scale * size[1])
        self.part_height = _LINE * 1.2 * any(parts)
        self.above = _ABOVE + _LINE * 1.1 * max(map(len, self.titles)) + self.part_height
        self.pitch = (_LEFT + self.size[0] + _RIGHT, self.above + self.size[1] + _BELOW)

        width = self.columns * self.pitch[0] + margin
        title = textwrap.wrap(
            f"{plot.title}: {shared}" if shared else plot.title,
            int(12.5 * width) - 4,
            break_on_hyphens=False,
        )
        caption = textwrap.wrap(" ".join([*plot.notes, *plot.remarks]), int(19.5 * (width - 0.2)))
        legend = legend or {}
        widths = [0.43 + 0.066 * len(name) for name in legend]
        in_a_row = len(legend) if sum(widths) < width else int(width / max(widths))
        legend_rows = math.ceil(len(legend) / max(1, in_a_row))
        self.top = 0.12 + 0.17 * len(title) + 0.19 * legend_rows
        self.height = self.top + rows * self.pitch[1] + 0.115 * len(caption) + 0.12
        self.figure = Figure((width, self.height))
        self.write(0.1, 0.08, title, fontsize=9.5, fontweight="bold")
        self.write(0.1, self.top + rows * self.pitch[1] + 0.03, caption, fontsize=6.5, color="0.35")
        if legend:
            self.figure.legend(
                list(legend.values()),
                list(legend),
                loc="upper left",
                ncols=math.ceil(len(legend) / legend_rows),
                bbox_to_anchor=(0.1, self.height - 0.13 - 0.17 * len(title)),
                bbox_transform=self.figure.dpi_scale_trans,
                borderaxespad=0,
                borderpad=0,
                columnspacing=1.3,
                handletextpad=0.5,
            )

    def __iter__(self) -> Iterator[Panel]:
        accuracy = self.view.results.cells.groupby(PANEL).higher_is_better.all()
        for i, ((labels, rows), title) in enumerate(zip(self.panels, self.titles, strict=True)):
            first = i if len(self.parts) == 1 else i * self.rows_each * self.columns
            axes = []
            for j, part in enumerate(self.parts):
                row, column = divmod(first + j, self.columns)
                left, top = column * self.pitch[0] + _LEFT, self.top + row * self.pitch[1]
                axes.append(self.add_axes(left, top + self.above, *self.size))
                axes[-1].set_title(part, fontsize=8, pad=3, color="0.3")
                if j == 0:
                    self.write(left, top + _ABOVE - 0.04, title, fontsize=8, fontweight="bold")
            yield Panel(labels, rows, axes, accuracy[tuple(labels.values())])

    def add_axes(self, left: float, top: float, width: float, height: float) -> Axes:
        """Add axes at a place given in inches from the top left corner."""
        x, y = self.figure.get_size_inches()
        axes = self.figure.add_axes((left / x, 1 - (top + height) / y, width / x, height / y))
        axes.xaxis.set_label_coords(0.5, -0.22 / height)
        axes.yaxis.set_label_coords(-0.38 / width, 0.5)
        for axis in (axes.xaxis, axes.yaxis):
            axis.set_major_locator(MaxNLocator(7, steps=[1, 2, 5, 10]))
        return axes

    def write(self, left: float, top: float, lines: Sequence[str], **style: Any) -> None:
        where = self.figure.dpi_scale_trans
        style.setdefault("color", INK)
        self.figure.text(
            left, self.height - top, "\n".join(lines), va="top", transform=where, **style
        )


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


def label_scores(axis: Axis, name: str, accuracy: bool, unit: str = "%") -> None:
    """Label an axis of scores: accuracies in percent, errors as they are."""
    scale = 100 if accuracy else 1
    axis.set_major_formatter(
        FuncFormatter(lambda value, _: f"{scale * value:z.4g}".replace("-", "−"))
    )
    axis.set_label_text(f"{name} accuracy ({unit})" if accuracy else f"{name} error")


def dots(count: int) -> dict[str, Any]:
    """Return the marker size and opacity that keep `count` points readable."""
    return {
        "markersize": min(4.5, max(1.8, 16 / count**0.27)),
        "alpha": 0.8 if count < 300 else 0.55,
        "markeredgewidth": 0,
        "linestyle": "",
        "rasterized": count > 2000,
    }
