"""`oodbench status`."""

import textwrap
from typing import TYPE_CHECKING, Annotated

import typer

from oodbench.cli.options import StudyOption, study_folder

if TYPE_CHECKING:
    import pandas as pd

app = typer.Typer()


@app.command()
def status(
    study: StudyOption = None,
    show_test: Annotated[
        bool, typer.Option("--show-test", help="Add the test score of each best checkpoint.")
    ] = False,
) -> None:
    """Show each cell's progress and best validation score, and each failure with its cause."""
    from oodbench.report.formats import render
    from oodbench.store.ownership import is_running
    from oodbench.store.standing import read_standing

    folder = study_folder(study)
    standing = read_standing(folder)
    cells = _with_scores_as_text(standing.cells).drop(columns=[] if show_test else "its_test")
    finished, planned = (cells.done + cells.pruned + cells.diverged).sum(), cells.planned.sum()
    complete = finished == planned and not standing.waiting_cells
    state = "complete" if complete else "stopped; `oodbench run` continues it"
    if is_running(folder):
        state = "running"
    else:
        cells = cells.rename(columns={"running": "interrupted"})
    unused = [name for name in cells if not cells[name].astype(bool).any() and name != "done"]
    print(render(cells.drop(columns=unused), "text").rstrip("\n"), *standing.left_out, sep="\n")
    later = f", and {standing.waiting_cells:,} cells are to come" * bool(standing.waiting_cells)
    print(f"{finished} of {planned} trials finished{later}: {state}.")
    for error, trials in standing.failures.items():
        print("\nFailed: " + "\n        ".join(trials))
        print(textwrap.indent(str(error).strip(), "  "))


def _with_scores_as_text(cells: "pd.DataFrame") -> "pd.DataFrame":
    for name in ("best_validation", "its_test"):
        shares = cells.pop(f"{name}_unit") == "share"
        cells[name] = [
            "" if score != score else f"{score:.1%}" if is_share else f"{score:.4g}"
            for score, is_share in zip(cells[name], shares, strict=True)
        ]
    return cells
