import math

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from reports.studies import build, cli, rows_of, trial

import oodbench
from oodbench.store import writing
from oodbench.util.errors import UserError

# Each rule picks another checkpoint, so its OOD score tells which.
SEARCH = [
    trial([0.9, 0.5], [0.11, 0.12], oracle=[0.9, 0.1]),
    trial([0.6, 0.8], [0.21, 0.22], oracle=[0.1, 0.2]),
    trial([0.1, 0.2], [0.91, 0.32], oracle=[0.1, 0.3]),
    trial([0.99, 0.99], [0.99, 0.99], oracle=[1, 1], status="diverged"),
    trial([0.99, 0.99], [0.99, 0.99], oracle=[1, 1], status="running"),
]


@pytest.mark.parametrize(
    ("rule", "ood"), [("id", 0.11), ("last", 0.22), ("oracle", 0.32), ("test-max", 0.91)]
)
def test_each_rule_picks_its_own_checkpoint_among_finished_trials(tmp_path, rule, ood):
    [row] = rows_of(build(tmp_path, SEARCH), "--select", rule)

    assert (row["ood_score"], row["regret"]) == (ood, pytest.approx(0.91 - ood))
    assert (row["select"], row["sees_test"]) == (rule, rule in ("oracle", "test-max"))
    assert (row["trials"], row["done"]) == (4, 3)


def test_where_lower_is_better_the_lowest_error_wins_and_regret_is_positive(tmp_path):
    trials = [trial([9.0, 5.0], [20.0, 14.0]), trial([7.0, 8.0], [11.0, 30.0])]
    [row] = rows_of(build(tmp_path, trials, higher_is_better=False, classes=None))

    assert (row["id_score"], row["ood_score"], row["regret"]) == (5, 14, 3)


def test_without_a_validation_set_the_first_trials_last_step_is_reported(tmp_path):
    study = build(tmp_path, [trial([None, None], [0.9, 0.4]), trial([None, None], [0.8, 0.7])])

    assert rows_of(study)[0]["ood_score"] == 0.4
    assert "No validation set" in cli("report", "--study", study, "--table", "best").stdout


def test_one_seed_gets_no_error_bar_and_two_get_the_sample_one(tmp_path):
    trials = [trial(0.9, 0.5), trial(0.9, 0.7, seed=1), trial(0.9, 0.4, optimizer="sgd")]
    study = build(tmp_path, trials, seeds=[0, 1])
    adam, sgd = rows_of(study)
    text = cli("report", "--study", study, "--table", "best").stdout

    assert adam["ood_se"] == pytest.approx(0.1)  # DomainBed's form would give 0.071
    assert sgd["ood_se"] is sgd["ood_low"] is None
    assert adam["ood_high"] == pytest.approx(0.6 + 1.2706, abs=1e-4)  # t at one degree of freedom
    assert "60.0 ± >100" in text
    assert "40.0 ±" not in text
    assert "No result for: sgd, seed 1." in text


def held_out_pairs(first, second):
    return [
        trial([0, 0], [0, 0], test_domain="a+c", metrics={("a/in", "accuracy"): first}),
        trial([0, 0], [0, 0], test_domain="b+c", metrics={("b/in", "accuracy"): second}),
    ]


def test_leave_one_out_averages_the_pairs_and_reports_the_single_domain_run(tmp_path):
    # The pairs' means are 0.5 and 0.6; the first pair alone, or validation, would take step 10.
    trials = [trial([0.9, 0.1], [0.3, 0.4]), *held_out_pairs([0.8, 0.7], [0.2, 0.5])]
    [row] = rows_of(build(tmp_path, trials), "--select", "leave-one-out")

    assert row["ood_score"] == 0.4


@pytest.mark.parametrize("change", [{"status": "failed"}, {"lr": 0.5}, {"seed": 1}])
def test_leave_one_out_names_the_run_that_it_lacks(tmp_path, change):
    first, second = held_out_pairs([0.8, 0.7], [0.2, 0.5])
    study = build(tmp_path, [trial([0.9, 0.1], [0.3, 0.4]), first, second | change])
    text = cli("report", "--study", study, "--table", "best", "--select", "leave-one-out").stdout

    assert "holding out b+c, seed 0" in text
    assert math.isnan(oodbench.load(study).table(select="leave-one-out").ood_score[0])


def test_the_specs_rule_is_the_default(tmp_path):
    with writing(build(tmp_path, SEARCH)) as connection:
        connection.execute("INSERT INTO study VALUES ('select', 'last')")

    assert rows_of(tmp_path)[0]["ood_score"] == 0.22


def test_a_misspelt_filter_names_the_nearest_label(tmp_path):
    with pytest.raises(UserError, match=r'no optimizer "adm"\. Did you mean "adam"'):
        rows_of(build(tmp_path, SEARCH), "--optimizer", "adm")


@settings(max_examples=15)
@given(
    st.lists(
        st.lists(st.sampled_from([0.2, 0.5, 0.8]), min_size=1, max_size=4), min_size=1, max_size=5
    )
)
def test_ties_go_to_the_earliest_step_then_the_last_trial(tmp_path_factory, histories):
    trials = [trial(val, [0.5] * len(val)) for val in histories]
    [row] = rows_of(build(tmp_path_factory.mktemp("study"), trials), "--table", "params")

    _, number = max((max(val), number) for number, val in enumerate(histories))
    step = 10 * (1 + histories[number].index(max(histories[number])))
    assert (row["trial_id"], row["step"]) == (f"t{number}", step)
