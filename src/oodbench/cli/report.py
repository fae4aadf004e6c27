"""`oodbench report`."""

import sys
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from oodbench.builtin.reports import oodbench_plots, oodbench_tables
from oodbench.cli.options import (
    Format,
    Names,
    PluginOption,
    StudyOption,
    load_plugin_files,
    study_folder,
)
from oodbench.plugin import registry
from oodbench.report.catalog import find
from oodbench.util.errors import UserError, suggest

if TYPE_CHECKING:
    from oodbench.report.view import View

app = typer.Typer()

_CHECKS = ("soundness", "early-stopping")
_RULES = ("id", "last", "leave-one-out", "oracle", "test-max")
_SUFFIXES = {".csv": "csv", ".json": "json", ".md": "markdown", ".tex": "latex", ".txt": "text"}


def _option(metavar: str, help: str, names: Iterable[str] = ()) -> Any:
    return typer.Option(
        metavar=metavar, help=help, show_default=False, autocompletion=lambda: list(names)
    )


def _one_of(names: Iterable[str]) -> Any:
    return _option("NAME", f"{', '.join(names)}, or a plugin's.", names)


# A callback with an argument, not subcommands, so that the checks share every option.
@app.callback(
    invoke_without_command=True,
    subcommand_metavar="",
    context_settings={"allow_interspersed_args": True},
)
def report(
    check: Annotated[
        str | None,
        typer.Argument(
            metavar="CHECK",
            help="soundness or early-stopping.",
            autocompletion=lambda: list(_CHECKS),
        ),
    ] = None,
    study: StudyOption = None,
    table: Annotated[list[str] | None, _one_of(oodbench_tables())] = None,
    plot: Annotated[list[str] | None, _one_of(oodbench_plots())] = None,
    select: Annotated[
        str | None,
        _option("RULE", f"{', '.join(_RULES)}. Default: the spec's, or id.", _RULES),
    ] = None,
    metric: Annotated[
        str | None, _option("NAME", "Show this metric of the same checkpoints, such as macro_f1.")
    ] = None,
    format: Annotated[Format | None, typer.Option(help="How to write tables.")] = None,
    out: Annotated[
        Path | None,
        _option("PATH", "A folder, or a file: .png, .pdf, .svg, .html, .csv, .json, .md, .tex."),
    ] = None,
    dataset: Names = None,
    test_domain: Names = None,
    model: Names = None,
    algorithm: Names = None,
    optimizer: Names = None,
    strict: Annotated[
        bool, typer.Option("--strict", help="Exit 1 if a soundness check fails.")
    ] = False,
    filtered: Annotated[
        bool, typer.Option("--filtered", help="Leave out trials with ID accuracy <= 1/classes.")
    ] = False,
    threshold: Annotated[float | None, _option("X", "Filter at this ID accuracy instead.")] = None,
    between: Annotated[
        str | None, _option("KEY", "The contenders: algorithm, optimizer, model or a grid's key.")
    ] = None,
    baseline: Annotated[
        str | None, _option("NAME", "The contender that others are set against, also in fits.")
    ] = None,
    top: Annotated[int, _option("K", "curves: trials per optimizer. Default: 14.")] = 14,
    rank: Annotated[str | None, _option("SCORE", "curves: rank by train, id or ood.")] = None,
    setting: Annotated[str | None, _option("KEY", "histograms: default optimizer.lr.")] = None,
    page: Annotated[int, _option("N", "Which page of a plot with many panels.")] = 1,
    files: PluginOption = None,
) -> None:
    """Show a study's results: bare, the answer, each cell's result and report.html."""
    import pandas as pd

    from oodbench.report.view import Options, View

    load_plugin_files(files)
    tables, plots = list(table or ()), list(plot or ())
    if check is not None:
        kinds = [kind for kind in ("table", "plot") if check in registry.names(kind)]
        if check not in _CHECKS:
            way = f"Did you mean --{kinds[0]} {check}?" if kinds else suggest(check, _CHECKS)
            raise UserError(f'There is no report "{check}". {way}')
        tables.insert(0, check)
        plots += [check] * ("plot" in kinds)
    for kind, names in (("table", tables), ("plot", plots)):
        for name in names:
            find(kind, name)
    options = Options(
        select=select,
        metric=metric,
        dataset=dataset or (),
        test_domain=test_domain or (),
        model=model or (),
        algorithm=algorithm or (),
        optimizer=optimizer or (),
        filtered=filtered,
        threshold=threshold,
        between=between,
        baseline=baseline,
        top=top,
        rank=rank,
        setting=setting,
        page=page,
    )
    # A report makes thousands of small frames, for which Arrow's strings are the slower.
    with pd.option_context("mode.string_storage", "python"):
        view = View.load(study_folder(study), options)
        _deliver(view, tables, plots, format, out)
        if strict:
            _enforce(view)


