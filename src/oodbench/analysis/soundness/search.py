"""Was every cell tuned widely enough, for long enough, and as much as its rivals?"""

from collections.abc import Mapping
from typing import Any

import numpy as np

from oodbench.analysis.labels import count, groups
from oodbench.analysis.ranges import position, tried, widest_gap
from oodbench.analysis.selection import planned_seeds, searches, take, unvalidated
from oodbench.analysis.soundness.evidence import Evidence, Outcome, skipped
from oodbench.analysis.statistics import spearman
from oodbench.store.journal import FINISHED

MAX_GAP = 0.5  # of a range
EDGE = 0.1  # of a range
MIN_BUDGET = 0.9  # of the largest on the same dataset and domain
LATE_GAIN = 0.01  # accuracy
LATE_GAIN_RELATIVE = 0.05  # of an error

_NO_RANGES = skipped("The study records no searched ranges with finished trials.")


def coverage(study: Evidence) -> Outcome:
    flaws, shares = [], []
    for cell, key, span, values in tried(study.results):
        share = 0.0
        if "choices" in span:
            seen = values.tolist()
            if untried := [str(choice) for choice in span["choices"] if choice not in seen]:
                flaws.append(f"{study.names[cell]}: {key} never took {', '.join(untried)}")
        else:
            share, low, high = widest_gap(values, span)
            if share > MAX_GAP:
                flaws.append(
                    f"{study.names[cell]}: no trial has {key} between {low:.3g} and {high:.3g}, "
                    f"{share:.0%} of its range"
                )
        shares.append(share)
    if not shares:
        return _NO_RANGES
    return Outcome(
        flaws,
        f"Over {count(len(shares), 'range')}, the widest untried stretch is {max(shares):.0%}.",
        "Raise search.trials, or narrow the range to the part that you mean to claim.",
    )


def range_edge(study: Evidence) -> Outcome:
    """One winner in five lies near an edge by chance, so the scores must also point that way."""
    flaws, ranges, near = [], 0, 0
    winners = study.winners.groupby("cell_id").groups
    merit = study.points.merit[~unvalidated(study.results)[study.points.index]]
    for cell, key, span, values in tried(study.results):
        values = values[values.index.isin(merit.index)]
        best = values[values.index.isin(winners.get(cell, []))]
        if "choices" in span or best.empty:
            continue
        ranges += 1
        for end, side in (("low", -1), ("high", 1)):
            at_edge = side * (position(best, span) - 0.5) >= 0.5 - EDGE
            if _is_limit(span, end, values.dtype.kind == "i") or at_edge.mean() < 0.5:
                continue
            near += 1
            _, trend, _ = spearman(side * values.astype(float), merit[values.index], alpha=0.02)
            if trend > 0 or (at_edge.all() and len(best) >= 3):
                flaws.append(
                    f"{study.names[cell]}: {key} wins at {np.median(best[at_edge]):.3g}, by the "
                    f"{end} end ({span[end]:.3g}), in {at_edge.sum()} of {count(len(best), 'seed')}"
                )
    if not ranges:
        return _NO_RANGES
    return Outcome(
        flaws,
        f"In {near} of {count(ranges, 'range')} the winner is near an end, and in none do the "
        "scores clearly rise towards it."
        if near
        else f"The winners lie inside their {count(ranges, 'range')}.",
        "Widen the range on that side: the best setting may lie beyond it.",
    )


def _is_limit(span: Mapping[str, Any], end: str, integer: bool) -> bool:
    """Is there nothing to widen to? A rate stops at 0 and 1, and a count at 1."""
    if end == "low":
        return span["low"] == 0 or (integer and span["low"] == 1)
    return not span.get("log") and 0.99 <= span["high"] <= 1


def equal_budgets(study: Evidence) -> Outcome:
    results, flaws, compared = study.results, [], []
    spent = results.trials[results.trials.status.isin(FINISHED)].groupby(["cell_id", "seed"]).size()
    planned = planned_seeds(results)
    for _, cells in groups(results.cells, ["dataset", "test_domain"]):
        seeds = sorted({seed for cell in cells.index for seed in planned[cell]})
        if len(cells) < 2 or not seeds:
            continue
        budgets = [(spent.get((cell, s), 0), cell, s) for cell in cells.index for s in seeds]
        compared += [n for n, _, _ in budgets]
        most = {seed: max(b for b in budgets if b[2] == seed) for seed in seeds}
        short = {c: (n, s) for n, c, s in sorted(budgets)[::-1] if n < MIN_BUDGET * most[s][0]}
        flaws += [
            f"{study.names[cell]} has {count(n, 'trial')} for seed {seed}, against "
            f"{most[seed][0]} for {study.names[most[seed][1]]}"
            for cell, (n, seed) in short.items()
        ]
    if not any(compared):
        return skipped("No two cells with finished trials share a dataset and a held-out domain.")
    low, high = min(compared), max(compared)
    return Outcome(
        flaws,
        f"Every cell has {count(low, 'trial') if low == high else f'{low} to {high} trials'} "
        "per seed.",
        "Run the study again to finish it. Until then, trust `--table compare`, which cuts both "
        "sides to the shorter search.",
    )


def still_improving(study: Evidence) -> Outcome:
    gains: dict[str, list[float]] = {}
    points = study.points[~unvalidated(study.results)[study.points.index]]
    for cell, _, _, leaders in searches(study.results, points):
        if len(leaders) >= 4 and isinstance(study.results.cells.search[cell], str):
            before, after = take(points, "merit", leaders[[len(leaders) * 3 // 4 - 1, -1]])
            scale = 1 if study.results.cells.higher_is_better[cell] else abs(before) or 1
            if np.isfinite(after - before):
                gains.setdefault(cell, []).append((after - before) / scale)
    if not gains:
        return skipped("No search has four finished trials with validation scores.")
    flaws = []
    for cell, by_seed in gains.items():
        gain, accuracy = np.median(by_seed), study.results.cells.higher_is_better[cell]
        if gain > (LATE_GAIN if accuracy else LATE_GAIN_RELATIVE):
            size = f"{100 * gain:.1f} points" if accuracy else f"{gain:.0%}"
            flaws.append(f"{study.names[cell]}: the last quarter of the trials gained {size}")
    return Outcome(
        flaws,
        f"In {count(len(gains), 'cell')}, the last quarter of the trials gained little.",
        "Raise search.trials and run the study again: it continues where it stopped.",
    )
