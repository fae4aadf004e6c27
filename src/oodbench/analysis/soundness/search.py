"""Was every cell tuned widely enough, for long enough, and as much as its rivals?"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
from scipy import special

from oodbench.analysis.labels import count, groups
from oodbench.analysis.ranges import position, reached, tried, widest_gap
from oodbench.analysis.selection import planned_seeds, searches, take, unvalidated, whole_space
from oodbench.analysis.soundness.evidence import Evidence, Judgement, skipped
from oodbench.analysis.statistics import ALPHA, spearman
from oodbench.store.journal import FINISHED
from oodbench.store.results import SHARE

MAX_GAP = 0.5  # of a range
ENOUGH_TRIALS = 10  # of a cell, to cover a range
EDGE = 0.1  # of a range
MIN_BUDGET = 0.9  # of the largest on the same dataset and domain
GAIN = 0.01  # that matters, in a share such as accuracy
RELATIVE_GAIN = 0.05  # of any other score

_NO_RANGES = skipped("The study records no searched ranges with finished trials.")


def coverage(evidence: Evidence) -> Judgement:
    flaws, shares, ranges = [], [], evidence.results.cells.space.map(len).sum()
    for cell, key, span, values in tried(evidence.results):
        share = 0.0
        if "choices" in span:
            seen = values.tolist()
            if untried := [str(choice) for choice in span["choices"] if choice not in seen]:
                flaws.append(f"{evidence.names[cell]}: {key} never took {', '.join(untried)}")
        else:
            share, low, high = widest_gap(values, span)
            # Among many ranges, enough random draws still leave a wide gap in one by chance.
            luck = (len(values) + 1) * (1 - share) ** len(values) * ranges > ALPHA
            if share > MAX_GAP and not (luck and len(values) >= ENOUGH_TRIALS):
                flaws.append(
                    f"{evidence.names[cell]}: no trial has {key} between {low:.3g} and {high:.3g}, "
                    f"{share:.0%} of its range"
                )
        shares.append(share)
    if not shares:
        return _NO_RANGES
    return Judgement(
        flaws,
        f"Over {count(len(shares), 'range')}, the widest untried stretch is {max(shares):.0%}.",
        "Raise search.trials, or narrow the range to the part that you mean to claim.",
    )


def range_edge(evidence: Evidence) -> Judgement:
    """Winners lie near some edge by chance, so the scores must also rise there, and by enough."""
    winners = evidence.winners.groupby("cell_id").groups
    points = evidence.points[~unvalidated(evidence.results)[evidence.points.index]]
    ranges = [
        (cell, key, reached(values, span), values[values.index.isin(points.index)])
        for cell, key, span, values in tried(evidence.results)
        if "choices" not in span and values.index.isin(points.index).any()
    ]
    flaws, near = [], 0
    for cell, key, span, values in ranges:
        place = pd.Series(position(values, span), values.index)
        best, trials = place.index.isin(winners[cell]), points.loc[values.index]
        for end, side in (("low", -1), ("high", 1)):
            at_edge = np.isfinite(place) & (side * (place - 0.5) >= 0.5 - EDGE)
            # Validation prefers the weakest and the latest penalty, and beyond those lies ERM.
            written = evidence.results.cells.definition[cell].get(key) or {}
            of_steps = isinstance(written.get(end), str)  # such as "0.5 of steps"
            closed = key.startswith("algorithm.") and (end == "low" or of_steps)
            closed |= _is_limit(span, end, values.dtype.kind == "i")
            if closed or at_edge[best].mean() < 0.5:
                continue
            near += 1
            _, trend, _ = spearman(side * place, trials.merit, alpha=ALPHA / len(ranges))
            agree = special.bdtrc(at_edge[best].sum() - 1, best.sum(), at_edge.mean())
            inside = trials.merit.mask(at_edge).groupby(trials.seed).max()
            gain = _gain(evidence, cell, inside, trials.merit.groupby(trials.seed).max()).median()
            if (trend > 0 or agree < ALPHA / 2 / len(ranges)) and gain > 1:
                flaws.append(
                    f"{evidence.names[cell]}: {key} wins at {values[best & at_edge].median():.3g}, "
                    f"by the {end} end ({span[end]:.3g}), in {at_edge[best].sum()} of "
                    f"{count(best.sum(), 'seed')}"
                )
    if not ranges:
        return _NO_RANGES
    return Judgement(
        flaws,
        f"In {near} of {count(len(ranges), 'range')} the winner is near an end, and in none do the "
        "scores clearly rise towards it."
        if near
        else f"The winners lie inside their {count(len(ranges), 'range')}.",
        "The best setting may lie beyond that end. Widen a range that you wrote; for a default "
        "one, raise search.trials, and the search moves on.",
    )


def _gain(evidence: Evidence, cell: str, before: Any, after: Any) -> Any:
    """Return a rise in merit, where 1 is the least that matters."""
    if evidence.results.cells.val_unit[cell] == SHARE:
        return (after - before) / GAIN
    return (after - before) / np.maximum(np.abs(before), 1e-12) / RELATIVE_GAIN


def _is_limit(span: Mapping[str, Any], end: str, integer: bool) -> bool:
    """Is there nothing to widen to? A rate stops at 0 and 1, and a count at 1."""
    if span[end] == span.get("floor" if end == "low" else "ceiling"):
        return True
    if end == "low":
        return span["low"] == 0 or (integer and span["low"] == 1)
    return not span.get("log") and 0.99 <= span["high"] <= 1


def equal_budgets(evidence: Evidence) -> Judgement:
    results, flaws, compared = evidence.results, [], []
    spent = results.trials[results.trials.status.isin(FINISHED)].groupby(["cell_id", "seed"]).size()
    planned, whole = planned_seeds(results), whole_space(results)
    for _, cells in groups(results.cells, ["dataset", "test_domain"]):
        seeds = sorted({seed for cell in cells.index for seed in planned[cell]})
        if len(cells) < 2 or not seeds:
            continue
        budgets = [(spent.get((cell, s), 0), cell, s) for cell in cells.index for s in seeds]
        compared += [n for n, _, _ in budgets]
        most = {seed: max(b for b in budgets if b[2] == seed) for seed in seeds}
        short = {
            c: (n, s)
            for n, c, s in sorted(budgets)[::-1]
            if n < min(whole[c], MIN_BUDGET * most[s][0])
        }
        flaws += [
            f"{evidence.names[cell]} has {count(n, 'trial')} for seed {seed}, against "
            f"{most[seed][0]} for {evidence.names[most[seed][1]]}"
            for cell, (n, seed) in short.items()
        ]
    if not any(compared):
        return skipped("No two cells with finished trials share a dataset and a held-out domain.")
    low, high = min(compared), max(compared)
    return Judgement(
        flaws,
        f"Every cell has {count(low, 'trial') if low == high else f'{low} to {high} trials'} "
        "per seed.",
        "Run the study again to finish it. Until then, trust the gaps of `--table ranking`, "
        "for which both sides are cut to the shorter search.",
    )


def still_improving(evidence: Evidence) -> Judgement:
    """One search in four finds its winner late by chance, so more than that must."""
    gains: dict[str, list[float]] = {}
    late = 1 / 4  # of the trials: more in a search that does not divide by four
    points, whole = (
        evidence.points[~unvalidated(evidence.results)[evidence.points.index]],
        whole_space(evidence.results),
    )
    for cell, _, _, leaders in searches(evidence.results, points):
        if 4 <= len(leaders) < whole[cell] and isinstance(evidence.results.cells.search[cell], str):
            early = len(leaders) * 3 // 4
            before, after = take(points, "merit", leaders[[early - 1, -1]])
            late = max(late, 1 - early / len(leaders))
            if np.isfinite(after - before):
                gains.setdefault(cell, []).append(_gain(evidence, cell, before, after))
    if not gains:
        return skipped("No search has four finished trials with validation scores.")

    def by_chance(found: Sequence[float]) -> float:
        return special.bdtrc(sum(gain > 1 for gain in found) - 1, len(found), late)

    everywhere = by_chance([gain for found in gains.values() for gain in found]) < ALPHA / 5
    flaws = []
    for cell, by_seed in gains.items():
        gain = np.median(by_seed)
        if gain > 1 and (everywhere or by_chance(by_seed) < ALPHA / len(gains)):
            share = evidence.results.cells.val_unit[cell] == SHARE
            size = f"{100 * GAIN * gain:.1f} points" if share else f"{RELATIVE_GAIN * gain:.0%}"
            flaws.append(f"{evidence.names[cell]}: the last quarter of the trials gained {size}")
    return Judgement(
        flaws,
        f"In {count(len(gains), 'cell')}, the last quarter of the trials gained no more than luck "
        "explains.",
        "Raise search.trials and run the study again: it continues where it stopped.",
    )
