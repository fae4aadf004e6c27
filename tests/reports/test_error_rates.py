"""Quick, seeded runs of benchmarks/verdicts.py, and the parts of a verdict on their own."""

import runpy
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from sklearn import metrics

from oodbench.analysis.verdict.row_noise import influence
from oodbench.analysis.verdict.seed_noise import seed_noise

BENCHMARK = runpy.run_path(str(Path(__file__).parents[2] / "benchmarks/verdicts.py"))
Design, rates = BENCHMARK["Design"], BENCHMARK["rates"]


@pytest.mark.parametrize(
    "design",
    [
        Design(5),
        Design(noisy=10),
        Design(2, 2, 5, rows=100),
        Design(diverge=0.7),
        Design(2, max_seeds=12, noisy=3),
    ],
)
def test_false_claims_are_rare_and_intervals_hold_the_gap(design):
    null = rates(design, 300)

    assert null.difference <= 0.05
    assert null.coverage >= 0.93
    assert rates(replace(design, gap=8, margin=8), 200).equivalence <= 0.05


@pytest.mark.parametrize("contenders", [2, 5])
def test_two_standard_deviations_over_four_domains_and_three_seeds_are_found(contenders):
    assert rates(Design(contenders, gap=2), 300).power >= 0.8


def test_a_wild_contender_does_not_widen_the_gap_between_two_steady_ones():
    scores = np.random.default_rng(0).normal(size=(3, 1, 6)) * np.array([1, 1, 30])[:, None, None]
    pairs = np.array([[0, 1], [0, 2], [1, 2]])
    gaps = scores[pairs[:, 0]] - scores[pairs[:, 1]]
    noise = seed_noise(gaps, np.ones(1), np.zeros(1), pairs)

    assert noise.variance == pytest.approx(gaps[:, 0].var(1, ddof=1) / 6)
    assert noise.df.tolist() == [5, 5, 5]


def worst_group(rows):
    return rows.score.groupby(rows.group).mean().min()


PEERS = {
    "accuracy": lambda rows: metrics.accuracy_score(rows.target, rows.prediction),
    "balanced_accuracy": lambda rows: metrics.balanced_accuracy_score(rows.target, rows.prediction),
    "macro_f1": lambda rows: metrics.f1_score(rows.target, rows.prediction, average="macro"),
    "auroc": lambda rows: metrics.roc_auc_score(rows.target, rows.probability),
    "mae": lambda rows: metrics.mean_absolute_error(rows.target, rows.prediction),
    "worst_group_accuracy": worst_group,
}


@pytest.mark.parametrize("metric", PEERS)
def test_a_rows_influence_is_what_leaving_it_out_changes(metric):
    random = np.random.default_rng(0)
    target = (random.random(400) < 0.3).astype(float)
    probability = np.clip(0.35 + 0.2 * target + random.normal(0, 0.15, 400), 0.01, 0.99)
    rows = pd.DataFrame({"target": target, "probability": probability, "group": target})
    rows["prediction"] = probability.round()
    rows["confidence"] = np.maximum(probability, 1 - probability)
    rows["score"] = (rows.prediction == target).astype(float)
    changes = [PEERS[metric](rows) - PEERS[metric](rows.drop(row)) for row in range(12)]

    assert influence(metric, rows)[:12] == pytest.approx(changes, rel=0.02, abs=1e-9)
