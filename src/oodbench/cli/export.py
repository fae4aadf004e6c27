"""`oodbench export`."""

import shlex
import sys
from pathlib import Path
from typing import Annotated

import typer

from oodbench.cli.options import StudyOption, study_folder

app = typer.Typer()


@app.command()
def export(
    trial: Annotated[str, typer.Argument(help="A trial's id, or the start of it.")],
    study: StudyOption = None,
    out: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="Where to write. Default: export/TRIAL in the study."),
    ] = None,
) -> None:
    """Write a trial's selected weights, and a spec that reruns it alone."""
    from oodbench.store.export import export_trial, find_trial

    folder = study_folder(study)
    found = find_trial(folder, trial)
    spec, *files = export_trial(folder, found, out or folder / "export" / found.trial_id)
    print(spec, *files, sep="\n")
    rerun = f"oodbench run {shlex.quote(str(spec))}"
    if any(file.suffix == ".safetensors" for file in files):
        print(f"To rerun it: {rerun}", file=sys.stderr)
    elif found.status == "done":
        print(
            f"The study did not keep this trial's weights. To recreate them: {rerun}",
            file=sys.stderr,
        )
    else:
        print(
            f"It has no weights: its status is {found.status}. To rerun it: {rerun}",
            file=sys.stderr,
        )
