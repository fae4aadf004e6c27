import itertools
import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from methods.fixed import TASK, batch_of, network, three_envs, wave
from torch import nn

from oodbench.api import Network, Regression, Risk, Train
from oodbench.builtin.algorithms.aligning.distances import MomentDistance
from oodbench.builtin.algorithms.aligning.distributions import AlignedRisk
from oodbench.builtin.algorithms.imbalance.jtt import UpweightedRisk
from oodbench.builtin.algorithms.risks.groupdro import RobustRisk
from oodbench.builtin.algorithms.risks.irm import IRM
from oodbench.builtin.algorithms.risks.mixup import MixedRisk
from oodbench.builtin.algorithms.risks.vrex import VREx
from oodbench.builtin.optimizers.plain import SGD, Momentum
from oodbench.engine.hardware import Hardware
from oodbench.engine.trainer.step import Stepper

SQUARED = Regression(shape=(1,))
IDENTITY = Network(nn.Identity(), nn.Identity())


def stepper(objective, optimizer=None, precision="fp32", **train):
    hardware = Hardware(torch.device("cpu"), precision)
    return Stepper(network(), objective, optimizer or SGD(lr=0.5), Train(**train), 4, hardware)


def weights(step):
    return nn.utils.parameters_to_vector(step.net.parameters()).detach()


def coral(task, weight):
    return AlignedRisk(task, weight, MomentDistance())


def penalised(name, weight):
    if name == "coral":
        return coral(TASK, weight)
    return {"irm": IRM, "vrex": VREx}[name](weight=weight, anneal=0).objective(TASK)


def with_risks(risks, env, step=0):
    """A batch on which `IDENTITY` has these squared errors."""
    return batch_of(torch.tensor(risks).sqrt()[:, None], torch.zeros(len(risks)), env, step)


@pytest.mark.parametrize("name", ["irm", "vrex", "coral"])
def test_the_penalty_weight_changes_the_update(name):
    without, heavy = stepper(penalised(name, 0)), stepper(penalised(name, 1000))
    erm = stepper(Risk(TASK))
    for step in (without, heavy, erm):
        step(three_envs())

    torch.testing.assert_close(weights(without), weights(erm))
    assert (weights(heavy) - weights(erm)).abs().max() > 1


def test_groupdro_on_identical_environments_is_erm():
    one = three_envs()
    batch = batch_of(one.x.repeat(3, 1), one.y.repeat(3), torch.arange(36) // 12)

    loss = RobustRisk(TASK, eta=0.1, envs=3)(network(), batch)

    torch.testing.assert_close(loss, Risk(TASK)(network(), one))


def test_groupdro_remembers_environments_that_a_batch_lacks():
    objective = RobustRisk(SQUARED, eta=math.log(2), envs=3)

    first = objective(IDENTITY, with_risks([1.0, 2.0], env=[0, 2], step=0))  # weights 2 : 1 : 4
    second = objective(IDENTITY, with_risks([1.0], env=[1], step=1))  # 2 : 2 : 4

    assert first.item() == pytest.approx(3 / 2 * (2 * 1 + 4 * 2) / 7)
    assert second.item() == pytest.approx(3 / 1 * (2 * 1) / 8)


def test_groupdro_survives_risks_whose_exponential_overflows():
    loss = RobustRisk(SQUARED, eta=0.1, envs=2)(IDENTITY, with_risks([1e6, 4e6], env=[0, 1]))

    assert loss.item() == 4e6


def test_vrex_weighs_environments_equally_whatever_their_size():
    batch = with_risks([1.0, 1.0, 1.0, 9.0], env=[0, 0, 0, 1])

    assert VREx(weight=10, anneal=0).objective(SQUARED)(IDENTITY, batch).item() == 5 + 10 * 16


def test_coral_takes_unequal_environments_and_one_of_a_single_row():
    batch = with_risks([0.0, 4.0, 16.0, 25.0], env=[0, 0, 0, 1])  # features 0, 2, 4 and 5
    risk, means, variances = (20 / 3 + 25) / 2, (2 - 5) ** 2, (4 - 0) ** 2

    loss = coral(SQUARED, weight=2)(IDENTITY, batch)

    assert loss.item() == pytest.approx(risk + 2 * (means + variances))


@pytest.mark.parametrize("width", [5, 40])
def test_coral_is_the_pairwise_definition_with_fewer_features_than_rows_and_with_more(width):
    x = torch.randn(12, width, generator=torch.Generator().manual_seed(0), requires_grad=True)
    net = Network(nn.Identity(), nn.AdaptiveAvgPool1d(1))
    batch = batch_of(x, torch.zeros(12), [0] * 3 + [1] * 4 + [2] * 5)
    expected = sum(
        (a.mean(0) - b.mean(0)).square().mean() + (a.T.cov() - b.T.cov()).square().mean()
        for a, b in itertools.combinations(x.split([3, 4, 5]), 2)
    )

    penalty = coral(SQUARED, 3)(net, batch) - coral(SQUARED, 0)(net, batch)

    torch.testing.assert_close(penalty, expected)
    torch.testing.assert_close(torch.autograd.grad(penalty, x), torch.autograd.grad(expected, x))


@pytest.mark.parametrize(
    "make",
    [
        lambda: Risk(TASK),
        lambda: IRM(anneal=0, estimator="square").objective(TASK),
        lambda: penalised("irm", 100),
        lambda: penalised("vrex", 100),
        lambda: penalised("coral", 1),
        lambda: RobustRisk(TASK, 0.5, 3),
    ],
    ids=["erm", "irm-square", "irm-halves", "vrex", "coral", "groupdro"],
)
def test_doubling_the_batch_keeps_the_loss(make):
    def repeated(times):  # many rows, as CORAL's covariance divides by one fewer
        one = three_envs()
        return batch_of(one.x.repeat(times, 1), one.y.repeat(times), one.env.repeat(times))

    once, twice = (make()(network(), repeated(times)).item() for times in (500, 1000))

    assert twice == pytest.approx(once, rel=1e-4)


def test_sgd_is_still_sgd_on_its_schedule_after_irms_reset():
    objective = IRM(weight=2, anneal=2).objective(TASK)
    step = stepper(objective, Momentum(lr=0.1), schedule="linear")
    for i in range(2):
        step(three_envs(i))
    before = weights(step)
    gradients = torch.autograd.grad(objective(step.net, three_envs(2)), list(step.net.parameters()))

    step(three_envs(2))

    # Half of the rate is left, and none of the momentum.
    expected = before - 0.05 * nn.utils.parameters_to_vector(gradients)
    torch.testing.assert_close(weights(step), expected)


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_a_huge_penalty_is_finite_and_in_fp32_under_amp(precision):
    objective = IRM(weight=1e5, anneal=0, estimator="square").objective(TASK)
    exact = objective(network(), three_envs()).item()

    loss = stepper(objective, precision=precision)(three_envs())

    assert exact > torch.finfo(torch.float16).max
    assert loss.dtype == torch.float32
    assert loss.item() == pytest.approx(exact, rel=0.03)


def test_jtts_weights_give_the_loss_of_repeated_rows():
    batch = with_risks([1.0, 4.0, 9.0], env=[0, 1, 0])

    assert UpweightedRisk(SQUARED, times=3)(IDENTITY, batch).item() == pytest.approx(22 / 5)


def blends(env, step=0, alpha=2.0, x=None, features=None):
    """Return Mixup's loss on one-hot rows, and what reached the head: each blend's recipe."""
    rows, seen = len(env), []
    head = nn.Linear(rows, 3, bias=False)
    head.weight.data = wave(3, rows)
    head.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0]))
    batch = batch_of(torch.eye(rows) if x is None else x, torch.arange(rows) % 3, env, step)
    loss = MixedRisk(TASK, alpha, seed=0)(Network(features or nn.Identity(), head), batch)
    return loss, seen[0]


