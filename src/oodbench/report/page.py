"""report.html: the whole report as one file that opens offline."""

import base64
import html
from collections.abc import Callable, Iterable
from importlib.resources import files
from pathlib import Path
from typing import Any, TypeVar

import jinja2
from markupsafe import Markup
from plotly.offline import get_plotlyjs

from oodbench import __version__
from oodbench.analysis.labels import PANEL, describe, groups, telling
from oodbench.plugin import registry
from oodbench.report.formats import printed
from oodbench.report.plots import make_plot
from oodbench.report.plots.style import looks
from oodbench.report.tables import make_table
from oodbench.report.tables.results import setting_texts
from oodbench.report.tables.verdict import answer
from oodbench.report.view import NothingToShowError, View
from oodbench.store.results import SHARE

_DPI = 130
_SYMBOLS = {"o": "circle", "s": "square", "D": "diamond", "P": "cross", "X": "x", "*": "star"}
_SYMBOLS |= {"^": "triangle-up", "v": "triangle-down", "<": "triangle-left", ">": "triangle-right"}

T = TypeVar("T")


def write_page(view: View, path: Path) -> None:
    """Write the finding, then every table and plot that the study has the material for."""
    absent: list[tuple[str, str]] = []

    def each(names: Iterable[str], make: Callable[[View, str], T]) -> dict[str, T]:
        made = {}
        for name in names:
            try:
                made[name] = make(view, name)
            except NothingToShowError as reason:
                absent.append((name, str(reason).splitlines()[0]))
        return made

    tables = each(registry.names("table"), make_table)
    soundness = tables.pop("soundness")
    plots = each(registry.names("plot"), _picture)
    headline, detail = answer(view), " ".join(view.notes())
    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined)
    template = environment.from_string(files(__package__).joinpath("page.html").read_text("utf-8"))
    text = template.render(
        name=view.results.name,
        version=__version__,
        headline=headline,
        detail=detail,
        rule=view.rule,
        filters={label: names for label, names in view.options.filters.items() if names},
        running=(view.results.trials.status == "running").sum(),
        tables=tables,
        printed=printed,
        plots=plots,
        panels=_panels(view) if "scatter" in plots else [],
        soundness=soundness,
        failed=soundness.data.check[soundness.data.verdict == "fail"].tolist(),
        absent=dict(absent),
        plotly=Markup(get_plotlyjs()),
    )
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text, "utf-8")


def _picture(view: View, name: str) -> dict[str, Any]:
    plot = make_plot(view, name)
    png = base64.b64encode(plot.image("png", _DPI)).decode()
    return {"title": plot.title, "png": png, "width": round(plot.figure.get_figwidth() * 105)}


def _panels(view: View) -> list[dict[str, Any]]:
    """Return the interactive plot's data. Plotly reads tags in its text, so that is escaped."""
    results, panels = view.results, []
    labels = telling(results.cells, PANEL) or ["dataset"]
    by_name = looks(results.optimizers)
    for panel, trials in groups(view.scored(), PANEL):
        accuracy, traces = bool(trials.unit.eq(SHARE).all()), []
        for optimizer, rows in trials.groupby("optimizer", sort=False):
            keys, hovers = results.varied[rows.cell_id.iloc[0]], []
            for trial, trial_id, seed, step in rows[["trial_id", "seed", "step"]].itertuples():
                settings = setting_texts({key: results.settings[trial].get(key) for key in keys})
                lines = [f"trial {trial_id}, seed {seed}, step {step}", *settings]
                hovers.append("<br>".join(html.escape(line, quote=False) for line in lines))
            look, scale = by_name[optimizer], 100 if accuracy else 1
            traces.append(
                {
                    "optimizer": optimizer,
                    "name": html.escape(optimizer, quote=False),
                    "x": [float(f"{scale * value:.6g}") for value in rows.id_score.tolist()],
                    "y": [float(f"{scale * value:.6g}") for value in rows.ood_score.tolist()],
                    "customdata": hovers,
                    "marker": {
                        "color": look.colour,
                        "symbol": _SYMBOLS.get(look.marker, "pentagon"),
                    },
                }
            )
        unit = "accuracy (%)" if accuracy else "error"
        panels.append({"name": describe(panel, labels), "unit": unit, "traces": traces})
    return panels
