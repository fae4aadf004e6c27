import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from oodbench.api import Rows, Split, group_quantile
from oodbench.builtin.datasets.groups import (
    GroupedClassification,
    with_empty_groups,
)
from oodbench.builtin.datasets.table.tasks import TableRegression
from oodbench.metrics.groups import group_means

NAMES = ("a", "b", "c")


def test_a_small_group_can_be_the_worst_group():
    correct = np.array([1, 1, 1, 1, 1, 1, 1, 0])
    assert group_quantile(correct, np.array([3, 3, 3, 3, 3, 3, 7, 7]), q=0) == 0.5


def test_a_row_counts_in_every_group_that_it_is_in_and_an_empty_group_in_no_score():
    masks = {"a": [1, 1, 0, 1], "b": [1, 0, 0, 0], "c": [0, 0, 0, 0]}
    rows = Rows.of(np.zeros((4, 1)), [0, 1, 1, 0], **masks)
    task = GroupedClassification(shape=(1,), outputs=2, groups=NAMES)

    metrics = task.metrics(torch.tensor([[1.0, 0.0]] * 4), rows)

    assert {k: v for k, v in metrics.items() if "/" in k or "group" in k} == pytest.approx(
        {"accuracy/a": 2 / 3, "accuracy/b": 1, "worst_group_accuracy": 2 / 3, "empty_groups": 1}
    )
    splits = with_empty_groups([Split("val", "val", rows)], NAMES)
    assert [(split.name, len(split.rows)) for split in splits] == [("val", 4), ("val [group c]", 0)]


def test_the_worst_group_of_a_regression_has_the_largest_error_or_none_that_is_finite():
    rows = Rows.of(np.zeros((3, 1)), [1.0, 3.0, 2.0], group=[0, 0, 2])
    task = TableRegression(shape=(1,), groups=NAMES)

    assert task.metrics(torch.zeros(3, 1), rows)["worst_group_mse"] == 5
    assert np.isnan(task.metrics(torch.tensor([[0], [0], [np.nan]]), rows)["worst_group_mse"])


@given(st.lists(st.tuples(st.integers(0, 4), st.booleans()), min_size=1))
def test_numbers_and_masks_give_the_plain_mean_of_each_group(pairs):
    groups, scores = map(np.array, zip(*pairs, strict=True))
    expected = pytest.approx({group: scores[groups == group].mean() for group in set(groups)})

    assert group_means(scores, groups, 5) == expected
    assert group_means(scores, groups[:, None] == np.arange(5), 5) == expected
