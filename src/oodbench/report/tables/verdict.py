"""The answer to a study's question: in a sentence, as a ranking, and pair by pair."""

import math
from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import pandas as pd

from oodbench.analysis.labels import count, some
from oodbench.analysis.verdict import ranking as analysis
from oodbench.analysis.verdict.contest import Contest
from oodbench.analysis.verdict.decision import BETTER, EQUIVALENT, UNDECIDED, WORSE
from oodbench.report.tables import (
    MISSING,
    Table,
    figure,
    label_columns,
    score,
    scores,
    stamped,
    units,
    with_error,
)
from oodbench.report.tables.caveats import caveats
from oodbench.report.tables.paper import domains
from oodbench.report.tables.subjects import place_of, subject
from oodbench.report.view import NothingToShowError, View, once_per_view
from oodbench.store.results import SHARE


def ranking(view: View) -> Table:
    parts = [data for _, data in view.rankings]
    shown = {}
    for contest, data in view.rankings:
        columns = {
            "": data["rank"],
            contest.question.between: data["first"],
            "OOD": scores(data, "ood_score", "ood_high"),
        }
        if data["second"].notna().any():
            columns |= {"against": data["second"].fillna(MISSING), **_gap_columns(data)}
            columns["outcome"] = data.outcome.fillna(MISSING).mask(data.baseline, "baseline")
        columns |= {"seeds": data.seeds, "trials": _counts(data.trials)}
        columns |= {c: _counts(data[c]) for c in ("updates", "gradients") if data[c].any()}
        shown[f"Ranking of the {subject(view, contest)}"] = pd.DataFrame(columns)
    notes = [
        *view.notes(),
        f"{units(view)} ± is a 95% interval. The cost is that of one search.",
        *_method(view),
        *caveats(view),
    ]

    def for_paper() -> Table:
        """Each held-out domain's scores, and then the gaps."""
        table, joined = domains(view), {}
        for (title, scored), ranked in zip(table.shown.items(), shown.values(), strict=True):
            gaps = ranked.filter(["against", "gap", "outcome"]).reset_index(drop=True)
            joined[title] = pd.concat([scored, gaps], axis=1)
        return replace(table, shown=joined, notes=[*table.notes, *_method(view)], lead=answer(view))

    data = _stamped(view, pd.concat(parts))
    return Table(data, shown, notes, "Ranking", answer(view), for_paper=for_paper)


def compare(view: View) -> Table:
    data = analysis.compare(view.contests)
    if data.empty:
        raise NothingToShowError(
            f"No two {view.contests[0].question.noun} have results on the same dataset and seed "
            f"under the {view.rule.name} rule."
        )
    shown = {}
    for title, rows in (("The question", data[data.asked]), ("In detail", data[~data.asked])):
        if rows.empty:
            continue
        columns = {"first": rows["first"], "second": rows["second"], **_gap_columns(rows)}
        if not rows.asked.any():
            columns.pop("seeds needed", None)
            columns["outcome"] = rows.outcome.replace(UNDECIDED, "")
        else:
            columns["p (Holm)"] = ["<0.001" if p < 0.001 else figure(p, ".3f") for p in rows.p_holm]
        columns["P(better)"] = [figure(p, ".2f") for p in rows.improvement]
        title, labels = label_columns(title, rows)
        shown[title] = pd.DataFrame(labels | columns | {"seeds": rows.seeds, "trials": rows.budget})
    notes = [
        *view.notes(),
        f"{units(view)} The gap is first − second in OOD score, ± its 95% interval. P(better) is "
        "the chance that a run of the first beats a run of the second.",
        *_method(view),
    ]
    if data["first"].eq("non-adaptive").any():
        notes.append("A family is represented by the member that validation picks.")
    if not data.asked.all():
        notes.append(
            "The details describe. Their intervals are uncorrected, and they have an outcome only "
            f"at {analysis.ASIDE:.0%} of the question's level. To ask about one, filter the study."
        )
    return Table(_stamped(view, data), shown, notes, "Comparisons")


def question(view: View) -> str:
    """Ask what `answer` answers."""
    asked = {contest.question.noun: contest.question.baseline for contest in view.contests}
    parts = [f"the {noun}" + f" (against {name})" * bool(name) for noun, name in asked.items()]
    return f"With equal tuning, which of {', and which of '.join(parts)} does best under shift?"


@once_per_view
def answer(view: View) -> str:
    """Say in one sentence who won, by how much, and how surely."""
    clauses = [clause for ranked in view.rankings for clause in _clause(view, *ranked)]
    if not clauses:
        return "No result yet."
    seen = f"Selected with the test domain ({view.rule.name})" * view.rule.sees_test
    lead = ", ".join(filter(None, [seen, view.results.metric and f"by {view.results.metric}"]))
    text = "; ".join(clauses)
    text = f"{lead}, {text}" if lead else text
    return f"{text[0].upper()}{text[1:]}."


