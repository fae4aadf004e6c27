"""`oodbench merge`."""

from pathlib import Path
from typing import Annotated

import typer

app = typer.Typer()


@app.command()
def merge(
    studies: Annotated[
        list[Path], typer.Argument(metavar="STUDY...", help="They stay as they are.")
    ],
    out: Annotated[Path, typer.Option(metavar="DIR", help="The new study's folder.")],
    accept_edits: Annotated[
        bool, typer.Option("--accept-edits", help="Join trials although their code differs.")
    ] = False,
) -> None:
    """Join studies, such as those of several machines, into a new one."""
    from oodbench.store import find_study
    from oodbench.store.merging import merge as merge_studies

    count = merge_studies([find_study(study) for study in studies], out, accept_edits)
    print(f"{out}: {count} trials from {len(studies)} studies.")
