import json

import numpy as np
import pytest
from reports.studies import build, cli, rows_of, trial
from scipy import stats

import oodbench
from oodbench.analysis.verdict.planning import detectable_gap, seeds_to_run
from oodbench.spec import load_study
from oodbench.util.errors import UserError

# The seeds differ far more than the optimizers, so only a paired test finds the difference.
SGD, ADAM = [0.52, 0.63, 0.71, 0.84, 0.92], [0.5, 0.6, 0.7, 0.8, 0.9]


def runs(optimizer, scores, val=0.9, **fields):
    return [trial(val, ood, optimizer=optimizer, seed=s, **fields) for s, ood in enumerate(scores)]


def study(folder, trials, size=None, compare=None, **fields):
    """Unless a test gives a `size`, nothing is known of the test rows."""
    return build(folder, trials, size, facts={"compare": json.dumps(compare or {})}, **fields)


def table(folder, name, *options):
    return rows_of(folder, "--table", name, *options)


def sentence(folder, *options):
    return cli("report", "--study", folder, "--table", "ranking", *options).stdout.splitlines()[0]


def test_a_lone_comparison_is_scipys_paired_t_test_and_a_repeat_of_it_counts_once(tmp_path):
    family, pair = table(study(tmp_path, runs("adam", ADAM) + runs("sgd", SGD)), "compare")
    expected = stats.ttest_rel(ADAM, SGD)

    assert pair["p"] == pair["p_holm"] == family["p_holm"] == pytest.approx(expected.pvalue)
    assert (pair["low"], pair["high"]) == pytest.approx(expected.confidence_interval())
    assert pair["improvement"] == pytest.approx(10 / 25)
    assert (pair["outcome"], pair["verdict"]) == ("worse", "sgd is better")
    assert (family["outcome"], family["verdict"]) == ("better", "non-adaptive is better")


def test_the_bare_report_opens_with_the_answer_and_the_ranking(tmp_path):
    study(tmp_path, runs("adam", ADAM, updates=100) + runs("sgd", SGD, updates=200))
    first, second = table(tmp_path, "ranking")
    lines = cli("report", "--study", tmp_path, "--format", "markdown").stdout.splitlines()

    assert lines[0] == (
        "Among the optimizers, sgd is better than adam by 2.4 ± 1.4 points (95% interval, 5 seeds)."
    )
    assert "Ranking" in lines[2]
    assert (first["first"], first["outcome"], first["updates"]) == ("sgd", "better", 200)
    assert (second["second"], second["outcome"]) == ("sgd", "worse")
    assert (first["ood_low"], first["ood_high"]) == pytest.approx(
        stats.ttest_1samp(SGD, 0).confidence_interval()
    )


def test_where_lower_is_better_the_smaller_error_is_better(tmp_path):
    study(tmp_path, runs("sgd", SGD) + runs("adam", ADAM), higher_is_better=False)
    winner = table(tmp_path, "ranking")[0]

    assert (winner["first"], winner["outcome"]) == ("adam", "better")
    assert (winner["difference"], winner["improvement"]) == pytest.approx((-0.024, 15 / 25))


@pytest.mark.parametrize(("margin", "outcome"), [(0.05, "equivalent"), (0.03, "better")])
def test_a_gap_within_the_margin_counts_as_none(tmp_path, margin, outcome):
    study(tmp_path, runs("sgd", SGD) + runs("adam", ADAM), compare={"margin": margin})

    assert table(tmp_path, "ranking")[0]["outcome"] == outcome  # the interval ends at 0.038


def test_an_undecided_gap_names_the_seeds_that_a_power_analysis_gives(tmp_path):
    gaps = 0.02 + 0.04 * np.array([-1, 0, 1])  # half a standard deviation: Cohen's table has 34
    study(tmp_path, runs("sgd", 0.5 + gaps) + runs("adam", [0.5] * 3))
    row = table(tmp_path, "ranking")[0]

    assert (row["outcome"], row["seeds_needed"]) == ("undecided", 34)
    assert "about 34 seeds would settle" in sentence(tmp_path)


def test_a_longer_search_is_cut_to_its_rivals_budget_unless_that_had_nothing_to_search(tmp_path):
    lucky = [*runs("adam", [0.5]), trial(0.99, 0.99, optimizer="adam")]
    cut = table(study(tmp_path / "a", runs("sgd", [0.6]) + lucky), "compare")[-1]
    whole = table(
        study(tmp_path / "b", runs("sgd", [0.6], cell={"space": "{}"}) + lucky), "compare"
    )

    assert (cut["difference"], cut["budget"]) == (pytest.approx(0.1), 1)
    assert (cut["low"], cut["outcome"], cut["seeds_needed"]) == (None, "undecided", 3)
    assert whole[-1]["difference"] == pytest.approx(-0.39)


