"""The table of paired comparisons, and what it finds in plain words."""

import pandas as pd

from oodbench.analysis import compare as analysis
from oodbench.analysis.compare import FAMILIES, UNTESTED
from oodbench.analysis.labels import count, describe, some, telling
from oodbench.analysis.shape import ALL
from oodbench.report.tables import Table, figure, intervals, labelled, scores, units
from oodbench.report.view import NothingToShowError, View


def compare(view: View) -> Table:
    data = _comparisons(view)
    columns = {
        "first": data["first"],
        "second": data["second"],
        "difference": scores(data, "difference", sign="+"),
        "95% interval": intervals(data, "low", "high"),
        "P(better)": [figure(p, ".2f") for p in data.improvement],
        "p (Holm)": ["<0.001" if p < 0.001 else figure(p, ".3f") for p in data.p_holm],
        "seeds": data.seeds,
        "trials": data.budget,
        "verdict": data.verdict,
    }
    notes = [
        *view.notes(),
        f"{units(view)} The difference is first − second in OOD score, paired over seeds, with "
        "both searches cut to the same number of trials. P(better) is the chance that a run of the "
        "first beats a run of the second.",
        "The verdict is a paired t test at 5%, with Holm's correction over this whole table; the "
        "intervals are uncorrected.",
    ]
    return labelled(view, "Paired comparisons", data, columns, notes)


def finding(view: View) -> tuple[str, str]:
    """Return the study's conclusion as a headline and a paragraph."""
    if view.winners.ood_score.isna().all():
        return "No result yet.", " ".join(view.notes())
    try:
        data = _comparisons(view)
    except NothingToShowError as reason:
        return "Nothing to compare.", f"{reason} The results of each cell follow."
    rivals, tested = f"{_between(view)}s", data[data.verdict != UNTESTED]
    if tested.empty:
        return (
            f"No clear difference between the {rivals}: too few seeds to tell.",
            f"With {count(data.seeds.max(), 'seed')}, a difference cannot be told from luck. The "
            f"largest is {_gap(view, _largest(data))}. Five seeds can detect a large one.",
        )
    clear = tested[tested.significant]
    tests = f"{count(len(tested), 'paired comparison')} at equal tuning budget"
    if clear.empty:
        seeds = tested.seeds.max()
        weak = f" With {seeds} seeds, even a large difference can go unconfirmed." * int(seeds < 5)
        return (
            f"No clear difference between the {rivals}.",
            f"Of {tests}, none stands out from the noise between seeds. The largest gap is "
            f"{_gap(view, _largest(tested))}. This does not show that they are equal.{weak}",
        )
    # The broadest claims come first: across datasets, then between families.
    breadth = 2 * (clear.dataset == ALL) + (clear["first"] == FAMILIES[0])
    clear = clear.assign(breadth=breadth, size=clear.difference.abs())
    clear = clear.sort_values(["breadth", "size"], ascending=False)
    ahead, behind = _ranked(clear.iloc[0])
    gaps = some((_gap(view, clear.iloc[[i]]) for i in range(len(clear))), 3)
    return (
        f"Under shift, {ahead} does better than {behind}{_place(view, clear.iloc[0])}.",
        f"Of {tests}, {len(clear)} stand{'s' * (len(clear) == 1)} out from the noise between "
        f"seeds: {gaps}.",
    )


def _between(view: View) -> str:
    several = view.results.cells[["optimizer", "algorithm"]].nunique() > 1
    default = "algorithm" if several.algorithm and not several.optimizer else "optimizer"
    return view.options.between or default


def _comparisons(view: View) -> pd.DataFrame:
    data = analysis.compare(view.results, view.points, _between(view))
    if data.empty:
        raise NothingToShowError(
            f"No two {_between(view)}s have results on the same dataset and seed under the "
            f"{view.rule.name} rule."
        )
    return data


def _largest(data: pd.DataFrame) -> pd.DataFrame:
    # Errors and accuracies are on different scales, so accuracies go first.
    order = data.assign(size=data.difference.abs()).sort_values(["higher_is_better", "size"])
    return order.dropna(subset="difference").tail(1)


def _ranked(row: pd.Series) -> list[str]:
    names = [row["first"], row["second"]]
    if tuple(names) == FAMILIES:
        names = [f"the {name} family" for name in names]
    return names if (row.difference > 0) == row.higher_is_better else names[::-1]


def _place(view: View, row: pd.Series) -> str:
    labels = [label for label in telling(view.results.cells) if label in row]
    if row.dataset == ALL:
        rest = describe(row, [label for label in labels if label != "dataset"])
        return " on average over the held-out domains" + (f" ({rest})" if rest else "")
    return f" ({describe(row, labels)})" if labels else ""


def _gap(view: View, one: pd.DataFrame) -> str:
    row = one.iloc[0]
    ahead, behind = _ranked(row)
    [size] = scores(one.assign(difference=one.difference.abs()), "difference")
    unit = " points" if row.higher_is_better else ""
    return f"{ahead} over {behind} by {size}{unit}{_place(view, row)}"