def _clause(view: View, contest: Contest, table: pd.DataFrame) -> Iterator[str]:
    gaps = analysis.both_ways(contest)
    leader = table.iloc[0]
    gaps = gaps[gaps["first"] == leader["first"]].set_index("second")
    rivals = [name for name in table["first"] if name in gaps.index]
    if not rivals:
        if not math.isnan(leader.ood_score):
            [text] = scores(table.head(1), "ood_score", "ood_high")
            yield (
                f"with nothing to compare it with, {leader['first']} scores {text} out of "
                f"distribution{place_of(view, contest)} ({count(leader.seeds, 'seed')})"
            )
        return
    gap, first, second = gaps.loc[rivals[0]], leader["first"], rivals[0]
    named = f"the baseline {second}" if second in contest.baselines else second
    if gap.difference and (gap.difference > 0) != contest.higher_is_better:
        first, named = named, first  # once the searches are cut to one length
    points = " points" * (leader.unit == SHARE)
    size = with_error(abs(gap.difference), gap.high - gap.difference, leader.unit) + points
    tested = not math.isnan(gap.high)
    surely = f"({'95% interval, ' * tested}{count(gap.seeds, 'seed')})"
    among = f"among the {contest.question.noun}{place_of(view, contest)}"
    if gap.outcome in (BETTER, WORSE):
        text = f"{among}, {first} is better than {named} by {size} {surely}"
    elif gap.outcome == EQUIVALENT:
        text = (
            f"{among}, {first} and {named} are equivalent: their gap of {size} {surely} is within "
            f"the margin of {score(contest.margin, leader.unit)}"
        )
    else:
        if math.isnan(gap.seeds_needed):
            need = "more seeds are unlikely to settle"
        elif tested:
            need = f"about {gap.seeds_needed:,.0f} seeds would settle"
        else:
            need = f"takes at least {gap.seeds_needed:.0f} seeds to judge"
        text = f"{among} it is undecided: {first} leads {named} by {size} {surely}, which {need}"
    others = gaps.outcome[rivals[1:]]
    if len(beaten := others.index[others == BETTER]):
        whom = " and ".join(beaten) if len(beaten) < 3 else f"{len(beaten)} others"
        link = "and" if gap.outcome == BETTER else f"though {leader['first']} is"
        text += f", {link} better than {whom}"
    if gap.outcome == BETTER and len(close := others.index[others != BETTER]):
        text += f", but is not clearly ahead of {some(close, 1).replace('; and', ' and')}"
    yield text


def _gap_columns(data: pd.DataFrame) -> dict[str, object]:
    columns = {"gap": scores(data, "difference", "high", sign="+"), "outcome": data.outcome}
    if (undecided := data.outcome == UNDECIDED).any():
        needed = pd.Series(_counts(data.seeds_needed), data.index)
        columns["seeds needed"] = needed.where(undecided, "")
    return columns


def _counts(values: pd.Series) -> list[str]:
    return [figure(value, ",.0f") for value in values]


def _stamped(view: View, data: pd.DataFrame) -> pd.DataFrame:
    return stamped(data.astype({"seeds_needed": "Int64"}), view.rule)


def _method(view: View) -> Iterator[str]:
    """Say how the outcomes were reached, and what in this study bears on them."""
    decided = [contest for contest in view.contests if len(contest.decided)]
    results, found = view.results, view.scoreboard
    if decided:
        margins = dict.fromkeys(score(c.margin, c.cells.unit.iloc[0]) for c in decided)
        pairs = count(sum(len(c.decided) - c.repeats for c in decided), "comparison")
        looks = " and for adding seeds until decided" * bool(decided[0].question.max_seeds)
        yield (
            f'A gap is "better" or "worse" if its interval is clear of 0, and "equivalent" if that '
            f"lies within ±{' or ±'.join(margins)}. Its interval allows for {pairs}{looks}."
        )
        pairwise = pd.concat(contest.decided for contest in decided)
        if (pairwise.seeds_needed.isna() & (pairwise.outcome == UNDECIDED)).any():
            yield (
                "Where no number of seeds is named, the test rows are too few for so small a gap. "
                "Add held-out domains or test data, or widen compare.margin."
            )
        if pairwise.cut.any():
            yield "For a gap, a longer search is cut to its rival's number of trials."
    stored = np.isin(np.arange(len(results.cells)), list(found.influence))
    scored, bounded = found.spent[:-1].any(1), np.isfinite(found.size_bound[:-1])
    for cells, text in (
        (stored, "Intervals count the luck of the seeds and of the test rows"),
        (~stored & bounded, "The test rows' luck is bounded from their number, for lack of rows"),
        (
            ~stored & ~bounded,
            "Intervals leave out the test rows' luck, which the study cannot show",
        ),
    ):
        if (cells := cells & scored).any():
            datasets = some(results.cells.dataset[cells].unique())
            yield f"{text}." if (cells == scored).all() else f"{text}, on: {datasets}."
    if len(lost := np.argwhere((found.lost > 0) & (found.lost == found.spent))):
        names = (f"{view.names[results.cells.index[c]]}, seed {found.seeds[s]}" for c, s in lost)
        yield f"Every trial diverged, which counts as chance or the worst score, in: {some(names)}."
    for contest in view.contests:
        table = contest.standings
        if len(partial := table.index[table.ood_score.isna() & (table.contexts > 0)]):
            yield f"No mean, for lack of some cells, and gaps only where both ran: {some(partial)}."