def test_datasets_count_equally_and_only_the_average_is_the_question(tmp_path):
    trials = runs("sgd", [0.2, 0.2], dataset="x") + runs("adam", [0.5, 0.5], dataset="x")
    for domain in "ab":
        place = {"dataset": "y", "test_domain": domain}
        trials += runs("sgd", [0.6, 0.6], **place) + runs("adam", [0.5, 0.5], **place)
    rows = table(study(tmp_path, trials), "compare")

    assert [row["dataset"] for row in rows if row["asked"]] == ["(all)", "(all)"]
    assert (rows[-1]["difference"], rows[-1]["improvement"]) == pytest.approx((-0.1, 0.5))
    assert [row["ood_score"] for row in table(tmp_path, "ranking")] == pytest.approx([0.5, 0.4])


CROSSED = [
    run
    for algorithm, loss in (("erm", 0), ("irm", 0.2), ("coral", 0.1))
    for optimizer, scores in (("sgd", SGD), ("adam", ADAM))
    for run in runs(
        optimizer, np.array(scores) - loss * np.array(ADAM) / 10 - loss, algorithm=algorithm
    )
]


def test_both_questions_are_answered_if_both_vary_and_none_is_stated(tmp_path):
    rows = table(study(tmp_path, CROSSED), "ranking")

    assert [row["first"] for row in rows] == ["erm", "coral", "irm", "sgd", "adam"]
    assert sentence(tmp_path).count("mong the") == 2
    assert len(oodbench.load(tmp_path).table("ranking", between="optimizer")) == 2


def test_a_stated_baseline_is_the_only_rival_and_the_correction_is_over_those_pairs(tmp_path):
    study(tmp_path, CROSSED, compare={"between": "algorithm", "baseline": "coral"})
    asked = [row for row in table(tmp_path, "compare") if row["asked"]]

    assert [(r["first"], r["second"], r["outcome"]) for r in table(tmp_path, "ranking")] == [
        ("erm", "coral", "better"),
        ("coral", None, None),
        ("irm", "coral", "worse"),
    ]
    assert [row["p_holm"] / row["p"] for row in asked] == pytest.approx([2, 2])
    with pytest.raises(UserError, match='Did you mean "coral"'):
        table(tmp_path, "ranking", "--baseline", "corl")


def test_models_and_grid_points_can_be_the_contenders(tmp_path):
    def point(value, scores):
        return runs("adam", scores, variant=f"x, y={value}", grid={"train.batch_size": value})

    study(tmp_path / "grid", point(8, SGD) + point(64, ADAM), compare={"baseline": 64})
    study(tmp_path / "models", runs("adam", SGD, model="cnn") + runs("adam", ADAM))

    assert "batch_size=8 is better than the baseline batch_size=64" in sentence(tmp_path / "grid")
    assert "models, cnn is better than mlp" in sentence(tmp_path / "models")


def test_a_grid_over_an_optimizers_setting_makes_contenders(tmp_path):
    trials = runs("sgd", SGD, variant="optimizer.lr=0.1", grid={"optimizer.lr": 0.1})

    assert (
        table(study(tmp_path, trials + runs("adam", ADAM)), "compare")[-1]["first"]
        == "sgd (lr=0.1)"
    )


def test_the_points_of_a_datasets_grid_are_not_further_repeats(tmp_path):
    scores, trials = np.random.default_rng(1).normal(0.7, 0.02, (4, 2, 3)), []
    for size, (sgd, adam) in enumerate(scores):
        point = {"variant": f"dataset.size={size}", "grid": {"dataset.size": size}}
        trials += runs("sgd", sgd, **point) + runs("adam", adam, **point)

    gap = table(study(tmp_path, trials), "compare")[-1]

    paired = stats.ttest_rel(*scores.mean(0)).confidence_interval()
    assert (gap["low"], gap["high"]) == pytest.approx(tuple(paired))


def test_a_family_is_the_member_that_validation_picks(tmp_path):
    trials = runs("sgd", [0.9] * 5, val=0.5) + runs("momentum", SGD) + runs("adam", ADAM)
    family = table(study(tmp_path, trials), "compare")[0]

    assert (family["first"], family["difference"]) == ("non-adaptive", pytest.approx(0.024))


def test_a_search_that_wholly_diverged_counts_as_chance(tmp_path):
    fragile = runs("sgd", [0.8, 0.8, 0.8])
    fragile[2]["status"] = "diverged"
    rows = table(study(tmp_path, fragile + runs("adam", [0.7, 0.7, 0.7])), "ranking")

    assert [row["ood_score"] for row in rows] == pytest.approx([0.7, (0.8 + 0.8 + 0.1) / 3])


