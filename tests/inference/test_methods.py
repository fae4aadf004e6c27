"""EIIL, REIIL and REI-WERM, in whole studies."""

import json
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch
from harness import run_spec
from inference.counting import TogetherPool, logging_run
from torch import nn

from oodbench.api import Binary, Network, Rows, Score, UserError
from oodbench.builtin.algorithms.inference.inferred import EIIL, REIIL
from oodbench.builtin.algorithms.risks.erm import ERM
from oodbench.builtin.datasets.mnist.cmnist import CMNIST
from oodbench.engine.trainer.stage import Stage
from oodbench.store import query

CMNIST_SPEC = """
search = { name = "none" }
optimizers = [{ name = "adam", lr = 0.01 }]
[[datasets]]
name = "cmnist"
resolution = 7
model = { width = 8 }
train = { steps = 30 }
"""
FIVE = ["erm", "irm", "eiil", "reiil", "rei-werm"]


def algorithms(*names, **settings):
    lines = "".join(f"{key} = {json.dumps(value)}\n" for key, value in settings.items())
    return "".join(f'[[algorithms]]\nname = "{name}"\n{lines}' for name in names)


def losses(study):
    sql = """SELECT algorithm, value FROM metrics JOIN trials USING (trial_id) WHERE stage = 'final'
        AND split = 'test' AND metric = 'loss' AND step = 29"""
    return query(study, sql).set_index("algorithm").value.to_dict()


def exported(study):
    [path] = study.glob("trials/*/environments.parquet")
    return pd.read_parquet(path)


def test_five_methods_need_fourteen_trainings_in_turn_or_at_once(raw, tmp_path, monkeypatch):
    spec = CMNIST_SPEC + algorithms(*FIVE)
    with TogetherPool(5, tmp_path / "at-once.log") as pool:
        at_once = run_spec(tmp_path / "at-once", spec, data=raw, pool=pool)
    monkeypatch.setattr(Stage, "run", logging_run(tmp_path / "in-turn.log"))
    in_turn = run_spec(tmp_path / "in-turn", spec, data=raw)

    # Ten references, of which the first is ERM, and four final stages. Apart they are 26.
    assert len((tmp_path / "in-turn.log").read_text().split()) == 14
    processes = (tmp_path / "at-once.log").read_text().split()
    assert len(processes) == 14
    assert len(set(processes)) >= 4
    assert losses(at_once) == losses(in_turn)


def test_sharing_a_reference_changes_no_result_and_no_repeats_is_eiil(raw, tmp_path):
    spec = CMNIST_SPEC + algorithms("erm") + algorithms("eiil", solver="adam", solver_steps=50)
    alone = CMNIST_SPEC + algorithms("reiil", rounds=0, solver="adam", solver_steps=50)

    shared = losses(run_spec(tmp_path / "shared", spec, data=raw))

    assert shared["eiil"] == losses(run_spec(tmp_path / "alone", alone, data=raw))["reiil"]


@pytest.mark.parametrize("name", ["eiil", "rei-werm"])
def test_true_environments_are_never_read(raw, tmp_path, monkeypatch, name):
    spec, batches = CMNIST_SPEC + algorithms(name), "datasets.0.train.batch_size=64"
    labelled = losses(run_spec(tmp_path / "labelled", spec, batches, data=raw))
    prepare = CMNIST.prepare

    def relabel(self, raw, seed):
        for split in prepare(self, raw, seed):
            yield replace(split, rows=split.rows.assign(env=split.rows.index % 7))

    monkeypatch.setattr(CMNIST, "prepare", relabel)

    assert losses(run_spec(tmp_path / "relabelled", spec, batches, data=raw)) == labelled


def test_the_exported_minority_names_the_images_whose_colour_misleads(raw, tmp_path):
    study = run_spec(tmp_path, CMNIST_SPEC + algorithms("reiil", rounds=2), data=raw)
    rows = exported(study)
    recall = "SELECT value FROM metrics WHERE metric = 'recall' ORDER BY step"

    assert rows.position.tolist() == list(range(1000))
    assert set(rows.name) == {f"train/{i}" for i in range(1000)}
    assert (rows.minority == rows.shuffled).mean() > 0.97
    assert (rows.minority == (rows.prediction != rows.target)).all()
    assert query(study, recall).value.iloc[2] == rows.minority[rows.shuffled].mean()


@pytest.mark.parametrize("final", ["groupdro", "vrex", "coral", "dfr"])
def test_any_algorithm_can_be_the_final_stage(raw, tmp_path, final):
    spec = CMNIST_SPEC + algorithms("reiil", rounds=1, keep="best", final=final)

    study = run_spec(tmp_path, spec, "datasets.0.validation=0.3", data=raw)

    assert query(study, "FROM trials").status.tolist() == ["done"]
    assert len(exported(study)) == 700


