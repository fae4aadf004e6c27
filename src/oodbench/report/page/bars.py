"""The ranking as a plot made of text and boxes, which fits any width and theme."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from matplotlib.ticker import MaxNLocator

from oodbench.report.tables import scores
from oodbench.report.view import View
from oodbench.store.results import SHARE


@dataclass(frozen=True)
class Bar:
    name: str
    score: str
    verdict: str
    outcome: str
    places: list[float]
    """Of the interval's low end, the score and the high end, in percent of the axis."""


@dataclass(frozen=True)
class Bars:
    title: str
    bars: list[Bar]
    ticks: dict[str, float]


def ranking_bars(view: View) -> Iterator[Bars]:
    for contest, data in view.rankings:
        ends = data[["ood_low", "ood_score", "ood_high"]].astype(float)
        values = ends.T.fillna(ends.ood_score).T.to_numpy()
        if np.isnan(values).all():
            continue
        percent = data.unit.iloc[0] == SHARE
        if percent:  # few seeds give intervals far beyond what a share can be
            values = values.clip(min(0, ends.ood_score.min()), max(1, ends.ood_score.max()))
        locator = MaxNLocator(4, steps=[1, 2, 5, 10])
        ticks = np.array(
            locator.tick_values(*locator.nonsingular(np.nanmin(values), np.nanmax(values)))
        )
        places = np.interp(values, ticks[[0, -1]], [0, 100]).round(2)
        texts = scores(data, "ood_score", "ood_high"), scores(data, "difference", "high", sign="+")
        bars = [
            Bar(
                row.first,
                score,
                f"{gap} against {row.second}" if isinstance(row.outcome, str) else "",
                "baseline" if row.baseline else row.outcome if isinstance(row.outcome, str) else "",
                [] if np.isnan(place[1]) else place.tolist(),
            )
            for row, score, gap, place in zip(data.itertuples(), *texts, places, strict=True)
        ]
        metric = view.metric_of(contest) + " (%)" * percent
        lower = ", lower is better" * (not contest.higher_is_better)
        marks = np.linspace(0, 100, len(ticks)).tolist()
        yield Bars(
            f"OOD {metric} of the {contest.question.noun}{lower}",
            bars,
            {f"{t * (100 if percent else 1):z.4g}": m for t, m in zip(ticks, marks, strict=True)},
        )
