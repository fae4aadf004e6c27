"""The table of the two families of optimizers at equal ID accuracy."""

from oodbench.analysis import matched as analysis
from oodbench.report.tables import Table, labelled, scores
from oodbench.report.view import View

_GAPS = {"ID gap": "id_gap", "OOD gap": "ood_gap", "at equal ID": "matched_gap"}


def matched(view: View) -> Table:
    data = analysis.matched(view.accuracies, view.results.cells.adaptive)
    if data.empty:
        raise view.nothing(
            "This needs an adaptive and a non-adaptive optimizer with trials of like ID accuracy."
        )
    columns = {
        "ID bin": [
            f"{100 * row.id_low:.0f} to {100 * row.id_high:.0f}" for row in data.itertuples()
        ],
        **{name: scores(data, gap, f"{gap}_high", sign="+") for name, gap in _GAPS.items()},
        "trials": data.trials,
        "seeds": data.seeds,
    }
    notes = [
        *view.notes(view.accuracies),
        "A gap is the mean of the non-adaptive trials minus that of the adaptive ones, in points, "
        "in the highest bin of ID accuracy that both reach under half of the seeds or more. "
        '"At equal ID" is the OOD gap, less what the ID gap explains. ± is a 95% interval over '
        "seeds, on these test rows.",
    ]
    return labelled(view, "Non-adaptive against adaptive optimizers", data, columns, notes)