@given(st.lists(st.integers(0, 3), min_size=2, max_size=12), st.integers(0, 1000))
def test_mixup_blends_labels_as_it_blends_inputs(env, step):
    loss, recipes = blends(env, step)

    env = torch.tensor(env)
    soft_labels = recipes @ torch.eye(3)[torch.arange(len(env)) % 3]
    logits = recipes @ wave(3, len(env)).T
    losses = nn.functional.cross_entropy(logits, soft_labels, reduction="none")
    torch.testing.assert_close(
        loss, torch.stack([losses[env == e].mean() for e in env.unique()]).mean()
    )


@given(st.lists(st.integers(1, 4), min_size=2, max_size=5), st.integers(0, 1000))
def test_mixup_pairs_each_environment_with_one_other_and_uses_them_all(sizes, step):
    env = torch.arange(len(sizes)).repeat_interleave(torch.tensor(sizes)).flip(0)

    _, recipes = blends(env.tolist(), step)

    partners = env[(recipes - recipes.diag().diag()).argmax(1)]
    pairs = dict.fromkeys(zip(env.tolist(), partners.tolist(), strict=True))
    assert all(own != other for own, other in pairs)
    assert sorted(other for _, other in pairs) == list(range(len(sizes)))


def test_mixups_shares_have_the_variance_of_their_beta_distribution():
    shares = torch.cat([blends([0, 1], step, alpha=0.5)[1].diag() for step in range(400)])

    assert shares.mean().item() == pytest.approx(0.5, abs=0.04)
    assert shares.var().item() == pytest.approx(1 / (4 * (2 * 0.5 + 1)), abs=0.01)


def test_mixup_blends_the_features_of_inputs_that_are_not_numbers():
    env, lookup = [0, 0, 1, 1], nn.Embedding.from_pretrained(torch.eye(4))

    from_tokens, _ = blends(env, x=torch.arange(4), features=lookup)

    assert from_tokens == blends(env)[0]


def test_mixup_blends_the_features_of_numbers_that_stand_for_categories():
    class Categorical(type(TASK)):
        inputs_blend = False

    seen, net = [], network()
    net.features.register_forward_pre_hook(lambda _, inputs: seen.extend(inputs))

    MixedRisk(Categorical(shape=(4,), outputs=3), 2.0, seed=0)(net, three_envs())

    torch.testing.assert_close(seen, [three_envs().x])
