"""The values that a search tried, and where they lie in their ranges."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike, NDArray

from oodbench.analysis.labels import PANEL, groups
from oodbench.store.journal import FINISHED
from oodbench.store.results import Results


def tried(results: Results) -> Iterator[tuple[str, str, Mapping[str, Any], pd.Series]]:
    """Yield each cell, searched key and range, with the value of each spent trial."""
    spent = results.trials[results.trials.status.isin(FINISHED)]
    for cell, trials in spent.groupby("cell_id", sort=False).groups.items():
        for key, span in results.cells.space[cell].items():
            values = pd.Series([results.settings[trial].get(key) for trial in trials], trials)
            if values.notna().any():
                yield cell, key, span, values.dropna()


def position(values: ArrayLike, span: Mapping[str, Any]) -> NDArray[np.float64]:
    """Return where values lie from 0 (low) to 1 (high), on the scale that was searched.

    A value that is not on that scale, such as a weight decay of 0, is infinitely far out.
    """
    numbers = np.append([span["low"], span["high"]], np.asarray(values, float))
    with np.errstate(divide="ignore"):
        if span.get("complement"):
            numbers = -np.log(1 - numbers)
        elif span.get("log"):
            numbers = np.log(numbers)
    return (numbers[2:] - numbers[0]) / (numbers[1] - numbers[0])


def reached(values: ArrayLike, span: Mapping[str, Any]) -> dict[str, Any]:
    """Return `span` with its ends as far out as a search that could move them has gone."""
    values = np.asarray(values)[np.isfinite(position(values, span))]
    floor, ceiling = (
        span[end] if span.get(limit) is None else span[limit]
        for end, limit in (("low", "floor"), ("high", "ceiling"))
    )
    ends = np.clip([span["low"], span["high"], *values], floor, ceiling)
    return {**span, "low": ends.min(), "high": ends.max()}


def widest_gap(values: ArrayLike, span: Mapping[str, Any]) -> tuple[float, float, float]:
    """Return the widest untried stretch as a share of the range, then its two ends."""
    marks = np.unique([span["low"], *np.clip(values, span["low"], span["high"]), span["high"]])
    gaps = np.diff(position(marks, span))
    if np.asarray(values).dtype.kind == "i":
        gaps[np.diff(marks) <= span.get("unit", 1)] = 0  # no value that it can take lies between
    widest = gaps.argmax()
    return gaps[widest], marks[widest], marks[widest + 1]


def histograms(results: Results, key: str, bins: int = 12) -> pd.DataFrame:
    """Count each cell's spent trials by a numeric setting, on bins shared within a panel."""
    trials = results.trials.assign(value=[settings.get(key) for settings in results.settings])
    numeric = trials.value.map(lambda value: type(value) in (int, float)).astype(bool)
    trials = trials[trials.status.isin(FINISHED) & numeric].astype({"value": float})
    rows = []
    for panel, part in groups(trials.dropna(subset="value"), PANEL):
        spaces = results.cells.space[part.cell_id.unique()]
        spans = [space[key] for space in spaces if "low" in space.get(key, ())]
        if any(span.get("log") for span in spans) and part.value.max() > 0:
            part = part[part.value > 0]  # a default of 0 has no place on the axis
        ends = [*part.value, *(span[end] for span in spans for end in ("low", "high"))]
        low, high = min(ends), max(ends)
        log = low > 0 and (any(span.get("log") for span in spans) if spans else high > 20 * low)
        if low == high:
            low, high = low - (abs(low) or 1) / 2, high + (abs(high) or 1) / 2
        edges = (np.geomspace if log else np.linspace)(low, high, bins + 1)
        for optimizer, values in part.groupby("optimizer", sort=False).value:
            counts, _ = np.histogram(values, edges)
            cell = panel | {"optimizer": optimizer, "setting": key, "log": log}
            rows += [
                cell | {"low": edges[i], "high": edges[i + 1], "trials": counts[i]}
                for i in range(bins)
            ]
    return pd.DataFrame(rows)
