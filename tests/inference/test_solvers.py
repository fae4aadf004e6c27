"""The solvers and the linear forms, against the papers' own way of computing them."""

import itertools

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from oodbench.api import Batch, Binary, Network, Outputs, Regression
from oodbench.builtin.algorithms.inference.environments import (
    smaller_side,
    split_by_adam,
    split_exactly,
)
from oodbench.builtin.algorithms.inference.inferred import BalancedRisk
from oodbench.builtin.algorithms.risks.irm import IRM


def objective(slopes, side):
    return (slopes[side].sum() ** 2 + slopes[~side].sum() ** 2) / (2 * len(slopes) ** 2)


@given(st.lists(st.integers(-50, 50), min_size=1, max_size=8))
def test_no_split_beats_the_exact_one(values):
    slopes = np.array(values, float)
    every = (np.array(side) for side in itertools.product([False, True], repeat=len(slopes)))

    best = max(objective(slopes, side) for side in every)

    assert objective(slopes, split_exactly(torch.tensor(slopes))) == best


def test_the_exact_split_of_a_binary_model_is_its_errors_however_confident():
    logits, labels = torch.tensor([[30.0], [0.1], [-0.1], [-30.0]]), torch.tensor([1, 0, 0, 1])

    side = split_exactly(Binary(shape=(1,)).slopes(logits, labels))

    assert side.tolist() == [False, True, False, True]


@pytest.mark.parametrize("width", [1, 4])
def test_adam_without_autograd_gives_the_split_of_double_backward(width):
    torch.manual_seed(0)
    terms, y, start = torch.randn(300, width), torch.randn(300), torch.randn(300)
    scale, u = torch.ones(width, requires_grad=True), start.clone().requires_grad_()
    losses, adam = (terms @ scale - y).square(), torch.optim.Adam([u], 0.01)
    for _ in range(60):  # too few to converge, so that the whole path must agree
        risks = [(losses * q).mean() for q in (u.sigmoid(), 1 - u.sigmoid())]
        slopes = [torch.autograd.grad(risk, scale, create_graph=True)[0] for risk in risks]
        adam.zero_grad()
        (-torch.stack(slopes).square().mean()).backward(retain_graph=True)
        adam.step()

    side = split_by_adam(2 * (terms.sum(1) - y)[:, None] * terms, start, 0.01, 60)

    assert side.tolist() == (u > 0).tolist() != (start > 0).tolist()


def test_the_minority_is_the_smaller_side_whichever_was_marked():
    assert smaller_side(np.array([True, True, False])).tolist() == [False, False, True]
    assert smaller_side(np.array([False, False, True])).tolist() == [False, False, True]


def test_a_side_of_one_row_weighs_as_much_as_a_side_of_three():
    x, env = torch.tensor([[1.0], [1.0], [1.0], [3.0]]), torch.tensor([0, 0, 0, 1])
    batch = Batch(x, torch.zeros(4), env, torch.arange(2))

    risk = BalancedRisk(Regression(shape=(1,)))(Network(nn.Identity(), nn.Identity()), batch)

    assert risk.item() == pytest.approx((1 + 9) / 2)


def test_the_per_feature_penalty_squares_each_weights_gradient_apart():
    features, targets = torch.tensor([[1.0, -3.0]]), torch.tensor([1.0])
    out = Outputs(Regression(shape=(2,)), features, torch.tensor([[2.0]]), targets)
    batch = Batch(features, targets, torch.tensor([0]), torch.tensor([0]))

    penalty = IRM(per_feature=True, estimator="square").penalty(out, batch)

    assert penalty.item() == (2**2 + 6**2) / 2
