"""The table of a study's results beside published ones."""

from dataclasses import replace

from oodbench.analysis.published import beside_published
from oodbench.analysis.selection import RULES
from oodbench.report.tables import Table, labelled, scores, with_error
from oodbench.report.view import NothingToShowError, View
from oodbench.store.results import SHARE


def published(view: View) -> Table:
    data = beside_published(view.as_scored.results)
    if data.empty:
        raise NothingToShowError(
            "No cell has a published result here. Those are of erm, irm, groupdro and coral, on "
            "one held-out domain of each of DomainBed's datasets."
        )
    columns = {
        "OOD": scores(data, "ood_score", "ood_high"),
        "DomainBed": [with_error(r.published, r.published_se, SHARE) for r in data.itertuples()],
        "highest*": scores(data, "highest"),
        "Naganuma et al.*": scores(data, "published_highest"),
        "seeds": data.seeds,
        "unlike DomainBed": data.unlike,
    }
    notes = [
        "Accuracy in percent. OOD is selected as DomainBed selects: by validation score, from "
        "every step. Its ± is a 95% interval over seeds, and DomainBed's a standard error.",
        "* has seen the test domain: the best test score of any trial and step. Naganuma et al. "
        "give theirs for ERM with Adam (Table 10).",
    ]
    table = labelled(view, "Beside published results", data.drop(columns="cell_id"), columns, notes)
    data = table.data.drop(columns=["select", "sees_test"])  # each column has its own rule
    return replace(table, data=data, caption=f"Selection: {RULES['id']}.")
