"""Where the winner does well and badly: class by class, and group by group."""

import pandas as pd

from oodbench.analysis import breakdown
from oodbench.report.tables import Table, labelled, scores, units
from oodbench.report.view import View


def classes(view: View) -> Table:
    data = breakdown.by_class(view.results, _leaders(view))
    if data.empty:
        raise view.nothing(
            "Results by class need the winners' predictions, which a study of classes stores for "
            "the selection rule that it ran under."
        )
    columns = {
        "class": data["class"],
        "test rows": [f"{rows:,.0f}" for rows in data.rows],
        "recall": scores(data, "recall", "recall_high"),
        "precision": scores(data, "precision"),
        "most often taken for": data.taken_for.fillna(""),
        "seeds": data.seeds,
    }
    note = (
        "In percent, as means over seeds; ± is a 95% interval over seeds. Recall is the share of "
        "a class's rows that are found, and precision the share of its predictions that are right."
    )
    return labelled(view, "The winner by class", data, columns, [*view.notes(), note, _OTHERS])


def groups(view: View) -> Table:
    data = breakdown.by_group(view.results, _leaders(view))
    if data.empty:
        raise view.nothing("The winner has no finished trial that records its splits.")
    columns = {
        "role": data.role,
        "split": data.split,
        "group": data.group,
        " or ".join(data.metric.unique()): scores(data, "score", "score_high"),
        "seeds": data.seeds,
    }
    notes = [*view.notes(), f"{units(view)} ± is a 95% interval over seeds.", _OTHERS]
    return labelled(view, "The winner by split and group", data, columns, notes)


_OTHERS = "For another contender, filter the study, as with --algorithm."


def _leaders(view: View) -> pd.DataFrame:
    """Return the selected trials of the cells that rank first in every question."""
    winners = view.winners
    for contest, ranked in view.rankings:
        beaten = contest.cells.index[contest.cells.contender != ranked["first"].iloc[0]]
        if len(kept := winners[~winners.cell_id.isin(beaten)]):
            winners = kept
    return winners
