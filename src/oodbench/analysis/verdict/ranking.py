"""The answer to a study's question: a row for each contender, and a row for each comparison."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pandas as pd

from oodbench.analysis.labels import ALL, groups
from oodbench.analysis.verdict.contest import Contest, reversed_pairs
from oodbench.analysis.verdict.decision import BETTER, EQUIVALENT, WORSE, Gaps, decide
from oodbench.spec.compare import CONTENDERS
from oodbench.store.results import LABELS

ASIDE = 0.1  # of the question's alpha: what all comparisons outside the question have between them
_GAP = ["second", "difference", "low", "high", "improvement", "p", "p_holm", "outcome"]


def ranking(contest: Contest) -> pd.DataFrame:
    """Return the contenders, best first, each against the baseline or else the best other."""
    table = contest.standings.join(_costs(contest)).rename_axis("first").reset_index()
    gaps = both_ways(contest)
    up = 1 if contest.higher_is_better else -1
    lead = table["first"].map(gaps.difference.groupby(gaps["first"]).mean())
    order = pd.DataFrame({"score": -up * table.ood_score, "lead": -up * lead.astype(float)})
    table = table.loc[order.sort_values(["score", "lead"]).index]

    place = {name: i for i, name in enumerate(table["first"])}
    gaps = gaps[gaps["second"].isin(place)]
    if len(contest.baselines) < len(place):
        gaps = gaps[~gaps["first"].isin(contest.baselines)]
    gaps = gaps.sort_values("second", key=lambda names: names.map(place)).drop_duplicates("first")
    table = table.merge(gaps[["first", *_GAP, "seeds_needed"]], how="left")
    table.insert(0, "rank", np.arange(1, len(table) + 1))
    table.insert(2, "baseline", table["first"].isin(contest.baselines))
    table = _labelled(contest, table)
    if (key := contest.question.between) in CONTENDERS:
        table[key] = table["first"].map(contest.cells.groupby("contender").entry.first())
    return table


def both_ways(contest: Contest) -> pd.DataFrame:
    """Return each decided pair twice, once from the side of each contender."""
    if contest.decided.empty:
        figures = pd.DataFrame(columns=["first", *_GAP, "seeds_needed"], dtype=float)
        return figures.astype(dict.fromkeys(["first", "second", "outcome"], str))
    return pd.concat([contest.decided, reversed_pairs(contest.decided)], ignore_index=True)


def compare(contests: Sequence[Contest]) -> pd.DataFrame:
    """Return the comparisons in each context and then over all, where the last are the `asked`.

    The others only describe, so they are held to a stricter level, which they all share.
    """
    aside = [(p, p.measured) for contest in contests for p in _parts(contest) if p.measured]
    tables = []
    if aside:
        table = pd.concat([_labelled(part, rows) for part, (rows, _) in aside], ignore_index=True)
        gaps = Gaps.joined([gaps for _, (_, gaps) in aside])
        alpha = ASIDE * sum(contest.alpha for contest in contests)
        decision = decide(gaps, table.margin.to_numpy(), table.higher_is_better.to_numpy(), alpha)
        half = gaps.half_width()
        table = table.assign(**decision._asdict(), asked=False)
        tables.append(table.assign(low=gaps.mean - half, high=gaps.mean + half))
    tables += [_labelled(c, c.decided).assign(asked=True) for c in contests if len(c.decided)]
    if not tables:
        return pd.DataFrame()
    table = pd.concat(tables, ignore_index=True)
    ahead = table["first"].where(table.outcome == BETTER, table["second"])
    significant = table.outcome.isin([BETTER, WORSE])
    otherwise = np.select(
        [table.outcome == EQUIVALENT, table.p.isna()],
        [EQUIVALENT, "too few seeds"],
        "no clear difference",
    )
    return table.assign(
        significant=significant, verdict=(ahead + " is better").where(significant, otherwise)
    )


def _parts(contest: Contest) -> Iterator[Contest]:
    """Yield each context alone, and the mean over test sets for each algorithm or optimizer."""
    cells = contest.cells
    if len(contest.contexts) > 1:
        yield from (contest.within(part) for _, part in groups(cells, LABELS))
    if len(cells[["algorithm", "optimizer"]].drop_duplicates()) > 1:
        for _, part in groups(cells, ["algorithm", "optimizer"]):
            if len(part[["dataset", "test_domain"]].drop_duplicates()) > 1:
                yield contest.within(part)


def _labelled(contest: Contest, table: pd.DataFrame) -> pd.DataFrame:
    """Put the labels that the contexts share before `table`, and how to read it after."""
    cells, labels = contest.cells, {}
    for label in LABELS:
        first, *others = cells[label].unique()
        labels[label] = ALL if others else first
    if ALL in (labels["dataset"], labels["test_domain"]):
        labels |= {"dataset": ALL, "test_domain": ""}
    reading: dict[str, Any] = {"margin": contest.margin}
    reading |= {key: cells[key].iloc[0] for key in ("higher_is_better", "unit", "unlabeled")}
    before = pd.DataFrame({**labels, "between": contest.question.between}, table.index)
    return pd.concat([before, table, pd.DataFrame(reading, table.index)], axis=1)


def _costs(contest: Contest) -> pd.DataFrame:
    """Return what one search of each contender took, on average."""
    trials = contest.scoreboard.results.trials
    trials = trials[trials.status != "running"].join(contest.cells.contender, on="cell_id")
    costs = trials[["updates", "gradients"]].astype(float).assign(trials=1.0)
    searches = costs.groupby([trials.contender, trials.cell_id, trials.seed]).sum(min_count=1)
    return searches.groupby(level=0).mean()[["trials", "updates", "gradients"]]
