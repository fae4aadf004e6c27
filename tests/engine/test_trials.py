"""What the engine promises a plugin, in whole trials."""

import json
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path

import pandas as pd
import pytest
import safetensors.torch
import torch
from harness import run_spec, write_spec

from oodbench.api import InapplicableError, UserError
from oodbench.engine.hardware import CPU
from oodbench.engine.trainer.rehearsal import check_method
from oodbench.engine.trainer.run import Trainer, Workspace
from oodbench.engine.workload import load_workload
from oodbench.spec import load_study
from oodbench.store import query
from oodbench.store.records import Checkpoint

SPEC = f"""
plugins = [{json.dumps(str(Path(__file__).with_name("engine_toys.py")))}]
seeds = [0]
search.name = "none"
optimizers = [{{ name = "adam" }}]
algorithms = [{{ name = "erm" }}]
datasets = [{{ name = "signs" }}]
"""


def trial(folder, *overrides):
    [cell] = load_study(write_spec(folder, SPEC), overrides).cells
    return cell.trial()


def fit(folder, spec, report=lambda event: None):
    workspace = Workspace(folder, folder / "stages", report, save_every=0)
    return Trainer(spec, load_workload(spec, folder), CPU, workspace).fit()


def logged(fitted, name):
    return [c.metrics["train"][f"objective/{name}"] for c in fitted.final.history.checkpoints]


def test_a_networks_own_forward_is_what_trains_and_is_scored(tmp_path):
    spec = trial(tmp_path, "datasets.0.model=reversing")
    study = run_spec(tmp_path, SPEC, "datasets.0.model=reversing")
    net, workload = spec.model.build().build(None).eval(), load_workload(spec, tmp_path)
    net.load_state_dict(safetensors.torch.load_file(*study.glob("trials/*/weights.safetensors")))

    stored = query(study, "FROM predictions")

    x = workload.train.inputs.read(stored.row.to_numpy(copy=True))
    assert net(x).argmax(1).tolist() == stored.prediction.tolist()
    [ood] = query(study, f"SELECT ood_score FROM scores WHERE step = {stored.step[0]}").ood_score
    assert ood == stored.score.mean() == (stored.prediction == stored.target).mean()
    assert (stored.row >= 220).all()


def test_an_objectives_parameters_and_a_networks_further_modules_train(tmp_path):
    fitted = fit(
        tmp_path, trial(tmp_path, "datasets.0.model=reversing", "algorithms.0.name=tempering")
    )

    assert len(set(logged(fitted, "scale"))) == len(set(logged(fitted, "proj"))) == 5


def test_a_score_of_the_loss_selects_the_lowest(tmp_path):
    history = fit(tmp_path, trial(tmp_path, "datasets.0.metric=loss")).final.history

    losses = [checkpoint.scores.val_score for checkpoint in history.checkpoints]
    assert history.val_score == min(losses) < max(losses)


def test_a_misspelt_metric_is_refused_before_training(tmp_path):
    with pytest.raises(UserError, match=r'"acuracy"\. Did you mean "accuracy"'):
        run_spec(tmp_path, SPEC, "datasets.0.metric=acuracy")


def test_a_pooled_score_counts_each_row_once_and_its_halves_add_up_to_it(tmp_path):
    *_, last = fit(tmp_path, trial(tmp_path, "datasets.0.pooled=true")).final.history.checkpoints

    a, b = (last.metrics[name]["accuracy"] for name in ("a/out", "b/out"))
    assert a != b
    assert last.scores.val_score == pytest.approx((40 * a + 4 * b) / 44)
    assert last.scores.id_score_a + last.scores.id_score_b == pytest.approx(
        2 * last.scores.id_score
    )


@pytest.mark.parametrize(("before", "first"), [(False, 30), (True, 0)])
def test_only_checkpoints_under_the_penalty_are_selected(tmp_path, before, first):
    method = "algorithms=[{name='irm', weight=1e4, anneal=25, estimator='square'}]"
    spec = replace(trial(tmp_path, method, "datasets.0.metric=loss"), select_before_penalty=before)

    history = fit(tmp_path, spec).final.history

    scores = {c.step: c.scores.val_score for c in history.checkpoints if c.step >= first}
    assert history.predictions.step == min(scores, key=scores.get)
    assert (history.predictions.step < 25) == before


