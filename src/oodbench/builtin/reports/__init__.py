"""The built-in tables and plots, in the order in which the page shows them."""

from oodbench.api import hookimpl


@hookimpl
def oodbench_tables() -> dict[str, str]:
    return {
        "ranking": "oodbench.report.tables.verdict:ranking",
        "domains": "oodbench.report.tables.paper:domains",
        "best": "oodbench.report.tables.results:best",
        "compare": "oodbench.report.tables.verdict:compare",
        "classes": "oodbench.report.tables.winner:classes",
        "groups": "oodbench.report.tables.winner:groups",
        "rules": "oodbench.report.tables.results:rules",
        "params": "oodbench.report.tables.results:params",
        "domainbed": "oodbench.report.tables.results:domainbed",
        "published": "oodbench.report.tables.published:published",
        "sem": "oodbench.builtin.reports.sem.table:sem",
        "fits": "oodbench.report.tables.shape:fits",
        "matched": "oodbench.report.tables.matched:matched",
        "returns": "oodbench.report.tables.shape:returns",
        "early-stopping": "oodbench.report.tables.checks:early_stopping",
        "notes": "oodbench.report.tables.checks:notes",
        "soundness": "oodbench.report.tables.checks:soundness",
    }


@hookimpl
def oodbench_plots() -> dict[str, str]:
    return {
        "ranking": "oodbench.report.plots.ranking:ranking",
        "probit": "oodbench.report.plots.points:probit",
        "scatter": "oodbench.report.plots.points:scatter",
        "bins": "oodbench.report.plots.spread:bins",
        "box": "oodbench.report.plots.spread:box",
        "budget": "oodbench.report.plots.progress:budget",
        "curves": "oodbench.report.plots.progress:curves",
        "histograms": "oodbench.report.plots.spread:histograms",
        "early-stopping": "oodbench.report.plots.progress:early_stopping",
        "methods": "oodbench.builtin.reports.inference.plots:methods",
        "ei-dynamics": "oodbench.builtin.reports.inference.plots:dynamics",
        "regrouping": "oodbench.builtin.reports.inference.plots:regrouping",
    }