@pytest.mark.parametrize(
    ("settings", "message"),
    [({"final": "reiil"}, "not infer its own"), ({"per_feature": True}, "is for regression")],
)
def test_settings_that_cannot_work_fail_before_training(raw, tmp_path, settings, message):
    spec = CMNIST_SPEC + algorithms("eiil", **settings)

    with pytest.raises(UserError, match=message):
        run_spec(tmp_path, spec, data=raw)


class Scripted:
    """A `Run` whose references err on given rows: a list for each, latest checkpoint first."""

    task = Binary(shape=(1,))

    def __init__(self, *references):
        self.references, self.rng = iter(references), np.random.default_rng(0)
        self.stages, self.records = {}, {}

    def train(self, name, rows, phase):
        self.stages[name] = rows
        return Network(nn.Identity(), nn.Identity())

    def checkpoints(self, net):
        return zip((200, 100, 0), next(self.references), strict=False)

    def predict(self, errors, rows):
        return torch.tensor([[-1.0 if row in errors else 20.0] for row in rows.index])

    def record(self, stage, split, values, step):
        self.records[step, split] = values

    def save(self, name, columns):
        self.saved = columns


SIX = Rows.of(np.zeros((6, 1)), np.ones(6, int), [0, 1] * 3, shuffled=np.arange(6) >= 2)


def test_each_reference_trains_on_the_last_majority_and_splits_all_rows():
    run = Scripted([{5}], [{0, 4}], [{4, 5}])

    REIIL(rounds=2, final=ERM()).fit(run, SIX)

    pools = [rows.index.tolist() for rows in run.stages.values()]
    assert pools[:3] == [[0, 1, 2, 3, 4, 5], [0, 1, 2, 3, 4], [1, 2, 3, 5]]
    assert run.stages["final"].env.tolist() == [0, 0, 0, 0, 1, 1]
    assert run.records[2, "minority"] == {
        "size": 2,
        "accuracy": 0,
        "recall": 0.25,
        "precision": 0.5,
    }
    assert run.records[2, "majority"] == {"size": 4, "accuracy": 1}
    assert run.records[3, "previous-minority"] == {"size": 2, "accuracy": 0.5}
    assert run.saved["rounds_in_minority"].tolist() == [1, 0, 0, 0, 2, 2]


@pytest.mark.parametrize("solver", ["exact", "adam"])
def test_a_reference_that_fits_everything_gives_way_to_its_latest_checkpoint_that_errs(solver):
    run = Scripted([set(), {3}, {0, 1}])

    EIIL(solver=solver, solver_steps=300, final=ERM()).fit(run, SIX)

    assert run.records[1, "reference"]["step"] == 100
    assert solver == "adam" or run.stages["final"].env.tolist() == [0, 0, 0, 1, 0, 0]


def test_a_later_round_with_one_side_keeps_the_last_split_and_says_so():
    run = Scripted([{5}], [set(), set()])

    REIIL(rounds=1, final=ERM()).fit(run, SIX)

    assert run.stages["final"].env.tolist() == [0, 0, 0, 0, 0, 1]
    assert run.records[2, "reference"] == {"one_sided": 1}


@pytest.mark.parametrize(("metric", "minority"), [("accuracy", 4), ("loss", 5)])
def test_the_best_round_follows_the_direction_of_the_validation_metric(metric, minority):
    run, scores = Scripted([{5}], [{4}]), iter([0.5, 0.2, 0.6])
    run.task = Binary(shape=(1,), val=Score(metric))
    run.new_network, run.validate = lambda: None, lambda net: next(scores)

    REIIL(rounds=1, keep="best", final=ERM()).fit(run, SIX)

    assert np.flatnonzero(run.saved["minority"]).tolist() == [minority]


def test_a_first_round_with_one_side_is_an_error():
    with pytest.raises(UserError, match="every checkpoint"):
        EIIL().fit(Scripted([set(), set()]), SIX)


def test_a_real_reference_that_memorises_its_data_still_gives_two_sides(tmp_path):
    spec = """
    search = { name = "none" }
    optimizers = [{ name = "adam", lr = 0.01 }]
    algorithms = [{ name = "eiil" }]
    datasets = [{ name = "rotated-digits", train = { steps = 301, batch_size = "full" } }]
    """
    study = run_spec(tmp_path, spec, "datasets.0.model.width=64")
    [step] = query(study, "SELECT value FROM metrics WHERE metric = 'step'").value

    assert step < 300
    assert 0 < exported(study).minority.sum() <= len(exported(study)) / 2
