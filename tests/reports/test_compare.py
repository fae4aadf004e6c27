from dataclasses import replace

import numpy as np
import pytest
from reports.studies import OPTIMIZERS, build, rows_of, trial
from scipy import stats

from oodbench.analysis.compare import compare
from oodbench.analysis.selection import RULES, choose_checkpoints
from oodbench.report.tables.comparison import finding
from oodbench.report.view import Options, View
from oodbench.store.results import load_results

# The seeds differ far more than the optimizers, so only a paired test finds the difference.
SGD, ADAM = [0.52, 0.63, 0.71, 0.84, 0.92], [0.5, 0.6, 0.7, 0.8, 0.9]


def runs(optimizer, scores, **fields):
    return [trial(0.9, ood, optimizer=optimizer, seed=s, **fields) for s, ood in enumerate(scores)]


def test_a_comparison_is_scipys_paired_t_test_and_a_repeat_of_it_counts_once(tmp_path):
    study = build(tmp_path, runs("sgd", SGD) + runs("adam", ADAM))
    family, pair = rows_of(study, "--table", "compare")
    expected = stats.ttest_rel(SGD, ADAM)

    assert pair["p"] == pair["p_holm"] == family["p_holm"] == pytest.approx(expected.pvalue)
    assert (pair["low"], pair["high"]) == pytest.approx(expected.confidence_interval())
    assert pair["improvement"] == pytest.approx(15 / 25)
    assert (pair["verdict"], family["verdict"]) == ("sgd is better", "non-adaptive is better")


def test_where_lower_is_better_the_smaller_error_is_better(tmp_path):
    study = build(tmp_path, runs("sgd", SGD) + runs("adam", ADAM), higher_is_better=False)
    pair = rows_of(study, "--table", "compare")[-1]

    assert (pair["verdict"], pair["improvement"]) == ("adam is better", pytest.approx(10 / 25))


def test_a_longer_search_is_cut_to_its_rivals_budget(tmp_path):
    lucky = trial(0.99, 0.99, optimizer="adam")
    pair = rows_of(
        build(tmp_path, [*runs("sgd", [0.6]), *runs("adam", [0.5]), lucky]), "--table", "compare"
    )[-1]

    assert (pair["difference"], pair["budget"]) == (pytest.approx(0.1), 1)
    assert (pair["low"], pair["p"], pair["verdict"]) == (None, None, "too few seeds")


def test_across_datasets_each_dataset_counts_equally(tmp_path):
    trials = runs("sgd", [0.2, 0.2], dataset="x") + runs("adam", [0.5, 0.5], dataset="x")
    for domain in "ab":
        place = {"dataset": "y", "test_domain": domain}
        trials += runs("sgd", [0.6, 0.6], **place) + runs("adam", [0.5, 0.5], **place)
    overall = rows_of(build(tmp_path, trials), "--table", "compare")[-1]

    assert (overall["dataset"], overall["improvement"]) == ("(all)", 0.5)
    assert overall["difference"] == pytest.approx(-0.1)


def test_algorithms_are_compared_where_there_is_one_optimizer(tmp_path):
    study = build(tmp_path, runs("adam", SGD) + runs("adam", ADAM, algorithm="irm"))

    assert [row["verdict"] for row in rows_of(study, "--table", "compare")] == ["erm is better"]


def test_a_grid_over_an_optimizers_setting_makes_contenders(tmp_path):
    trials = runs("sgd", SGD, variant="optimizer.lr=0.1") + runs("adam", ADAM)

    assert rows_of(build(tmp_path, trials), "--table", "compare")[-1]["first"] == "sgd (lr=0.1)"


@pytest.mark.parametrize(
    ("sgd", "headline"),
    [
        (SGD, "the non-adaptive family does better than the adaptive family"),
        (ADAM[::-1], "No clear difference between the optimizers."),
        (SGD[:1], "too few seeds"),
    ],
)
def test_the_finding_claims_only_what_the_tests_show(tmp_path, sgd, headline):
    view = View.load(build(tmp_path, runs("sgd", sgd) + runs("adam", ADAM)), Options())

    assert headline in finding(view)[0]


def claims(folder, optimizers, effect, studies):
    """Return the share of simulated studies of five seeds in which any difference is claimed."""
    results = load_results(build(folder, [t for o in optimizers for t in runs(o, ADAM) * 3]))
    random, trials, found = np.random.default_rng(0), results.trials, 0
    for _ in range(studies):
        val, noise = random.normal(size=(2, len(trials)))
        shared = random.normal(0, 3, 5)[trials.seed]
        ood = noise + shared + effect * (trials.optimizer == optimizers[0])
        scores = results.checkpoints.assign(val_score=0.8 + val / 100, ood_score=0.6 + ood / 100)
        study = replace(results, checkpoints=scores)
        found += compare(study, choose_checkpoints(study, RULES["id"])).significant.any()
    print(f"{len(optimizers)} optimizers, effect {effect}: {found} of {studies} studies")
    return found / studies


def test_identical_optimizers_are_told_apart_about_one_time_in_twenty(tmp_path):
    assert 0.025 <= claims(tmp_path, ["sgd", "adam"], 0, 400) <= 0.075


def test_more_optimizers_do_not_bring_more_false_claims(tmp_path):
    assert claims(tmp_path, OPTIMIZERS, 0, 150) <= 0.09  # uncorrected, about 0.3


def test_five_seeds_find_a_difference_of_three_standard_deviations(tmp_path):
    assert claims(tmp_path, ["sgd", "adam"], 3, 150) >= 0.8
