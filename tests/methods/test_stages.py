"""What JTT, DFR and the methods that compare environments ask of the engine."""

import numpy as np
import pytest
import torch
from harness import run_spec
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from oodbench.api import Binary, Classification, Network, Regression, Rows, Train, UserError
from oodbench.builtin.algorithms.imbalance.dfr import DFR, balanced_subset
from oodbench.builtin.algorithms.imbalance.jtt import JTT
from oodbench.store import query


class Recorder:
    """A `Run` whose every stage returns one given network."""

    def __init__(self, task, net, validation=None, **train):
        self.task, self.net, self.validation = task, net, validation
        self.settings, self.rng = Train(**train), np.random.default_rng(0)
        self.stages, self.records = {}, {}

    def train(self, name, rows, phase):
        self.stages[name] = rows, phase
        return self.net

    def predict(self, net, rows):
        return net(rows.inputs.values[rows.index].float()).detach()

    def record(self, stage, split, values):
        self.records[stage] = values


def errs_on_row_two(**train):
    data = Rows.of(np.array([[1.0], [-1.0], [1.0], [1.0]]), [1, 0, 0, 1], env=[0, 0, 1, 1])
    return Recorder(Binary(shape=(1,)), Network(nn.Identity(), nn.Identity()), **train), data


def test_jtt_repeats_the_errors_of_a_brief_training_and_reads_no_environments():
    run, data = errs_on_row_two(steps=100)

    JTT(identify=0.1, upweight=3).fit(run, data)

    (first, brief), (second, _) = run.stages.values()
    assert brief.train.steps == 10
    assert second.index.tolist() == [0, 1, 2, 2, 2, 3]
    assert first.env_count == second.env_count == 1
    assert run.records["errors"] == {"size": 1, "share": 0.25}


def test_jtts_repeats_do_not_lengthen_an_epoch():
    run, data = errs_on_row_two(epochs=5, batch_size=2, eval_every="epoch")

    JTT(upweight=100).fit(run, data)

    rows, phase = run.stages["final"]
    assert (phase.train.total_steps(len(rows)), phase.train.eval_every) == (10, 2)


def test_jtt_weights_a_full_batch_in_place_of_growing_it():
    run, data = errs_on_row_two(batch_size="full")

    JTT(upweight=100).fit(run, data)

    rows, phase = run.stages["final"]
    assert (rows.env.tolist(), phase.objective.times) == ([0, 0, 1, 0], 100)


@pytest.mark.parametrize("method", [JTT(), DFR()])
def test_methods_that_need_classes_refuse_a_regression(method):
    with pytest.raises(UserError, match="this is a regression"):
        method.check(Regression(shape=(1,)))


@given(st.lists(st.tuples(st.integers(-1, 2), st.integers(0, 2)), min_size=1, max_size=40))
def test_a_balanced_subset_has_the_smallest_groups_size_from_every_group(groups):
    env, labels = zip(*groups, strict=True)
    rows = Rows.of(np.zeros((len(groups), 1)), labels, env)

    subset = balanced_subset(rows, np.random.default_rng(0)).tolist()

    smallest = min(map(groups.count, groups))
    assert len(set(subset)) == len(subset)
    assert sorted(groups[i] for i in subset) == sorted(list(set(groups)) * smallest)


def with_shortcut(agreement, seed):
    """The first feature is the label with noise. The second is the environment, far from 0."""
    rng = np.random.default_rng(seed)
    labels = rng.integers(2, size=20_000)
    env = np.where(rng.random(20_000) < agreement, labels, 1 - labels)
    return Rows.of(np.stack([rng.normal(labels, 0.5), 100 * env + 500], axis=1), labels, env)


@pytest.mark.parametrize("task", [Binary(shape=(2,)), Classification(shape=(2,), outputs=2)])
def test_dfr_drops_a_shortcut_that_its_validation_rows_also_have(task):
    net = Network(nn.Identity(), nn.Sequential(nn.Dropout(0), nn.Linear(2, task.outputs)))
    run = Recorder(task, net, validation=with_shortcut(0.9, seed=1))

    refitted = DFR(draws=2).fit(run, with_shortcut(0.9, seed=0))

    test = with_shortcut(0.1, seed=2)
    # Unit-spaced Gaussians of deviation 0.5 allow Φ(1) = 0.84, with log-odds of slope 4.
    assert task.scores(run.predict(refitted, test), test).mean() == pytest.approx(0.84, abs=0.02)
    assert refitted.head[1].weight[-1, 0].item() == pytest.approx(4, abs=0.3)


def test_dfr_never_predicts_a_class_that_has_no_rows():
    rows = Rows.of(np.tile(np.eye(3), (10, 1)), [0, 1, 3] * 10)
    net = Network(nn.Identity(), nn.Linear(3, 4))

    DFR().fit(Recorder(Classification(shape=(3,), outputs=4), net, rows), rows)

    assert net(torch.eye(3)).argmax(1).tolist() == [0, 1, 3]
    assert net(torch.zeros(1, 3)).argmax() != 2


def test_dfr_refuses_before_training_if_validation_lacks_a_class():
    run, data = errs_on_row_two()
    run.validation = data[data.targets == 1]

    with pytest.raises(UserError, match="none is of class 0"):
        DFR().fit(run, data)
    assert not run.stages


def test_dfr_is_scored_only_on_the_validation_rows_that_it_did_not_fit(tmp_path):
    spec = """
        search.name = "none"
        datasets = [{ name = "colored-digits", train = { steps = 5 } }]
        algorithms = [{ name = "dfr", share = 0.95, draws = 1 }]
    """

    study = run_spec(tmp_path, spec)

    sql = "SELECT value FROM metrics WHERE split = '+90%/out' AND metric = 'accuracy'"
    sixths = query(study, sql).value * 6  # 113 of the split's 119 rows are lent
    assert len(sixths) == 3
    assert sixths.tolist() == pytest.approx(sixths.round().tolist())
