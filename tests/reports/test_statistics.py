import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from reports.studies import build, trial
from scipy import stats

import oodbench
from oodbench.analysis import statistics

samples = st.builds(
    lambda seed, n: np.random.default_rng(seed).normal(size=(2, n)),
    st.integers(0, 999),
    st.integers(5, 40),
)


@given(samples)
def test_the_statistics_agree_with_scipy_and_numpy(sample):
    x, y = sample
    test, fit = stats.ttest_1samp(x, 0), stats.linregress(x, y)
    rounded = x.round(), y.round()  # with ties

    assert statistics.estimate(x) == pytest.approx(
        (x.mean(), stats.sem(x), *test.confidence_interval(), test.pvalue)
    )
    assert statistics.line(x, y) == pytest.approx((fit.slope, fit.intercept, fit.rvalue**2))
    assert statistics.spearman(x, y)[0] == pytest.approx(stats.spearmanr(x, y).statistic)
    assert statistics.curvature(x, y, draws=20)[0] == pytest.approx(np.polyfit(x, y, 2)[0])
    assert statistics.probability_of_improvement(*rounded) == pytest.approx(
        stats.mannwhitneyu(*rounded).statistic / len(x) ** 2
    )


def test_the_curvatures_interval_is_scipys_percentile_bootstrap():
    x, noise = np.random.default_rng(0).random((2, 100))
    y = x**2 + noise / 5
    theirs = stats.bootstrap(
        (x, y),
        lambda x, y: np.polyfit(x, y, 2)[0],
        paired=True,
        method="percentile",
        n_resamples=2000,
        rng=0,
    )

    assert statistics.curvature(x, y)[1:] == pytest.approx(theirs.confidence_interval, abs=0.02)


def test_holm_steps_down_and_passes_over_tests_that_were_not_made():
    adjusted = statistics.holm([0.04, np.nan, 0.01, 0.03, 0.9])

    np.testing.assert_allclose(adjusted, [0.09, np.nan, 0.04, 0.09, 0.9])


def test_two_seeds_that_happen_to_agree_prove_nothing():
    assert np.isnan(statistics.estimate([0.01, 0.01]).p)


def test_the_expected_best_of_two_from_1_2_3_is_22_ninths():
    values = np.array([3.0, 1, 2])

    assert statistics.expected_best(values, values, np.array([1, 2])) == pytest.approx([2, 22 / 9])


def study_of(folder, ids, oods, **fields):
    return oodbench.load(build(folder, list(map(trial, ids, oods)), **fields))


@pytest.mark.parametrize(
    ("shape", "n", "kind"),
    [
        (lambda x: x**3, 80, "increasing"),
        (lambda x: 0.9 - (1 - x) ** 3, 80, "diminishing"),
        (lambda x: 0.8 * x, 80, "linear"),
        (lambda x: 1 - x**2, 80, "inverse"),
        (lambda x: x**3, 19, "undetermined"),
    ],
)
def test_the_type_of_return_follows_the_shape(tmp_path, shape, n, kind):
    x = np.linspace(0.3, 0.95, n)
    y = shape(x) + 0.01 * (-1) ** np.arange(n)

    assert study_of(tmp_path, x, y).table("returns").returns.tolist() == [kind]


def test_scores_of_0_and_1_move_half_an_example_inwards(tmp_path):
    study = study_of(tmp_path, [0, 0.5, 1], [1, 0.5, 0], size=50)

    assert study.plot_data("probit").id_probit.tolist() == pytest.approx(
        stats.norm.ppf([0.01, 0.5, 0.99])
    )
    assert study.table("fits").slope[0] == pytest.approx(-1)


def test_effective_robustness_is_the_height_above_the_baselines_line(tmp_path):
    trials = [trial(x, x) for x in (0.4, 0.6, 0.8)]
    trials += [trial(x, x + 0.05, optimizer="sgd") for x in (0.5, 0.7, 0.9)]
    fits = oodbench.load(build(tmp_path, trials)).table("fits", baseline="adam")

    assert fits.effective_robustness.tolist() == pytest.approx([0.025, 0, 0.05])


def test_bins_hold_their_lower_edge_and_the_last_holds_1(tmp_path):
    bins = study_of(tmp_path, [0.3, 0.39, 0.7, 0.9, 1], [0.1, 0.3, 0.5, 0.6, 0.8]).plot_data("bins")

    np.testing.assert_allclose(
        bins[["id_low", "ood_score", "trials"]], [[0.3, 0.2, 2], [0.7, 0.5, 1], [0.9, 0.7, 2]]
    )


def test_boxes_set_outliers_apart_and_the_filter_drops_exactly_chance(tmp_path):
    study = study_of(tmp_path, [0.1, 0.7, 0.72, 0.74, 0.76], [0.8] * 5)
    box, _, gap = study.plot_data("box").itertuples()

    assert (box.low, box.q1, box.median, box.q3, box.high) == (0.7, 0.7, 0.72, 0.74, 0.76)
    assert box.outliers == [0.1]
    assert gap.median == pytest.approx(-0.08)
    assert study.plot_data("box", filtered=True).trials[0] == 4


def test_a_diverged_trial_uses_budget_and_selection_follows_the_id_score(tmp_path):
    trials = [trial(0.5, 0.4), trial(0.9, 0.9, status="diverged"), trial(0.7, 0.2), trial(0.6, 0.8)]
    curve = oodbench.load(build(tmp_path, trials)).plot_data("budget")

    assert curve.id_best.tolist() == [0.5, 0.5, 0.7, 0.7]
    assert curve.ood_selected.tolist() == [0.4, 0.4, 0.2, 0.2]
    assert curve.ood_best.tolist() == [0.4, 0.4, 0.4, 0.8]
    assert curve.id_mean.tolist() == pytest.approx([0.5, 0.5, 0.6, 0.6])


def test_curves_keep_every_checkpoint_of_the_top_trials(tmp_path):
    study = study_of(
        tmp_path, [[0.2, 0.3], [0.4, 0.9], [0.5, 0.6]], [[0.9, 0.9], [0.1, 0.1], [0.2, 0.2]]
    )

    assert study.plot_data("curves", top=2).trial_id.tolist() == ["t1", "t1", "t2", "t2"]
    assert study.plot_data("curves", top=1, rank="ood").trial_id.tolist() == ["t0", "t0"]


def test_early_stopping_sets_the_best_validation_checkpoint_against_the_last(tmp_path):
    val, ood = (
        [[0.8, 0.8, 0.7, 0.6], [0.1, 0.2, 0.3, 0.4]],
        [[0.3, 0.9, 0.9, 0.5], [0.9, 0.1, 0.1, 0.1]],
    )
    study = study_of(tmp_path, val, ood)
    [row] = study.table("early-stopping").itertuples()

    np.testing.assert_allclose(
        study.plot_data("early-stopping")[["stop", "delta_id", "delta_ood"]],
        [[0.25, 0.2, -0.2], [1, 0, 0]],
    )
    assert (row.stopped_early, row.delta_ood) == (0.5, pytest.approx(-0.1))
    assert np.isnan(row.delta_ood_low)  # two trials, but one seed
