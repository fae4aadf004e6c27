"""Did the trials learn, and is each winner what its label says?"""

import numpy as np
import pandas as pd

from oodbench.analysis.labels import count
from oodbench.analysis.selection import is_accuracy
from oodbench.analysis.soundness.evidence import Evidence, Judgement, skipped

MAX_LOST = 0.25  # of a cell's trials
MAX_AT_CHANCE = 0.5  # of a cell's trials
CHANCE_MARGIN = 0.02  # accuracy
CONSTANT = 0.99  # of the predictions on a split
OTHER_ROWS = 10  # outside a split's commonest class, for that to show a collapse


def diverged(evidence: Evidence) -> Judgement:
    ended = evidence.results.trials[evidence.results.trials.status != "running"]
    if ended.empty:
        return skipped("No trial has ended.")
    return _too_many(
        evidence,
        ended.status.isin(["diverged", "failed"]),
        MAX_LOST,
        "diverged or failed",
        "See the causes with `oodbench status`. If trials diverge, lower the top of the "
        "learning rate's range or clip gradients.",
    )


def chance_level(evidence: Evidence) -> Judgement:
    points, splits = evidence.points, evidence.results.splits
    majority = splits[splits.role == "val"].groupby("cell_id").majority.mean()
    metric = points.cell_id.map(evidence.results.cells.id_metric).fillna("accuracy")
    commonest = points.cell_id.map(majority).astype(float).where(metric == "accuracy")
    chance = np.fmax(1 / points.classes.astype(float), commonest)
    known = is_accuracy(points, "id_") & ~metric.isin(["auroc", "macro_f1"])
    known &= chance.notna() & points.id_score.notna()
    if not known.any():
        return skipped("The study has no ID accuracies with a known number of classes.")
    # Where one class is nearly everything, two points above it is a real gain.
    margin = np.minimum(CHANCE_MARGIN, (1 - chance) / 10)
    return _too_many(
        evidence,
        (points.id_score <= chance + margin)[known],
        MAX_AT_CHANCE,
        "are no better than guessing the commonest class",
        "Most of this search was wasted. Move its ranges to where trials learn, or train longer.",
    )


def _too_many(
    evidence: Evidence, bad: pd.Series, limit: float, what: str, advice: str
) -> Judgement:
    counts = bad.groupby(evidence.results.trials.cell_id, sort=False).agg(["sum", "size"])
    shares = counts["sum"] / counts["size"]
    return Judgement(
        [
            f"{evidence.names[cell]}: {n} of {count(total, 'trial')} {what}"
            for cell, n, total in counts[shares > limit].itertuples()
        ],
        f"{bad.sum():,} of {count(len(bad), 'trial')} {what}"
        + (f"; at most {shares.max():.0%} of a cell." if bad.any() else "."),
        advice,
    )


def constant_predictor(evidence: Evidence) -> Judgement:
    shares = evidence.results.metric_at(evidence.winners, "top_share")
    shares = shares.merge(evidence.winners[["trial_id", "cell_id", "seed", "ood_score"]])
    splits = evidence.results.splits
    shares = shares.merge(
        splits[splits.role.isin(["val", "test"])], on=["cell_id", "seed", "split"]
    )
    if shares.empty:
        return skipped("The study does not record which classes its winners predict.")
    # A split of nearly one class is rightly predicted as one, and a tiny one may be by chance.
    others = 1 - shares.majority.fillna(0)
    telling = (1 - shares.value <= others / 10) & (
        others * shares["size"].fillna(1e9) >= OTHER_ROWS
    )
    # No model can predict a class that training lacks.
    notes = evidence.results.notes
    unseen = shares.cell_id.isin(notes.cell_id[notes.kind == "unseen-classes"])
    constant = shares[(shares.value >= CONSTANT) & telling & ~(unseen & (shares.role == "test"))]
    constant = constant.sort_values("role", kind="stable").drop_duplicates("trial_id")
    return Judgement(
        [
            f"{evidence.names[row.cell_id]}, seed {row.seed}: the winner predicts one class for "
            f"{row.value:.0%} of {row.split}"
            + (f", where the majority baseline is {row.majority:.1%}" if row.majority > 0 else "")
            + f" (its OOD score is {row.ood_score:.1%})"
            for row in constant.itertuples()
        ],
        "No winner gives nearly every row of a split to one class, where the rows have several.",
        "Such a score measures the class balance, not generalisation. Report it as a collapse, "
        "and search lower learning rates or penalty weights.",
    )


def penalty(evidence: Evidence) -> Judgement:
    penalised = evidence.winners[evidence.winners.penalty_from.notna()]
    if penalised.empty:
        return skipped("No winner records a penalty that starts during training.")
    return Judgement(
        [
            f"{evidence.names[row.cell_id]}, seed {row.seed}: the winner is from step {row.step}, "
            f"before its penalty began at step {row.penalty_from:.0f}"
            for row in penalised[penalised.step < penalised.penalty_from].itertuples()
        ],
        f"All {count(len(penalised), 'penalised winner')} trained under the full penalty.",
        "These results are close to ERM under another name. Report them with `--select last`, or "
        'run a new study without search.space = "domainbed", with `anneal` before the last step.',
    )
