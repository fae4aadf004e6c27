"""What a reader must know of the data and of the winners, to stand beside their scores."""

from collections.abc import Iterator

import pandas as pd

from oodbench.analysis.best import missing_seeds
from oodbench.analysis.labels import count, describe, some
from oodbench.analysis.soundness.design import mixed_hardware
from oodbench.analysis.soundness.models import constant_predictor, penalty
from oodbench.report.view import View, once_per_view

TINY = 30  # rows of a split
_SWAY = 0.005  # of a score: what one row of a tiny split must move for it to be named
_FEW_ROWS = "few-rows"
_SHOWN = 6  # notes beside a table


def data_notes(view: View) -> pd.DataFrame:
    """Return each distinct note of the study, and of its tiny splits, with where it applies."""
    results = view.results
    parts = results.score_parts
    tiny = parts[parts["size"].lt(TINY).fillna(False)]
    noted = tiny.cell_id.isin(results.notes.cell_id[results.notes.kind == _FEW_ROWS])
    tiny = tiny[(tiny.weight > _SWAY * tiny["size"]) & ~noted]
    tiny = tiny.drop_duplicates(["cell_id", "split"])
    messages = [
        f"{row.split} has only {count(int(row.size), 'row')}, and makes {row.weight:.0%} of the "
        f"{row.score.upper()} score."
        for row in tiny.itertuples()
    ]
    tiny = tiny[["cell_id"]].assign(kind=_FEW_ROWS, message=messages)
    notes = pd.concat([results.notes, tiny]).join(
        results.cells[["dataset", "test_domain"]], "cell_id"
    )
    return notes[["dataset", "test_domain", "kind", "message"]].fillna("").drop_duplicates()


def caveats(view: View) -> list[str]:
    return [*missing(view), *_whatever_the_metric(view.as_scored)]


@once_per_view
def _whatever_the_metric(view: View) -> list[str]:
    return [*_notes(view), *_warnings(view)]


def _notes(view: View) -> Iterator[str]:
    notes = data_notes(view)
    several = len(view.results.cells[["dataset", "test_domain"]].drop_duplicates()) > 1
    for _, note in notes.head(_SHOWN).iterrows():
        place = describe(note, ["dataset", "test_domain"]) if several else ""
        yield f"Note{f', {place}' * bool(place)}: {note.message.removesuffix('.')}."
    if len(notes) > _SHOWN:
        yield f"For all {len(notes)} notes: oodbench report --table notes"


def _warnings(view: View) -> Iterator[str]:
    for check in (constant_predictor, penalty, mixed_hardware):
        if flaws := check(view).flaws:
            yield f"Warning: {some(flaws, 2)}."


@once_per_view
def missing(view: View) -> list[str]:
    lacking = [
        f"{view.names[cell]}, seed {', '.join(map(str, seeds))}"
        for cell, seeds in missing_seeds(view.results, view.winners).items()
    ]
    return [f"No result for: {some(lacking)}."] if lacking else []