def test_any_penalty_gets_two_environments_where_the_protocol_draws_one(tmp_path):
    spec = trial(tmp_path, "algorithms.0.name=gap", "datasets.0.train.envs_per_batch=1")

    assert min(logged(fit(tmp_path, spec), "penalty")) > 0


@pytest.mark.parametrize(("name", "refused"), [("gap", True), ("vrex", True), ("irm", False)])
def test_a_penalty_that_one_environment_makes_constant_is_refused(tmp_path, name, refused):
    spec = trial(tmp_path, f"algorithms.0.name={name}", "datasets.0.test=[['b', 'c']]")
    workload = load_workload(spec, tmp_path)

    with pytest.raises(InapplicableError, match="environment") if refused else nullcontext():
        check_method(spec, workload, spec.model.build().build(workload.task))


def test_a_frozen_part_keeps_its_weights_and_statistics_for_one_stage(tmp_path):
    events = []
    spec = trial(tmp_path, "datasets.0.model=reversing", "algorithms.0.name=probing")

    fitted = fit(tmp_path, spec, events.append)

    assert [e.metrics for e in events if isinstance(e, Checkpoint) and e.stage == "changed"] == [
        {"probe": {"features": 0, "head": 1}},
        {"final": {"features": 1, "head": 1}},
    ]
    assert fitted.updates == fitted.gradients == 82


def test_an_algorithm_can_reach_only_the_training_rows(tmp_path):
    spec = trial(tmp_path, "algorithms.0.name=peeking")

    fitted = fit(tmp_path, spec)

    reached = pd.read_parquet(tmp_path / "train.parquet").row
    assert sorted(reached) == sorted(load_workload(spec, tmp_path).train.index)
    assert logged(fitted, "known") == [1] * 5
    assert not (tmp_path / "unlabeled.parquet").exists()


def test_unlabeled_rows_are_of_the_held_out_domain_with_no_targets_and_no_score(tmp_path):
    fitted = fit(tmp_path, replace(trial(tmp_path, "algorithms.0.name=peeking"), unlabeled=True))

    reached = pd.read_parquet(tmp_path / "unlabeled.parquet")
    scored = {row for split in fitted.evaluator.scoring.splits for row in split.rows.index}
    assert len(reached) == 20
    assert not scored & set(reached.row)
    assert set(reached.target) == {-1}
    assert logged(fitted, "from_c") == [1] * 5


def test_an_entity_of_the_held_out_domain_is_in_no_training_or_validation_row(tmp_path):
    splits = load_workload(trial(tmp_path, "datasets.0.entities=true"), tmp_path).splits

    kept = {row for split in splits for row in split.rows.index}
    assert kept == set(range(50, 320))


class Interrupted(BaseException):
    pass


@pytest.mark.parametrize("name", ["resume.pt", "result.pt"])
def test_damaged_state_is_not_resumed_from(tmp_path, name):
    def interrupt(event):
        if name == "resume.pt" and event.step == 20:
            raise Interrupted

    spec = trial(tmp_path)
    expected = fit(tmp_path / "whole", spec).final.history.last
    try:
        fit(tmp_path, spec, interrupt)
    except Interrupted:
        assert name == "resume.pt"
    [file] = tmp_path.glob(f"stages/*/{name}")
    content, weights = file.read_bytes(), torch.load(file)
    weights = weights["last"] if name == "result.pt" else weights["stepper"]["net"]
    stored = weights["head.weight"].numpy().tobytes()
    file.write_bytes(content.replace(stored, bytes(len(stored))))

    torch.testing.assert_close(fit(tmp_path, spec).final.history.last, expected, rtol=0, atol=0)


def test_a_plugin_that_exits_fails_its_trial_with_its_message(tmp_path):
    study = run_spec(tmp_path, SPEC, "algorithms.0.name=exiting", may_fail=True)

    assert "sys.exit('no licence')" in query(study, "FROM trials").error[0]
