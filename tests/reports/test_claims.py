"""The tables behind two claims of Naganuma et al.: matched ID accuracy, and their Table 10."""

import pytest
from reports.studies import build, cli, trial

import oodbench
from oodbench.api import UserError


def trials_of(optimizer, scores, lift=lambda seed: 0):
    """OOD accuracy is twice the ID accuracy, less 1.2, plus the seed's `lift`."""
    return [
        trial(score, 2 * score - 1.2 + lift(seed), optimizer=optimizer, seed=seed)
        for seed in range(3)
        for score in scores
    ]


def test_an_id_gap_within_the_bin_is_taken_out_of_the_ood_gap(tmp_path):
    trials = trials_of("momentum", [0.65, 0.81, 0.83], lambda seed: 0.01 * (seed + 1))
    trials += trials_of("adam", [0.66, 0.85, 0.89, 0.95])

    [row] = oodbench.load(build(tmp_path, trials)).table("matched").itertuples()

    assert (row.id_low, row.trials, row.seeds) == (0.8, 12, 3)
    assert (row.id_gap, row.ood_gap, row.matched_gap) == pytest.approx((-0.05, -0.08, 0.02))
    assert row.matched_gap_high == pytest.approx(0.02 + 4.303 * 0.01 / 3**0.5, abs=1e-5)


def test_one_seeds_lucky_trials_do_not_choose_the_bin(tmp_path):
    lucky = [trial(0.95, 0.9, optimizer=name) for name in ("sgd", "adam")]
    trials = trials_of("sgd", [0.81]) + trials_of("adam", [0.82]) + lucky

    [row] = oodbench.load(build(tmp_path, trials)).table("matched").itertuples()

    assert (row.id_low, row.seeds) == (0.8, 3)


@pytest.mark.parametrize("rival", ["rmsprop", "sgd"])
def test_one_family_or_no_shared_bin_is_nothing_to_match(tmp_path, rival):
    trials = trials_of("adam", [0.85]) + trials_of(rival, [0.85 if rival == "rmsprop" else 0.75])

    with pytest.raises(UserError, match="like ID accuracy"):
        oodbench.load(build(tmp_path, trials)).table("matched")


def test_the_highest_score_is_of_any_seed_and_step_and_the_papers_is_for_adam(tmp_path):
    place = {"dataset": "pacs", "test_domain": "art_painting"}
    trials = [
        trial([0.95, 0.9], [0.8, 0.85 + seed / 100], seed=seed, optimizer=name, **place)
        for name in ("adam", "sgd")
        for seed in range(3)
    ]
    study = build(tmp_path, trials)

    table = oodbench.load(study).table("published", select="last")

    assert table.ood_score.tolist() == pytest.approx([0.8, 0.8])
    assert table.highest.tolist() == pytest.approx([0.87, 0.87])
    assert table.published_highest.fillna(0).tolist() == pytest.approx([0.893, 0])
    assert "84.7 ± 0.4" in cli("report", "--study", study, "--table", "published").stdout