def test_a_contender_that_lacks_the_hard_domain_does_not_win_by_it(tmp_path):
    trials = runs("sgd", ADAM) + runs("adam", SGD) + runs("adam", [0.1] * 5, test_domain="hard")
    first, second = table(study(tmp_path, trials), "ranking")

    assert (first["first"], first["difference"]) == ("adam", pytest.approx(0.024))
    assert second["ood_score"] is None


def test_unlabeled_cells_are_marked_and_never_averaged_with_others(tmp_path):
    seen = {"dataset": "digits (unlabeled)", "cell": {"unlabeled": True}}
    trials = runs("sgd", SGD, cell={"unlabeled": False}) + runs(
        "adam", ADAM, cell={"unlabeled": False}
    )
    study(tmp_path, trials + runs("sgd", ADAM, **seen) + runs("adam", SGD, **seen))

    assert [row["first"] for row in table(tmp_path, "ranking")] == ["sgd", "adam", "adam", "sgd"]
    for name in ("ranking", "best", "domainbed"):
        text = cli("report", "--study", tmp_path, "--table", name).stdout
        assert "could see unlabeled inputs" in text
        assert "Averages" not in text


def right_on(rows, **columns):
    right = np.isin(np.arange(100), rows).astype(float)
    return {"target": np.ones(100), "prediction": right, "score": right, **columns}


@pytest.mark.parametrize(("rows_each", "outcome"), [(1, "better"), (10, "undecided")])
def test_seeds_that_agree_leave_the_noise_of_the_test_rows_or_entities(
    tmp_path, rows_each, outcome
):
    entity = np.arange(100) // rows_each
    trials = runs("sgd", [0.6] * 5, predictions=right_on(range(60), entity=entity))
    trials += runs("adam", [0.5] * 5, predictions=right_on(range(50), entity=entity))
    row = table(study(tmp_path, trials, size=100), "ranking")[0]
    gaps = np.isin(np.arange(100), range(50, 60)).reshape(-1, rows_each).mean(1)

    assert (row["low"], row["high"]) == pytest.approx(
        stats.ttest_1samp(gaps, 0).confidence_interval()
    )
    assert (row["outcome"], row["seeds_needed"]) == (outcome, None)


def test_without_predictions_the_size_of_the_test_set_bounds_its_noise(tmp_path):
    row = table(study(tmp_path, runs("sgd", [0.6] * 5) + runs("adam", [0.5] * 5), 100), "ranking")[
        0
    ]

    assert row["high"] - 0.1 == pytest.approx(1.96 * np.sqrt((0.24 + 0.25) / 100), rel=1e-3)


def test_domains_that_share_a_seeds_random_settings_count_as_one(tmp_path):
    scores = np.random.default_rng(1).normal(0.7, 0.01, (2, 4, 3))
    trials = [
        trial(0.9, scores[o, d, s], optimizer="ab"[o], test_domain="wxyz"[d], seed=s, lr=1 + s)
        for o, d, s in np.ndindex(scores.shape)
    ]

    assert table(study(tmp_path, trials), "compare")[-1]["p"] == pytest.approx(
        stats.ttest_rel(*scores.mean(1)).pvalue
    )


@pytest.mark.parametrize(
    ("sgd", "max_seeds", "seeds"),
    [(ADAM[::-1], 20, 10), (ADAM[::-1], 5, 5), (ADAM[::-1], None, 5), (np.add(SGD, 0.05), 20, 5)],
)
def test_seeds_are_added_only_while_undecided_and_allowed(tmp_path, sgd, max_seeds, seeds):
    study(tmp_path, runs("sgd", sgd) + runs("adam", ADAM), compare={"max_seeds": max_seeds})

    assert seeds_to_run(tmp_path) == seeds


def test_the_interval_allows_for_every_look_that_adding_seeds_takes(tmp_path):
    study(tmp_path, runs("sgd", SGD) + runs("adam", ADAM), compare={"max_seeds": 20})
    row = table(tmp_path, "ranking")[0]

    # At the spec's seeds, and at 5, 10 and 20.
    expected = stats.ttest_rel(SGD, ADAM).confidence_interval(1 - 0.05 / 4)
    assert (row["low"], row["high"]) == pytest.approx(expected)


def test_a_plan_names_the_gap_that_a_paired_t_test_detects(tmp_path):
    spec = tmp_path / "spec.toml"
    spec.write_text(
        '[[datasets]]\nname = "rotated-digits"\ntest = ["0"]\n'
        '[[optimizers]]\nname = "sgd"\n[[optimizers]]\nname = "adam"\n'
    )
    planned = load_study(spec)
    [text] = detectable_gap(planned.cells, 10, planned.spec.compare)

    assert "optimizers apart if they differ by 1.4 times" in text  # d = 1.0 at ten pairs, times √2
