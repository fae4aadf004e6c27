"""Plots: a figure, and the data behind it."""

import io
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import matplotlib
import pandas as pd
from matplotlib.figure import Figure

from oodbench.report.catalog import find
from oodbench.report.plots.style import STYLE
from oodbench.report.view import View

IMAGE_FORMATS = ("png", "pdf", "svg")


@dataclass(frozen=True)
class Plot:
    title: str
    data: pd.DataFrame  # of every panel, whichever page is drawn
    notes: Sequence[str]
    draw: Callable[["Plot"], Figure]
    rule: str = ""  # if it is not the view's
    remarks: list[str] = field(default_factory=list)  # what drawing it has added to the notes

    @cached_property
    def figure(self) -> Figure:
        with matplotlib.rc_context(STYLE):
            return self.draw(self)

    def image(self, format: str, dpi: int = 200) -> bytes:
        # Ticks are made only now, so the style must hold here too.
        with matplotlib.rc_context(STYLE), io.BytesIO() as out:
            extra = {"pil_kwargs": {"compress_level": 3}} if format == "png" else {}
            # Laid out once and then left alone, or saving would draw everything twice.
            if engine := self.figure.get_layout_engine():
                engine.execute(self.figure)
                self.figure.set_layout_engine(None)
            self.figure.savefig(out, format=format, dpi=dpi, **extra)  # type: ignore[arg-type]
            return out.getvalue()


def make_plot(view: View, name: str) -> Plot:
    return find("plot", name)(view)
