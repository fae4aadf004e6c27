"""`oodbench export` and `oodbench predict`: a trial's model, outside its study."""

import shlex
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, TextIO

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
from oodbench.util.files import replacing

if TYPE_CHECKING:
    from oodbench.export.trial import StoredTrial
    from oodbench.report.view import Options

app = typer.Typer()

TrialArgument = Annotated[
    str, typer.Argument(help='A trial\'s id, or the start of it; or "best", by validation score.')
]
MovedOption = Annotated[
    list[str] | None,
    typer.Option(metavar="OLD=NEW", help="A folder that the spec named has moved."),
]


@app.command()
def export(
    trial: TrialArgument,
    study: StudyOption = None,
    out: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="Where to write. Default: export/TRIAL in the study."),
    ] = None,
    data: DataOption = None,
    files: PluginOption = None,
    moved: MovedOption = None,
    dataset: Names = None,
    test_domain: Names = None,
    algorithm: Names = None,
    optimizer: Names = None,
) -> None:
    """Write a trial's model for plain PyTorch, its weights, and a spec that reruns it alone."""
    load_plugin_files(files)
    found = _find(trial, study, dataset, test_domain, algorithm, optimizer).moved(moved or ())

    from oodbench.export.folder import write_model, write_spec

    out = out or found.study / "export" / found.id
    spec, *tables = write_spec(found, out)
    print(spec, *tables, sep="\n", flush=True)
    rerun = f"To rerun it: oodbench run {shlex.quote(str(spec))}"
    try:
        if not (outcome := found.why_no_weights()):
            written, replayed = write_model(found, data_folder(data), out)
            print(*written, sep="\n", flush=True)
            outcome = str(replayed)
    except UserError as error:
        raise UserError(f"{error}\n  {rerun}") from None
    print(outcome, rerun, sep="\n", file=sys.stderr)


@app.command()
def predict(
    trial: TrialArgument,
    path: Annotated[
        Path, typer.Argument(metavar="INPUT", help="A table, an image or a folder of images.")
    ],
    out: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="The CSV to write. Default: standard output."),
    ] = None,
    study: StudyOption = None,
    data: DataOption = None,
    files: PluginOption = None,
    moved: MovedOption = None,
    dataset: Names = None,
    test_domain: Names = None,
    algorithm: Names = None,
    optimizer: Names = None,
) -> None:
    """Write a trial's predictions for new rows, and score them if their targets are there."""
    load_plugin_files(files)
    found = _find(trial, study, dataset, test_domain, algorithm, optimizer).moved(moved or ())
    if not path.exists():
        raise UserError(f"There is no file or folder {path}.")
    if out:
        _refuse_to_overwrite(out, path, found)
    if reason := found.why_no_weights():
        raise UserError(f"{reason} For a spec that reruns it: oodbench export {found.id}")

    from oodbench.export.portable import predictor
    from oodbench.export.predicting import write_predictions
    from oodbench.export.replay import replay
    from oodbench.export.restoring import advising, restore

    with tempfile.TemporaryDirectory(prefix="oodbench-predict-") as scratch, advising(found):
        restored = restore(found, data_folder(data))
        model = predictor(restored, Path(scratch))
        replay(found, restored, model, whole=False)
    chunks = found.spec.dataset.build().read_new(path, restored.legend)
    with _writing(out) as file:
        tally = write_predictions(restored, model, chunks, file)
    print(*tally.lines(), sep="\n", file=sys.stdout if out else sys.stderr)


def _find(
    trial: str,
    study: Path | None,
    dataset: Sequence[str] | None,
    test_domain: Sequence[str] | None,
    algorithm: Sequence[str] | None,
    optimizer: Sequence[str] | None,
) -> "StoredTrial":
    from oodbench.export.trial import StoredTrial

    folder = study_folder(study)
    if trial == "best":
        from oodbench.report.view import Options

        among = Options(
            select="id",
            dataset=dataset or (),
            test_domain=test_domain or (),
            algorithm=algorithm or (),
            optimizer=optimizer or (),
        )
        trial = _best(folder, among)
    elif dataset or test_domain or algorithm or optimizer:
        raise UserError('Filters choose among trials, so give "best" in place of an id.')
    return StoredTrial.find(folder, trial)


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


def _refuse_to_overwrite(out: Path, path: Path, trial: "StoredTrial") -> None:
    """Keep the input, the trial's own data and its study. Earlier predictions may be replaced."""
    if not out.exists():
        return
    if not out.is_file():
        raise UserError(f"--out needs the name of a file, and {out} is something else.")
    values = (v if isinstance(v, list) else [v] for v in trial.params["dataset"].values())
    named = (Path(text) for value in values for text in value if isinstance(text, str))
    for kept in (path, trial.study, *(one for one in named if one.is_absolute() and one.exists())):
        is_inside = out.resolve().is_relative_to(kept.resolve()) and out.suffix.lower() != ".csv"
        if is_inside or out.samefile(kept):
            raise UserError(f"--out would overwrite {out}, which is an input. Name another file.")


@contextmanager
def _writing(out: Path | None) -> Iterator[TextIO]:
    if out is None:
        yield sys.stdout
        return
    with (
        replacing(out.resolve()) as draft,
        draft.open("w", encoding="utf-8", errors="backslashreplace", newline="") as file,
    ):
        yield file
