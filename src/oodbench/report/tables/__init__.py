"""Tables: the numbers for a program to read, and the same as a reader wants them."""

import math
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pandas as pd

from oodbench.analysis.labels import ALL, count, describe
from oodbench.analysis.selection import Rule
from oodbench.report.catalog import find
from oodbench.report.formats import DATA_FORMATS, Emphasis, paragraph, render
from oodbench.report.view import View, once_per_view
from oodbench.store.results import LABELS, SHARE

MISSING = "–"


@dataclass(frozen=True)
class Table:
    data: pd.DataFrame
    shown: Mapping[str, pd.DataFrame]  # by title
    notes: Sequence[str]
    heading: str = ""  # over several parts
    lead: str = ""  # a sentence that comes first
    bold: Mapping[str, Collection[tuple[int, int]]] = field(default_factory=dict)  # row, column
    caption: str = ""  # what a paper's reader must know of how it was made
    for_paper: "Callable[[], Table] | None" = None  # another layout, for LaTeX

    @property
    def title(self) -> str:
        return self.heading or next(iter(self.shown))

    def write(self, format: str) -> str:
        if format in DATA_FORMATS:
            return render(self.data, format)
        if format == "latex" and self.for_paper:
            return replace(self.for_paper(), caption=self.caption).write(format)
        *_, last = self.shown
        parts = [
            render(
                frame,
                format,
                title,
                self.notes if title == last else (),
                Emphasis(self.bold.get(title, ()), self.caption),
            )
            for title, frame in self.shown.items()
        ]
        return "\n\n".join([paragraph(self.lead, format)] * bool(self.lead) + parts)


def make_table(view: View, name: str) -> Table:
    table = find("table", name)(view)
    return replace(table, caption=table.caption or _protocol(view))


@once_per_view
def _protocol(view: View) -> str:
    """State the rule, the seeds and the budget."""
    trials = view.results.trials
    searches = trials[trials.status != "running"].groupby(["cell_id", "seed"]).size()

    def span(sizes: pd.Series, noun: str) -> str:
        return f"{sizes.min():,} to " * (sizes.nunique() > 1) + count(max(sizes, default=0), noun)

    seeds = span(searches.groupby("cell_id").size(), "seed")
    return f"Selection: {view.rule}. {seeds}, each a search of {span(searches, 'trial')}."


def best_rows(data: pd.DataFrame, higher_is_better: bool) -> list[int]:
    """Return the positions of the best OOD score, if there are others to be better than."""
    values = data.ood_score.to_numpy(float) * (1 if higher_is_better else -1)
    known = np.isfinite(values)
    return np.flatnonzero(values == values[known].max()).tolist() if known.sum() > 1 else []


def labelled(
    view: View,
    title: str,
    data: pd.DataFrame,
    columns: Mapping[str, Iterable[object]],
    notes: Sequence[str],
) -> Table:
    """Show `columns` beside the labels of `data`. Labels that all rows share join the title."""
    title, shown = label_columns(title, data)
    shown |= {name: list(values) for name, values in columns.items()}
    return Table(stamped(data, view.rule), {title: pd.DataFrame(shown)}, notes)


def stamped(data: pd.DataFrame, rule: Rule) -> pd.DataFrame:
    """Return a table's data with each row naming its selection rule."""
    return data.assign(select=rule.name, sees_test=rule.sees_test).reset_index(drop=True)


def label_columns(title: str, data: pd.DataFrame) -> tuple[str, dict[str, Any]]:
    """Return `title` with the labels that all rows of `data` share, and the others as columns."""
    labels = [label for label in LABELS if label in data]
    varying = [label for label in labels if data[label].nunique() > 1]
    first = data.iloc[0]
    shared = describe(first, [k for k in labels if k not in varying and first[k] != ALL])
    columns = {label.replace("_", " "): data[label].tolist() for label in varying}
    return f"{title}: {shared}" if shared else title, columns


def figure(value: float, spec: str) -> str:
    """Format a number, with a dash for one that does not exist."""
    return MISSING if math.isnan(value) else format(value, spec)


def score(value: float, unit: str, sign: str = "") -> str:
    """Write a share in percent, and any other score as it is."""
    if unit == SHARE:
        return figure(100 * value, f"{sign}z.1f")
    return figure(value, f"{sign}z#.4g").removesuffix(".")


def with_error(value: float, error: float, unit: str, sign: str = "") -> str:
    """Write a score ± its error, if it has one, both to the same decimal place."""
    if math.isnan(error):
        return score(value, unit, sign)
    if unit == SHARE:  # few seeds and many comparisons can make an interval wider than the scale
        return f"{score(value, unit, sign)} ± {'>100' if error > 1 else score(error, unit)}"
    if not (error and math.isfinite(value + error)):
        return f"{score(value, unit, sign)} ± {error:g}"
    size, doubt = (math.floor(math.log10(abs(number or error))) for number in (value, error))
    power = 0 if -5 < max(size, doubt) < 7 else max(size, doubt)
    # The error gets two digits, or three for the score's sake, and the score at most six.
    last = max(doubt - 1 - (size <= doubt), size - 5)
    spec, exponent = f".{max(0, power - last)}f", f"e{power:+03}" * bool(power)
    return f"{value / 10**power:{sign}z{spec}}{exponent} ± {error / 10**power:{spec}}{exponent}"


def scores(
    data: pd.DataFrame, column: str, high: str = "", sign: str = "", unit: str = "unit"
) -> list[str]:
    """Write a column of scores, each ± its distance to the column `high`, the interval's end.

    The column `unit` has their units. Without it they are shares.
    """
    errors = data[high] - data[column] if high else [math.nan] * len(data)
    rows = zip(data[column], errors, data.get(unit, [SHARE] * len(data)), strict=True)
    return [with_error(*row, sign) for row in rows]


def intervals(data: pd.DataFrame, low: str, high: str, spec: str = "") -> list[str]:
    """Write two columns as intervals: of scores, or of plain numbers in the format `spec`."""
    lows, highs = (
        [figure(value, spec) for value in data[end]] if spec else scores(data, end, sign="+")
        for end in (low, high)
    )
    return [MISSING if a == MISSING else f"[{a}, {b}]" for a, b in zip(lows, highs, strict=True)]


@once_per_view
def units(view: View) -> str:
    """Say what the OOD scores of the study are, and the ID scores where those differ."""
    cells, parts = view.results.cells, []
    names = view.results.metric_names()
    if len(shares := names[cells.unit == SHARE].unique()):
        parts.append(f"Scores are {' or '.join(shares)}, in percent.")
    if (id_names := view.results.metric_names("id")).ne(names).any():
        parts.append(f"ID scores are {' or '.join(id_names.unique())}.")
    lower = names[~cells.higher_is_better].unique()
    return " ".join(parts + [f"For {metric}, lower is better." for metric in lower])
