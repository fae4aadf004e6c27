"""`oodbench import`."""

import shlex
import sys
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

import typer

app = typer.Typer(help="Turn another tool's results into a study.", no_args_is_help=True)

OutOption = Annotated[Path, typer.Option("--out", metavar="STUDY", help="The folder to create.")]


class Scale(StrEnum):
    AUTO = "auto"
    FRACTION = "fraction"
    PERCENT = "percent"
    ERROR = "error"


def _column(holds: str) -> Any:
    return typer.Option(metavar="COL", help=f"The column of {holds}.")


@app.command()
def domainbed(
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="The sweep's output folder.")],
    out: OutOption,
    include_unfinished: Annotated[
        bool,
        typer.Option(
            "--include-unfinished", help="Select from unfinished runs, as DomainBed does."
        ),
    ] = False,
) -> None:
    """Import a DomainBed sweep."""
    from oodbench.importers.domainbed import import_domainbed

    _announce(out, import_domainbed(folder, out, include_unfinished))


@app.command()
def table(
    file: Annotated[Path, typer.Argument(help="A table, such as a CSV or Parquet file.")],
    id: Annotated[str, _column("ID scores, which selection reads")],
    ood: Annotated[str, _column("OOD scores")],
    out: OutOption,
    scale: Annotated[
        Scale, typer.Option(help="Accuracies as fractions or percent; or errors, where lower wins.")
    ] = Scale.AUTO,
    classes: Annotated[
        int | None, typer.Option(min=2, metavar="N", help="How many classes, to know chance level.")
    ] = None,
    dataset: Annotated[str | None, _column("datasets, if not called so")] = None,
    test_domain: Annotated[str | None, _column("held-out domains, if not called so")] = None,
    algorithm: Annotated[str | None, _column("algorithms, if not called so")] = None,
    optimizer: Annotated[str | None, _column("optimizers, if not called so")] = None,
    seed: Annotated[str | None, _column("seeds, if not called so")] = None,
    model: Annotated[str | None, _column("models, to give each its own cell")] = None,
    trial: Annotated[str | None, _column("run names, if rows are checkpoints")] = None,
    step: Annotated[str | None, _column("steps, if rows are checkpoints")] = None,
) -> None:
    """Import a table with an ID and an OOD score in each row."""
    from oodbench.importers.table import import_table

    columns = {"id": id, "ood": ood, "seed": seed, "trial": trial, "step": step, "model": model}
    columns |= {"dataset": dataset, "test_domain": test_domain}
    columns |= {"algorithm": algorithm, "optimizer": optimizer}
    _announce(out, import_table(file, out, columns, scale, classes))


def _announce(out: Path, notes: list[str]) -> None:
    from oodbench.analysis.labels import count
    from oodbench.store import query

    for note in notes:
        print(note, file=sys.stderr)
    [(trials, checkpoints)] = query(
        out, "SELECT count(DISTINCT trial_id), count(*) FROM checkpoints"
    ).to_numpy()
    print(f"Imported {count(trials, 'trial')} with {count(checkpoints, 'checkpoint')} into {out}.")
    [[pairs]] = query(
        out, "SELECT count(*) FROM trials JOIN cells USING (cell_id) WHERE auxiliary"
    ).to_numpy()
    if pairs:
        print(
            f"{pairs:,} of them hold out two domains, and serve only leave-one-out.",
            file=sys.stderr,
        )
    print(f"Next: oodbench report --study {shlex.quote(str(out))}", file=sys.stderr)
