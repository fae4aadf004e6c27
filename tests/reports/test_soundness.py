import json
from dataclasses import replace

import numpy as np
import pytest
from reports.studies import LR, OPTIMIZERS, build, cli, rows_of, sound_trials, trial

from oodbench.analysis.soundness import search
from oodbench.report.view import Options, View
from oodbench.store.results import load_results

SOUND = sound_trials(penalty_from=20)


def failed(study):
    return {r["check"]: r for r in rows_of(study, "soundness") if r["verdict"] == "fail"}


def changed(change, trials=SOUND):
    """Apply `change(trial, number)` to Adam's trials."""
    return [t | change(t, i % 12) if t["optimizer"] == "adam" else t for i, t in enumerate(trials)]


def rising_with_lr(t, _):
    return {"val": [0.5, 0.9 + np.log10(t["lr"]) / 20, 0.5]}


FLAWS = {
    "coverage": (
        changed(lambda t, _: {"lr": 1e-3 * (t["lr"] / 1e-5) ** 0.1 * 3}),
        "between 1e-05 and 0.003",
    ),
    "range-edge": (changed(rising_with_lr), "optimizer.lr wins at 0.1, by the high end"),
    "equal-budgets": (SOUND[:-3], "adam has 9 trials for seed 2, against 12 for momentum"),
    "still-improving": (
        changed(lambda t, n: {"val": [0.5, 0.95, 0.5], "lr": 1e-3} if n == 11 else {}),
        "adam: the last quarter",
    ),
    "diverged": (
        changed(lambda t, n: {"status": "diverged"} if n > 7 else {}),
        "adam: 12 of 36 trials",
    ),
    "chance-level": (
        changed(lambda t, n: {"val": [0.12] * 3} if n > 4 else {}),
        "adam: 21 of 36 trials",
    ),
    "constant-predictor": (changed(lambda *_: {"top_share": 1.0}), "majority baseline is 12.0%"),
    "hardware": (
        changed(lambda t, n: {"precision": "bf16"} if n == 3 else {}),
        "adam mixes the precisions bf16 and fp32",
    ),
    "seeds": (sound_trials(seeds=2), "Every cell has 2 seeds"),
    "fingerprints": (changed(lambda *_: {"fingerprint": "other"}), "2 different fingerprints"),
    "versions": (changed(lambda *_: {"torch": "2.11"}), "torch is 2.11 and 2.14"),
}


def test_a_sound_study_passes_every_check_that_applies(tmp_path):
    study = build(tmp_path, SOUND, published=1000)
    verdicts = {row["check"]: row["verdict"] for row in rows_of(study, "soundness")}

    assert verdicts.pop("published") == "skip"
    assert set(verdicts.values()) == {"pass"}
    assert cli("report", "soundness", "--study", study, "--strict").exit_code == 0


@pytest.mark.parametrize("check", FLAWS)
def test_each_flaw_fails_its_own_check_and_no_other(tmp_path, check):
    trials, evidence = FLAWS[check]
    found = failed(build(tmp_path, trials))

    assert list(found) == [check]
    assert evidence in found[check]["evidence"]
    assert found[check]["advice"]


def test_a_winner_from_before_its_penalty_is_flagged_where_a_protocol_allows_one(tmp_path):
    trials = changed(lambda *_: {"penalty_from": 21})

    assert not failed(build(tmp_path / "default", trials))
    found = failed(build(tmp_path / "domainbed", trials, select_before_penalty=True))
    assert "step 20, before its penalty began at step 21" in found["penalty"]["evidence"]


def test_only_strict_turns_a_failed_check_into_an_exit_code(tmp_path):
    study = build(tmp_path, SOUND, published=1200)

    assert "1,000 examples, not the published 1,200" in failed(study)["data-sizes"]["evidence"]
    assert cli("report", "soundness", "--study", study).exit_code == 0
    assert cli("report", "--study", study, "soundness", "--strict").exit_code == 1


