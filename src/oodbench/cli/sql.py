"""`oodbench sql`."""

from typing import Annotated

import typer

from oodbench.cli.options import Format, FormatOption, StudyOption, study_folder

app = typer.Typer()


@app.command()
def sql(
    query: Annotated[str, typer.Argument(help="DuckDB SQL on trials, checkpoints, metrics, ...")],
    study: StudyOption = None,
    format: FormatOption = Format.TEXT,
) -> None:
    """Run a read-only SQL query on a study's results."""
    from oodbench.report.formats import render
    from oodbench.store.sql import run_sql

    print(render(run_sql(study_folder(study), query), format))
