"""`oodbench export` and `oodbench predict`: a trial's model, outside its study."""

import inspect
import shlex
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, TextIO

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

app = typer.Typer()


def _find(
    trial: Annotated[
        str,
        typer.Argument(help='A trial\'s id, or the start of it; or "best", by validation score.'),
    ],
    study: StudyOption = None,
    files: PluginOption = None,
    moved: Annotated[
        list[str] | None,
        typer.Option(metavar="OLD=NEW", help="A folder that the spec named has moved."),
    ] = None,
    dataset: Names = None,
    test_domain: Names = None,
    model: Names = None,
    algorithm: Names = None,
    optimizer: Names = None,
) -> "StoredTrial":
    from oodbench.export.trial import StoredTrial

    load_plugin_files(files)
    folder = study_folder(study)
    filters = {"dataset": dataset, "test_domain": test_domain, "model": model}
    filters |= {"algorithm": algorithm, "optimizer": optimizer}
    if trial == "best":
        trial = _best(folder, {label: names or () for label, names in filters.items()})
    elif any(filters.values()):
        raise UserError('Filters choose among trials, so give "best" in place of an id.')
    return StoredTrial.find(folder, trial).moved(moved or ())


def _on_a_trial(command: Callable[..., None]) -> Callable[..., None]:
    """Give a command the argument and options of `_find`, and call it with the trial found."""
    shared = inspect.signature(_find).parameters
    trial, *options = shared.values()
    _, *own = inspect.signature(command).parameters.values()

    def run(**given: Any) -> None:
        command(_find(**{name: given.pop(name) for name in shared}), **given)

    run.__name__, run.__doc__ = command.__name__, command.__doc__
    run.__signature__ = inspect.Signature([trial, *own, *options])  # type: ignore[attr-defined]
    return run


@app.command()
@_on_a_trial
def export(
    found: "StoredTrial",
    out: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="Where to write. Default: export/TRIAL in the study."),
    ] = None,
    data: DataOption = None,
) -> None:
    """Write a trial's model for plain PyTorch, its weights, and a spec that reruns it alone."""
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
@_on_a_trial
def predict(
    found: "StoredTrial",
    path: Annotated[
        Path, typer.Argument(metavar="INPUT", help="A table, an image or a folder of images.")
    ],
    out: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="The CSV to write. Default: standard output."),
    ] = None,
    data: DataOption = None,
) -> None:
    """Write a trial's predictions for new rows, and score them if their targets are there."""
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


def _best(folder: Path, filters: dict[str, Any]) -> str:
    import pandas as pd

    from oodbench.analysis.labels import describe
    from oodbench.analysis.selection import overall_winner
    from oodbench.report.view import Options, View

    winner = overall_winner(View.load(folder, Options(select="id", **filters)).winners)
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
