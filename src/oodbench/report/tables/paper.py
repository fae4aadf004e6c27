"""The table that a paper prints: contenders as rows, and held-out domains as columns."""

from collections.abc import Iterator

import pandas as pd

from oodbench.analysis.labels import groups
from oodbench.analysis.verdict.contest import Contest
from oodbench.report.tables import Table, best_rows, scores, units
from oodbench.report.tables.subjects import subject
from oodbench.report.view import View, once_per_view

MEAN = "Mean"
_MOST_COLUMNS = 10


@once_per_view
def domains(view: View) -> Table:
    parts, shown = [], {}
    bold: dict[str, set[tuple[int, int]]] = {}
    for contest, ranked in view.rankings:
        names, unit = ranked["first"], contest.cells.unit.iloc[0]
        title, columns = f"OOD score of the {subject(view, contest)}", {}
        bold[title] = set()
        for column, (heading, part) in enumerate(_columns(contest), start=1):
            data = part.standings.reindex(names).reset_index().assign(unit=unit, column=heading)
            columns[heading] = scores(data, "ood_score", "ood_high")
            bold[title] |= {(row, column) for row in best_rows(data, contest.higher_is_better)}
            parts.append(data.drop(columns="contexts").assign(between=contest.question.between))
        frame = pd.DataFrame(columns)
        frame.insert(0, contest.question.between, names.tolist(), allow_duplicates=True)
        shown[title] = frame
    data = pd.concat(parts, ignore_index=True).assign(select=view.rule.name)
    notes = [f"{units(view)} ± is a 95% interval, and bold marks the best of a column."]
    return Table(data, shown, notes, "By held-out domain", bold=bold)


def _columns(contest: Contest) -> Iterator[tuple[str, Contest]]:
    """Yield each held-out domain or, if those are too many, each dataset, and then the mean."""
    cells = contest.cells
    several = cells.dataset.nunique() > 1
    for labels in (["dataset"] * several + ["test_domain"], ["dataset"]):
        if len(parts := list(groups(cells, labels))) <= _MOST_COLUMNS:
            for place, part in parts if labels != ["dataset"] or several else ():
                heading = " ".join(place.values())
                yield f'"{heading}"' if heading == MEAN else heading, contest.within(part)
            break
    if len(cells[["dataset", "test_domain"]].drop_duplicates()) > 1:
        yield MEAN, contest