def test_a_winner_that_lies_at_an_edge_by_chance_is_no_flaw(tmp_path):
    trials = [
        trial(0.8 + 0.01 * (i % 3), 0.5, lr=lr) for i, lr in enumerate(np.geomspace(1e-5, 0.1, 12))
    ]

    assert "range-edge" not in failed(build(tmp_path, trials))


def test_searches_whose_scores_are_all_luck_rarely_fail_a_check(tmp_path):
    cells = [trial([0, 0], [0, 0], optimizer=o, seed=s) for o in OPTIMIZERS for s in range(3)]
    results, random = load_results(build(tmp_path, cells * 12)), np.random.default_rng(0)
    failures = 0
    for _ in range(20):
        rates = 1e-5 * 1e4 ** random.random(len(results.trials))
        trials = results.trials.assign(params=[json.dumps({"optimizer": {"lr": r}}) for r in rates])
        scores = random.normal(0.8, 0.03, len(results.checkpoints))
        checkpoints = results.checkpoints.assign(val_score=scores)
        view = View.of(replace(results, trials=trials, checkpoints=checkpoints), Options())
        checks = (search.coverage, search.range_edge, search.still_improving)
        failures += any(check(view).flaws for check in checks)

    assert failures <= 1


def test_a_search_that_moved_past_its_range_is_judged_where_it_got_to(tmp_path):
    span = {"low": 1e-5, "high": 1e-3, "log": True, "floor": 1e-9, "ceiling": 100}
    trials = changed(lambda t, n: {"lr": 0.0} if n == 3 else {})  # a default off the scale

    assert not failed(build(tmp_path, trials, space=json.dumps({"optimizer.lr": span})))


def test_a_range_that_ends_at_a_share_of_the_steps_cannot_be_widened(tmp_path):
    trials, _ = FLAWS["range-edge"]
    trials = [one | {"algorithm_settings": {"anneal": one["lr"]}} for one in trials]
    space = json.dumps({"algorithm.anneal": LR["optimizer.lr"]})
    definition = json.dumps({"algorithm.anneal": {"high": "0.5 of steps"}})

    assert list(failed(build(tmp_path / "open", trials, space=space))) == ["range-edge"]
    assert not failed(build(tmp_path / "closed", trials, space=space, definition=definition))


def test_a_cell_with_nothing_to_search_is_not_short_of_budget(tmp_path):
    fixed = [trial(0.9, 0.7, optimizer="sgd", seed=seed, cell={"space": "{}"}) for seed in range(3)]

    assert not failed(build(tmp_path, SOUND + fixed))


def test_the_headline_flags_a_winner_that_predicts_one_class(tmp_path):
    study = build(tmp_path, [trial(0.12, 0.12, top_share=1.0)])

    assert "majority baseline is 12.0%" in cli("report", "--study", study, "--table", "best").stdout


@pytest.mark.parametrize(
    ("ood", "settings", "verdict"),
    [
        (0.85, {}, "pass"),
        (0.7, {}, "fail"),
        (0.7, {"train.steps": 200}, "skip"),
        (0.7, {"model.frozen": True}, "skip"),
        (0.7, {"dataset.image_size": 64}, "skip"),
    ],
)
def test_published_results_judge_only_the_same_protocol(tmp_path, ood, settings, verdict):
    place = {"dataset": "pacs", "test_domain": "art_painting"}
    # The later checkpoint would match in every case, but the id rule does not select it.
    trials = [trial([0.95, 0.9], [ood, 0.847], seed=seed, **place) for seed in range(3)]
    definition = json.dumps({"model.arch": "resnet50.tv_in1k", "train.steps": 5001} | settings)
    row = rows_of(build(tmp_path, trials, definition=definition), "soundness", "--select", "last")[
        -1
    ]

    assert row["verdict"] == verdict
    assert "84.7 ± 0.4" in row["evidence"]
