"""Measure how often a verdict is wrong, and how often a real gap is found, in simulated studies.

    python benchmarks/verdicts.py [STUDIES]

Beside each figure is that of release 0.1: a paired t test for every domain and for their mean,
with Holm's correction over them all, and no verdict of equivalence.
"""

import sys
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
from scipy import special

from oodbench.analysis.statistics import ALPHA, holm
from oodbench.analysis.verdict.decision import Gaps, alpha_per_look, decide, stages
from oodbench.analysis.verdict.row_noise import shared_variance
from oodbench.analysis.verdict.seed_noise import Noise, seed_noise
from oodbench.report.formats import render

ACCURACY, CHANCE = 0.75, 0.1
SD = 0.01  # of one search's OOD score
TRIALS = 8


@dataclass(frozen=True)
class Design:
    contenders: int = 3
    domains: int = 4
    seeds: int = 3
    max_seeds: int | None = None
    gap: float = 0  # of the first contender over the others, in SD
    margin: float = 0
    noisy: float = 1  # the last contender's spread, in SD
    noisy_domain: float = 1
    noisy_cell: float = 1
    rows: int = 0  # of each test set; 0 for one so large that it adds no noise
    diverge: float = 0  # the chance that a trial does
    carried: float = 0  # the share of a search's variance that is the same on every domain
    same_draws: bool = False  # the store shows that the domains tried the same settings


def population(design, random):
    """Return [contenders, domains, seeds]: each winner's accuracy on unlimited test rows."""
    shape = design.contenders, design.domains, design.max_seeds or design.seeds
    luck = np.sqrt(1 - design.carried) * random.normal(size=shape)
    luck += np.sqrt(design.carried) * random.normal(size=(shape[0], 1, shape[2]))
    if design.diverge:
        merit = random.normal(size=(*shape, TRIALS))
        best = np.where(random.random(merit.shape) < design.diverge, -np.inf, merit).max(-1)
        luck = 0.6 * luck + best - 1
    luck[-1] *= design.noisy
    luck[:, 0] *= design.noisy_domain
    luck[-1, 0] *= design.noisy_cell
    luck[0] += design.gap
    split = random.normal(size=shape[1:])  # a seed's split of the data is everyone's
    scores = ACCURACY + SD * (luck + split)
    return np.where(np.isfinite(scores), scores.clip(0.01, 0.99), CHANCE)


def on_rows(design, scores, random):
    """Return who is right on each row. A row is hard for all, for one contender, or by luck."""
    contenders, domains, _ = scores.shape
    hard = 0.9 * random.normal(size=(domains, 1, design.rows))
    hard = hard + 0.25 * random.normal(size=(contenders, domains, 1, design.rows))
    hard = hard + np.sqrt(1 - 0.9**2 - 0.25**2) * random.normal(size=(*scores.shape, design.rows))
    return (hard < special.ndtri(scores)[..., None]).astype(float)


def now(design, pairs, gaps, rows):
    seeds, blocks = gaps.shape[2], np.arange(design.domains) * (not design.same_draws)
    of_rows = np.tile([0.0, np.inf], (len(pairs), 1))
    if rows is not None:
        influence = (rows - gaps[..., None]) / rows[0].size
        of_rows = np.array([shared_variance(np.hstack(one)) for one in influence])
    noise = seed_noise(gaps, np.ones(design.domains), blocks, pairs)
    found = Gaps(gaps.mean((1, 2)), np.full(len(pairs), seeds), noise, Noise(*of_rows.T))
    result = decide(found, design.margin * SD, True, alpha_per_look(design.max_seeds))
    different = np.isin(result.outcome, ["better", "worse"])
    return different, result.outcome == "equivalent", result.low, result.high


