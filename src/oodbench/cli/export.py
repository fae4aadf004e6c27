"""`oodbench export`."""

import json
import shlex
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from oodbench.cli.options import (
    DataOption,
    Names,
    PluginOption,
    StudyOption,
    data_folder,
    load_plugin_files,
    study_folder,
)
from oodbench.util.errors import UserError

if TYPE_CHECKING:
    import pandas as pd

    from oodbench.report.view import Options

app = typer.Typer()


@app.command()
def export(
    trial: Annotated[
        str,
        typer.Argument(help='A trial\'s id, or the start of it; or "best", by validation score.'),
    ],
    study: StudyOption = None,
    out: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="Where to write. Default: export/TRIAL in the study."),
    ] = None,
    data: DataOption = None,
    files: PluginOption = None,
    moved: Annotated[
        list[str] | None,
        typer.Option(metavar="OLD=NEW", help="A folder that the spec named has moved."),
    ] = None,
    dataset: Names = None,
    test_domain: Names = None,
    algorithm: Names = None,
    optimizer: Names = None,
) -> None:
    """Write a trial's model for plain PyTorch, its weights, and a spec that reruns it alone."""
    from oodbench.export.trial import PROGRAM, export_trial, find_trial, relocated
    from oodbench.report.view import Options

    load_plugin_files(files)
    folder = study_folder(study)
    among = Options(
        select="id",
        dataset=dataset or (),
        test_domain=test_domain or (),
        algorithm=algorithm or (),
        optimizer=optimizer or (),
    )
    if trial == "best":
        trial = _best(folder, among)
    elif any(among.filters.values()):
        raise UserError('Filters choose among trials, so give "best" in place of an id.')
    found = relocated(find_trial(folder, trial), moved or ())
    spec, *kept = export_trial(folder, found, out or folder / "export" / found.trial_id)
    print(spec, *kept, sep="\n", flush=True)
    advice = "To rerun it"
    if any(file.suffix == ".safetensors" for file in kept):
        try:
            print(*_portable(found, data_folder(data), spec.parent), sep="\n")
        except UserError as error:
            print(f"warning: there is no {PROGRAM}. {error}", file=sys.stderr)
            needed = json.loads(found.plugins) if isinstance(found.plugins, str) else []
            if needed and not files:
                options = " ".join(f"--plugin {shlex.quote(file)}" for file in needed)
                print(f"  If you trust the study's plugin files, add {options}", file=sys.stderr)
            print("  If a file or folder has moved, add --moved OLD=NEW", file=sys.stderr)
    elif found.status == "done":
        advice = "The study did not keep this trial's weights. To recreate them"
    else:
        advice = f"It has no weights: its status is {found.status}. {advice}"
    print(f"{advice}: oodbench run {shlex.quote(str(spec))}", file=sys.stderr)


def _best(folder: Path, among: "Options") -> str:
    import pandas as pd

    from oodbench.analysis.labels import describe
    from oodbench.analysis.selection import overall_winner
    from oodbench.report.view import View

    winner = overall_winner(View.load(folder, among).winners)
    print(
        f"Best by validation score ({winner.val_score:.4g}): {describe(winner)}, "
        f"seed {winner.seed}, step {winner.step}",
        file=sys.stderr,
    )
    if pd.notna(winner.penalty_from) and winner.step < winner.penalty_from:
        print(f"warning: its penalty began at step {winner.penalty_from:.0f}.", file=sys.stderr)
    return winner.trial_id


def _portable(trial: "pd.Series", raw: Path, out: Path) -> list[Path]:
    from oodbench.export.portable import write_portable
    from oodbench.spec import TrialSpec

    held_out, seed = tuple(trial.held_out), int(trial.seed)
    spec = TrialSpec.from_params(json.loads(trial.params), held_out=held_out, seed=seed)
    return write_portable(spec, trial.fingerprint, raw, out)
