"""The command line. Heavy imports stay inside command bodies, so that `--help` is instant."""

import gc
import io
import sys
from typing import Annotated

import typer

from oodbench import __version__
from oodbench.cli import (
    check,
    data,
    doctor,
    export,
    imports,
    init,
    merge,
    plan,
    plugins,
    report,
    run,
    sql,
    status,
)
from oodbench.util.errors import UserError

app = typer.Typer(
    help="With equal tuning effort, which training choice generalises best under shift?",
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for module in (init, run, plan, status, sql, export, merge, plugins, check, doctor):
    app.add_typer(module.app)
app.add_typer(report.app, name="report")
app.add_typer(imports.app, name="import")
app.add_typer(data.app, name="data")


def _print_version(asked: bool) -> None:
    if asked:
        print(f"oodbench {__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool,
        typer.Option("--version", help="Show the version.", callback=_print_version, is_eager=True),
    ] = False,
) -> None:
    pass


def main() -> None:
    """Run a command. A user's mistake, or what the system refuses, ends in one message."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a terminal may lack Δ or ±
    # Full collections would walk torch's million objects again and again as they are imported.
    gc.set_threshold(*gc.get_threshold()[:2], 200)
    try:
        app(prog_name="oodbench")
    except (UserError, OSError) as error:
        sys.exit(f"error: {error}")
    except MemoryError:
        sys.exit(
            "error: There is not enough memory for this. Close other programs, give it less at a "
            "time, or use a larger machine."
        )
    finally:
        gc.freeze()  # and again at exit
