"""Metrics against scikit-learn's, or against values worked by hand."""

import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn import metrics

from oodbench.api import (
    Binary,
    Classification,
    Metric,
    Network,
    Predicted,
    Regression,
    Rows,
    Score,
    Split,
)
from oodbench.engine.hardware import CPU
from oodbench.engine.trainer import evaluation
from oodbench.engine.workload import Workload


def measure(task, outputs, targets):
    return task.metrics(torch.as_tensor(outputs), Rows.of(np.zeros(len(targets)), targets))


@pytest.mark.filterwarnings("ignore:y_pred contains classes")
@given(classes=st.integers(2, 5), size=st.integers(0, 40), seed=st.integers(0, 999))
def test_class_metrics_equal_scikit_learns_with_ties_and_unequal_classes(classes, size, seed):
    rng = np.random.default_rng(seed)
    targets = np.concatenate([np.arange(classes), rng.integers(2, size=size)])
    outputs = rng.integers(3, size=(len(targets), classes)).astype(np.float32)
    predictions, shares = outputs.argmax(1), torch.tensor(outputs).double().softmax(1).numpy()

    ours = measure(Classification(shape=(1,), outputs=classes), outputs, targets)

    areas = [metrics.roc_auc_score(targets == c, shares[:, c]) for c in range(classes)]
    assert ours["auroc"] == pytest.approx(np.mean(areas))
    assert ours["macro_f1"] == pytest.approx(
        metrics.f1_score(targets, predictions, average="macro")
    )
    assert ours["balanced_accuracy"] == pytest.approx(
        metrics.balanced_accuracy_score(targets, predictions)
    )


def test_calibration_error_weighs_each_bins_gap_by_its_rows():
    # Three rows at 0.9, of which two are right, and one right at 0.55.
    logits = torch.tensor([[0.9], [0.9], [0.1], [0.55]]).logit()

    ours = measure(Binary(shape=(1,)), logits, [1, 0, 0, 1])

    assert ours["ece"] == pytest.approx(3 / 4 * (0.9 - 2 / 3) + 1 / 4 * 0.45)
    assert ours["auroc"] == pytest.approx(2.5 / 4)


def test_a_split_of_one_class_has_no_auroc():
    assert math.isnan(measure(Binary(shape=(1,)), [[1.0], [2.0]], [1, 1])["auroc"])


def test_a_regression_has_its_absolute_and_squared_error():
    ours = measure(Regression(shape=(1,)), [[1.0], [5.0]], [2.0, 2.0])

    assert (ours["mae"], ours["mse"]) == (2.0, 5.0)


def test_a_metric_that_a_score_holds_is_measured():
    task = Regression(shape=(1,), ood=Score(Metric("worst", lambda s: s.scores.max(), False, "")))

    assert measure(task, [[1.0], [5.0]], [2.0, 2.0])["worst"] == 9.0


@given(a=st.floats(-1e3, 1e3), gap=st.floats(0.01, 10), higher=st.booleans())
def test_a_better_value_costs_less_and_any_costs_less_than_diverging(a, gap, higher):
    metric = Metric("any", float, higher, "points")

    assert (metric.cost(a + gap) < metric.cost(a)) == higher
    assert metric.cost(a) < 1


def test_many_classes_are_scored_the_same_without_keeping_their_outputs(monkeypatch):
    monkeypatch.setattr(evaluation, "_BLOCK_VALUES", 200 * 7)
    torch.manual_seed(0)
    task = Classification(shape=(200,), outputs=200, ood=Score(pooled=True))
    x, net = torch.randn(60, 200), Network(torch.nn.Identity(), torch.nn.Identity())
    rows = Rows.of(x, torch.where(torch.arange(60) % 3 == 0, 5, x.argmax(1)))
    splits = (Split("a", "test", rows[:25]), Split("b", "test", rows[25:]))

    found = evaluation.Evaluator(Workload(task, splits, rows, ""), CPU, 8, 0).measure(net)

    assert found.metrics["all test"] == pytest.approx(task.metrics(x, rows))
    assert not found.outputs["a"].outputs.numel()


def test_binary_targets_may_be_floats():
    outputs, targets = torch.tensor([[2.0], [-1.0], [1.0], [3.0]]), np.array([1.0, 0.0, 0.0, 1.0])

    found = Binary(shape=(1,)).metrics(outputs, Rows.of(outputs, targets))

    assert (found["accuracy"], found["balanced_accuracy"], found["auroc"]) == (0.75, 0.75, 1.0)


class OwnF1(Binary):
    def metrics(self, outputs, rows):
        return {"macro_f1": 0.123}


def test_a_tasks_own_metrics_decide_each_name_and_keep_a_scores_metric():
    outputs = torch.ones(2, 1)
    task = OwnF1(shape=(1,), val=Score("macro_f1"), ood=Score(Metric("rows", lambda s: 2.0)))
    split = Predicted(task, outputs, Rows.of(outputs, [0, 1]))

    assert task.metric_of(task.val).function(split) == 0.123
    assert task.read(split) == {"macro_f1": 0.123, "rows": 2.0}


class BothClasses(Binary):
    def metrics(self, outputs, rows):
        return {"gap": outputs[rows.targets == 1].min() - outputs[rows.targets == 0].max()}


def test_a_metric_that_half_of_the_rows_cannot_give_still_scores_the_whole():
    rows = Rows.of(torch.tensor([[0.0], [3.0]]), [0, 1])
    task = BothClasses(shape=(1,), val=Score("gap"), id=Score("gap"))
    evaluator = evaluation.Evaluator(
        Workload(task, (Split("v", "val", rows),), rows, ""), CPU, 2, 0
    )

    scores = evaluator.measure(Network(torch.nn.Identity(), torch.nn.Identity())).scores

    assert (scores.val_score, scores.id_score_a) == (3.0, None)
