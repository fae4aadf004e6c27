"""The table of the structural equation models."""

import math

import pandas as pd

from oodbench.api.reports import MISSING, Table, View, describe, figure, groups, some
from oodbench.builtin.reports.sem.errors import MEASURES, errors

_ROW = ["algorithm", "optimizer", "model", "variant"]


def sem(view: View) -> Table:
    data = errors(view.results, view.winners)
    if data.empty:
        raise view.nothing('This needs a finished trial on the dataset "sem".')
    rows = data.assign(variant=data.other_settings)
    labels = [label for label in _ROW if label == "algorithm" or rows[label].nunique() > 1]
    if rows.duplicated([*labels, "sem", "measure"]).any():
        labels.append("dataset")
    rows["method"] = [describe(row, labels) for _, row in rows.iterrows()]
    shown = {
        measure[0].upper() + measure[1:]: _grid(rows[rows.measure == measure])
        for measure in MEASURES.values()
        if (rows.measure == measure).any()
    }
    notes = [
        *view.notes(),
        "Mean (standard deviation) over seeds. Causal and non-causal errors are the mean squared "
        "errors of the weights that should and should not be nonzero. Scrambled inputs have only "
        "the first kind, unless the weights are unscrambled.",
    ]
    if compared := data.published.count():
        notes.append(
            "Published: Mishra and Liu (2022), Table 1, three runs. * is more than two published "
            f"standard deviations away: {data.outside.sum()} of {compared}."
        )
        if unlike := [text for text in data.unlike[data.published.notna()].unique() if text]:
            notes.append(f"Not the published settings: {some(unlike)}.")
    data = data.assign(select=view.rule.name, sees_test=view.rule.sees_test)
    return Table(data, shown, notes, "Structural equation models")


def _grid(rows: pd.DataFrame) -> pd.DataFrame:
    lines = []
    for labels, cells in groups(rows, ["method"]):
        ours, theirs = dict(labels), {"method": f"{labels['method']}, published"}
        for _, cell in cells.iterrows():
            ours[cell["sem"]] = _text(cell["mean"], cell["std"]) + "*" * cell.outside
            theirs[cell["sem"]] = _text(cell.published, cell.published_std)
        lines += [ours, theirs] if cells.published.count() else [ours]
    return pd.DataFrame(lines).fillna(MISSING)


def _text(mean: float, std: float) -> str:
    return figure(mean, ".2f") + ("" if math.isnan(std) else f" ({std:.2f})")
