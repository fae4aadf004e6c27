"""report.html: the whole report as one file that opens offline."""

import base64
import json
from collections.abc import Callable, Iterable
from functools import cache
from pathlib import Path
from typing import Any, TypeVar

import jinja2
from markupsafe import Markup
from plotly.offline import get_plotlyjs

from oodbench import __version__
from oodbench.analysis.labels import count
from oodbench.analysis.selection import above_chance
from oodbench.plugin import registry
from oodbench.report.formats import printed
from oodbench.report.page import trials
from oodbench.report.page.bars import ranking_bars
from oodbench.report.page.choices import controls, scenes
from oodbench.report.page.terms import terms_in
from oodbench.report.plots import make_plot
from oodbench.report.tables import make_table
from oodbench.report.tables.verdict import answer, question
from oodbench.report.view import NothingToShowError, View
from oodbench.store import reading
from oodbench.util.files import replacing

IN_EVERY_SCENE = ("ranking", "domains", "best")
_MEDIA = {"svg": "image/svg+xml", "pdf": "application/pdf"}

T = TypeVar("T")


def write_page(view: View, path: Path) -> None:
    """Write the answer, then every table and plot that the study has the material for."""
    absent: dict[str, str] = {}

    def each(names: Iterable[str], make: Callable[[View, str], T]) -> dict[str, T]:
        made = {}
        for name in names:
            try:
                made[name] = make(view, name)
            except NothingToShowError as reason:
                absent[name] = str(reason).splitlines()[0]
        return made

    tables = each((n for n in registry.names("table") if n not in IN_EVERY_SCENE), make_table)
    soundness = tables.pop("soundness")
    held: dict[str, Any] = {"scenes": {}, "points": {"[]": trials.points(view)}}
    with reading(view.results.folder):
        offered = controls(view)
        for choice, scene in scenes(view, offered):
            key = json.dumps(choice, separators=(",", ":"), ensure_ascii=False)
            held["scenes"][key] = _scene(scene)
            if all(option in ("select", "metric") for option, _ in choice):
                held["points"][key] = trials.points(scene)
    held |= {"trials": trials.listing(view.results), "command": view.arguments()}
    text = (
        _templates()
        .get_template("page.html")
        .render(
            view=view,
            version=__version__,
            controls=offered,
            scene=_scene(view),
            tables=tables,
            plots=each(registry.names("plot"), _pictures),
            soundness=soundness,
            failed=soundness.data.check[soundness.data.verdict == "fail"].tolist(),
            running=(view.results.trials.status == "running").sum(),
            hidden=_hidden(view),
            absent=absent,
            held=trials.packed(json.dumps(held).encode()),
            curves=trials.curves(view.results),
            plotly=Markup(get_plotlyjs()),
        )
    )
    with replacing(path) as draft:
        draft.write_text(text, "utf-8")


@cache
def _templates() -> jinja2.Environment:
    loader = jinja2.PackageLoader(__package__, ".")
    found = jinja2.Environment(loader=loader, autoescape=True, undefined=jinja2.StrictUndefined)
    found.globals |= {"printed": printed, "terms_in": terms_in, "data_url": _data_url}
    return found


def _scene(view: View) -> dict[str, Markup]:
    """Return the parts of the page that follow its controls, by the id of their place."""
    parts: Any = _templates().get_template("parts.html").module
    tables = {name: make_table(view, name) for name in IN_EVERY_SCENE}
    return {
        "verdict": parts.verdict(view, question(view), answer(view)),
        "bars": parts.bars(list(ranking_bars(view))),
        "scene": parts.tables(view, tables),
    }


def _pictures(view: View, name: str) -> dict[str, Any]:
    plot = make_plot(view, name)
    images = {kind: _data_url(plot.image(kind, 130), media) for kind, media in _MEDIA.items()}
    return {"title": plot.title, "width": round(plot.figure.get_figwidth() * 110), **images}


def _data_url(content: bytes | str, media: str = "text/plain;charset=utf-8") -> str:
    data = content.encode() if isinstance(content, str) else content
    return f"data:{media};base64,{base64.b64encode(data).decode()}"


def _hidden(view: View) -> str:
    """Count the trials that `--filtered` or `--threshold` keeps out of fits and plots."""
    if not view.filtering:
        return ""
    points = view.points.dropna(subset=["id_score", "ood_score"])
    return count(len(points) - len(above_chance(points, view.options.threshold)), "trial")
