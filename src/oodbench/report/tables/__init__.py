"""Tables: the numbers for a program to read, and the same as a reader wants them."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import pandas as pd

from oodbench.analysis.labels import describe
from oodbench.report.catalog import find
from oodbench.report.formats import DATA_FORMATS, render
from oodbench.report.view import View
from oodbench.store.results import LABELS

MISSING = "–"


@dataclass(frozen=True)
class Table:
    data: pd.DataFrame
    shown: Mapping[str, pd.DataFrame]  # by title
    notes: Sequence[str]
    heading: str = ""  # over several parts

    @property
    def title(self) -> str:
        return self.heading or next(iter(self.shown))

    def write(self, format: str) -> str:
        if format in DATA_FORMATS:
            return render(self.data, format)
        *before, (title, last) = self.shown.items()
        parts = [render(frame, format, name) for name, frame in before]
        return "\n\n".join([*parts, render(last, format, title, self.notes)])


def make_table(view: View, name: str) -> Table:
    return find("table", name)(view)


def labelled(
    view: View,
    title: str,
    data: pd.DataFrame,
    columns: Mapping[str, Iterable[object]],
    notes: Sequence[str],
) -> Table:
    """Show `columns` beside the labels of `data`. Labels that all rows share join the title."""
    labels = [label for label in LABELS if label in data]
    varying = [label for label in labels if data[label].nunique() > 1]
    shared = describe(data.iloc[0], [label for label in labels if label not in varying])
    shown = {label.replace("_", " "): data[label].tolist() for label in varying}
    shown |= {name: list(values) for name, values in columns.items()}
    return Table(
        data.assign(select=view.rule.name, sees_test=view.rule.sees_test).reset_index(drop=True),
        {f"{title}: {shared}" if shared else title: pd.DataFrame(shown)},
        notes,
    )


def figure(value: float, spec: str) -> str:
    """Format a number, with a dash for one that does not exist."""
    return MISSING if math.isnan(value) else format(value, spec)


def score(value: float, accuracy: bool, sign: str = "") -> str:
    """Write an accuracy in percent, and an error as it is."""
    return figure(100 * value, f"{sign}z.1f") if accuracy else figure(value, f"{sign}z.4g")


def scores(data: pd.DataFrame, column: str, se: str = "", sign: str = "") -> list[str]:
    """Write a column of scores, each with its standard error if it has one."""
    errors = data[se] if se else [math.nan] * len(data)
    # An error's own error is not known to four digits.
    errors = [e if a else float(f"{e:.2g}") for e, a in zip(errors, _accuracy(data), strict=True)]
    return [
        score(value, accuracy, sign) + ("" if math.isnan(error) else f" ± {score(error, accuracy)}")
        for value, error, accuracy in zip(data[column], errors, _accuracy(data), strict=True)
    ]


def intervals(data: pd.DataFrame, low: str, high: str, spec: str = "") -> list[str]:
    """Write two columns as intervals: of scores, or of plain numbers in the format `spec`."""
    lows, highs = (
        [figure(value, spec) for value in data[end]] if spec else scores(data, end, sign="+")
        for end in (low, high)
    )
    return [MISSING if a == MISSING else f"[{a}, {b}]" for a, b in zip(lows, highs, strict=True)]


def units(view: View) -> str:
    """Say what the scores of the study are."""
    cells = view.results.cells
    errors = cells.ood_metric[~cells.higher_is_better].fillna("error").unique()
    parts = ["Accuracies are in percent."] if cells.higher_is_better.any() else []
    return " ".join(parts + [f"For {metric}, lower is better." for metric in errors])


def _accuracy(data: pd.DataFrame) -> Iterable[bool]:
    return data.get("higher_is_better", [True] * len(data))
