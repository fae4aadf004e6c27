"""Every table and plot by name. Each is a function of a `View`, imported only when it is used."""

from collections.abc import Callable
from pkgutil import resolve_name
from typing import Any

from oodbench.util.errors import UserError, suggest

# The page shows them in this order, leaving out any that raises `NothingToShowError`.
TABLES = {
    "best": "oodbench.report.tables.results:best",
    "compare": "oodbench.report.tables.comparison:compare",
    "rules": "oodbench.report.tables.results:rules",
    "params": "oodbench.report.tables.results:params",
    "domainbed": "oodbench.report.tables.results:domainbed",
    "sem": "oodbench.report.tables.sem:sem",
    "fits": "oodbench.report.tables.shape:fits",
    "returns": "oodbench.report.tables.shape:returns",
    "early-stopping": "oodbench.report.tables.checks:early_stopping",
    "soundness": "oodbench.report.tables.checks:soundness",
}
PLOTS = {
    "probit": "oodbench.report.plots.points:probit",
    "scatter": "oodbench.report.plots.points:scatter",
    "bins": "oodbench.report.plots.spread:bins",
    "box": "oodbench.report.plots.spread:box",
    "budget": "oodbench.report.plots.progress:budget",
    "curves": "oodbench.report.plots.progress:curves",
    "histograms": "oodbench.report.plots.spread:histograms",
    "early-stopping": "oodbench.report.plots.progress:early_stopping",
    "methods": "oodbench.report.plots.inference:methods",
    "ei-dynamics": "oodbench.report.plots.inference:dynamics",
    "regrouping": "oodbench.report.plots.inference:regrouping",
}


def find(kind: str, name: str) -> Callable[..., Any]:
    """Return the function that makes the "table" or the "plot" called `name`."""
    catalog = {"table": TABLES, "plot": PLOTS}
    if name in catalog[kind]:
        return resolve_name(catalog[kind][name])
    for other, names in catalog.items():
        if name in names:
            raise UserError(f'"{name}" is a {other}, not a {kind}. Ask for it as --{other} {name}.')
    raise UserError(f'There is no {kind} "{name}". {suggest(name, catalog[kind])}')