def _deliver(
    view: "View", tables: list[str], plots: list[str], format: str | None, out: Path | None
) -> None:
    """Send each result to `out` if that is a file of its kind, and else to its usual place."""
    file = out if out and out.suffix and not out.is_dir() else None
    folder = out if out and not file else view.results.folder / "report"
    suffix = file.suffix.lower() if file else ""
    bare = not tables and not plots
    page = bare and (suffix == ".html" or (not file and format in (None, "text")))
    if bare:  # a file, or a format for programs, holds one table
        one = not page and (file or format in ("csv", "json"))
        tables = ["best"] if one else ["ranking", "best"]
    to_table = bool(tables) and not page and file and (suffix in _SUFFIXES or not plots)
    if file and len(tables if to_table else plots) > 1:
        raise UserError(f"--out {out} is one file, for several results. Name a folder instead.")
    if to_table and suffix not in _SUFFIXES and format is None:
        raise UserError(
            f"--out {out}: a table's file ends in {', '.join(_SUFFIXES)}, unless --format is given."
        )
    if format in ("csv", "json") and not out and len(tables or plots) > 1:
        raise UserError(f"--format {format} holds one table. Ask for one, or name an --out folder.")
    format = format or (_SUFFIXES[suffix] if to_table else "text")

    for number, name in enumerate(tables):
        ending = next(key for key, value in _SUFFIXES.items() if value == format)
        in_folder = folder / f"{name}-table{ending}" if out and not file and not page else None
        if number and not in_folder:
            print()
        _table(view, name, format, file if to_table else in_folder)
    for name in plots:
        path = file if file and not to_table else folder / f"{name}.png"
        _plot(view, name, path, None if tables else format)
    if page:
        path = file or folder / "report.html"
        if sys.stderr.isatty():
            print("\nBuilding the page ...", file=sys.stderr)
        from oodbench.report.page import write_page

        write_page(view, path)
        print(f"Wrote {path}", file=sys.stderr)


def _table(view: "View", name: str, format: str, path: Path | None) -> None:
    from oodbench.report.formats import DATA_FORMATS
    from oodbench.report.tables import make_table

    table = make_table(view, name)
    if path is None:
        print(table.write(format), flush=True)
    else:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(table.write(format) + "\n", "utf-8")
        print(f"Wrote {path}", file=sys.stderr)
    if format in DATA_FORMATS:
        print(*table.notes, sep="\n", file=sys.stderr)


def _plot(view: "View", name: str, path: Path, format: str | None) -> None:
    """Save a plot. Unless a table holds stdout, print its path there, or in `format` its data."""
    from oodbench.report.files import plot_data, save_plot
    from oodbench.report.formats import render
    from oodbench.report.plots import make_plot

    plot = make_plot(view, name)
    paths = save_plot(view, plot, path)
    print(*plot.notes, *plot.remarks, sep="\n", file=sys.stderr)
    print(
        *(f"Wrote {p}" for p in paths),
        sep="\n",
        file=sys.stdout if format == "text" else sys.stderr,
    )
    if format not in (None, "text"):
        print(render(plot_data(view, plot), str(format), plot.title, plot.notes))


def _enforce(view: "View") -> None:
    from oodbench.analysis.soundness import soundness

    verdicts = soundness(view.as_scored)
    if failed := verdicts.check[verdicts.verdict == "fail"].tolist():
        sys.exit(f"Soundness checks failed: {', '.join(failed)}.")