def before(design, pairs, gaps, rows):
    if design.domains > 1:
        gaps = np.concatenate([gaps, gaps.mean(1, keepdims=True)], 1)
    df, mean = gaps.shape[2] - 1, gaps.mean(2)
    se = gaps.std(2, ddof=1) / np.sqrt(df + 1)
    se[se < 1e-12] = np.nan
    p = holm(2 * special.stdtr(df, -np.abs(mean / se)).ravel()).reshape(mean.shape)
    half = se[:, -1] * special.stdtrit(df, 1 - ALPHA / 2)
    return (p < ALPHA).any(1), np.zeros(len(pairs), bool), mean[:, -1] - half, mean[:, -1] + half


def rates(design, studies, judge=now):
    """Return the shares of studies with each kind of claim, and of intervals that hold the gap."""
    random, pairs = np.random.default_rng(2024), np.c_[np.triu_indices(design.contenders, 1)]
    truth, found = SD * design.gap * (pairs[:, 0] == 0), []
    for _ in range(studies):
        scores, rows = population(design, random), None
        if design.rows:
            right = on_rows(design, scores, random)
            scores, rows = right.mean(3), right[pairs[:, 0]] - right[pairs[:, 1]]
        gaps = scores[pairs[:, 0]] - scores[pairs[:, 1]]
        for n in [design.seeds, *(n for n in stages(design.max_seeds) if n > design.seeds)]:
            seen = gaps[..., :n], None if rows is None else rows[:, :, :n]
            different, equivalent, low, high = judge(design, pairs, *seen)
            if (different | equivalent).all():
                break
        found.append(
            {
                "difference": different[truth == 0].any(),
                "equivalence": equivalent[truth != 0].any(),
                "power": different[0] and (low + high)[0] > 0,
                "coverage": np.mean((low <= truth) & (truth <= high)),
            }
        )
    return pd.DataFrame(found).mean()


CONDITIONS = {
    "two contenders": Design(2),
    "five contenders": Design(5),
    "one of three 3× as noisy": Design(noisy=3),
    "one of three 10× as noisy": Design(noisy=10),
    "the same, on one domain": Design(noisy=10, domains=1),
    "one of five 3× as noisy, one domain, five seeds": Design(5, 1, 5, noisy=3),
    "one domain 4× as noisy": Design(noisy_domain=4),
    "one cell 8× as noisy": Design(noisy_cell=8),
    "shared test sets of 2,000 rows": Design(2, rows=2000),
    "one test set of 300 rows, ten seeds": Design(2, 1, 10, rows=300),
    "40% of trials diverge": Design(diverge=0.4),
    "70% diverge, and so 6% of searches": Design(diverge=0.7),
    "seeds added, up to 20": Design(2, max_seeds=20),
    "all at once": Design(max_seeds=20, noisy=3, rows=300, diverge=0.4),
    "domains try the same settings": Design(2, carried=0.6, same_draws=True),
    "30% of luck is shared unseen": Design(2, carried=0.3),
    "60% of luck is shared unseen": Design(2, carried=0.6),
}


def row(design, studies):
    """Equivalence is tried where it is likeliest to be wrong: on a gap that equals the margin."""
    null, old_null = (rates(design, studies, judge) for judge in (now, before))
    real, old_real = (rates(replace(design, gap=2), studies, judge) for judge in (now, before))
    edge = rates(replace(design, gap=8, margin=8), studies)
    return {
        "false difference": f"{null.difference:.1%} ({old_null.difference:.1%})",
        "false equivalence": f"{edge.equivalence:.1%}",
        "coverage": f"{real.coverage:.1%} ({old_real.coverage:.1%})",
        "2 SD found": f"{real.power:.0%} ({old_real.power:.0%})",
    }


if __name__ == "__main__":
    studies = int(sys.argv[1]) if sys.argv[1:] else 3000
    table = [{"condition": name} | row(design, studies) for name, design in CONDITIONS.items()]
    print(render(pd.DataFrame(table), "markdown", f"{studies:,} studies each; 0.1 in brackets"))
