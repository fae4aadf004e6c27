"""What a peer's numbers do not show: refusals, other kinds of task, and values worked by hand."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from methods.fixed import batch_of, wave
from methods.updates import IMAGES, OPTIMIZERS, VECTORS, WIDTH, Updates, batch_at, network, summary
from scipy.stats import norm
from torch import nn

from oodbench.api import (
    Algorithm,
    Batch,
    Binary,
    InapplicableError,
    Network,
    Regression,
    Rows,
    Train,
)
from oodbench.builtin.algorithms.aligning.distances import KernelDistance, MomentDistance
from oodbench.builtin.algorithms.aligning.distributions import AlignedRisk
from oodbench.builtin.algorithms.aligning.selfreg import classmates
from oodbench.builtin.algorithms.context.networks import ContextInHead
from oodbench.builtin.algorithms.gradients.trm import ProbeFit
from oodbench.builtin.algorithms.risks.eqrm import smoothed_quantile

SGD = OPTIMIZERS["sgd"]
SQUARED = Regression(shape=(4,))
ON_FEATURES = "coral mmd causirl-coral causirl-mmd cad cond-cad dann cdann adrmx transfer trm"
ON_RISKS = "groupdro vrex eqrm rdm andmask sandmask iga fishr fish mldg arm mtl"
COMPARING = f"{ON_FEATURES} {ON_RISKS}".split()
FOR_CLASSES = ["cond-cad", "selfreg", "cdann", "adrmx", "sagnet", "rsc"]
ALL = [*COMPARING, "mixup", "selfreg", "sagnet", "urm", "rsc", "sd", "ib-erm", "ib-irm", "cvar-dro"]


class Checking:
    """A `Run` that only checks its stage, as the engine does before any training."""

    task, rng = VECTORS, np.random.default_rng(0)

    def __init__(self, name, envs=2, net=None, unlabeled=None, size=8):
        self.settings, self.unlabeled, self._net = Train(batch_size=size), unlabeled, net
        rows = Rows.of(wave(12, 4), np.arange(12) % 3, np.arange(12) % envs)
        Algorithm.named(name).fit(self, rows)

    def new_network(self):
        return self._net or network(VECTORS)

    def train(self, name, rows, phase):
        self.objective = phase.objective
        self.objective.check(phase.start or self.new_network(), rows)


def at_once(name):
    """Return settings under which a method's own loss begins at once, and gently."""
    fields = type(Algorithm.named(name)).model_fields
    wanted = {"anneal": 0, "irm_anneal": 0, "weight": 0.05, "irm_weight": 0.05, "late_rate": 1.0}
    return {key: value for key, value in wanted.items() if key in fields}


def trained(run, steps=3):
    for step in range(steps):
        run.take(step)
    return summary(run.net.features.parameters())


@pytest.mark.parametrize("name", COMPARING)
def test_a_method_that_compares_environments_refuses_one_and_gets_two_in_every_batch(name):
    assert Checking(name).objective.min_envs == 2
    with pytest.raises(InapplicableError, match="training environment"):
        Checking(name, envs=1)


def test_mixup_gets_two_environments_in_a_batch_where_there_are_two():
    assert [Checking("mixup", envs).objective.min_envs for envs in (1, 3)] == [1, 2]


@pytest.mark.parametrize("name", [*ON_FEATURES.split(), "sagnet", "urm", "ib-erm", "ib-irm"])
def test_a_method_that_works_on_features_refuses_a_linear_model(name):
    with pytest.raises(InapplicableError, match="linear or frozen"):
        Checking(name, net=Network(nn.Identity(), nn.Linear(4, 3)))


@pytest.mark.parametrize("name", ["mmd", "causirl-mmd", "cad", "cond-cad", "adrmx", "rdm"])
def test_a_method_that_pairs_all_rows_refuses_a_huge_batch(name):
    with pytest.raises(InapplicableError, match="at most 8,192"):
        Checking(name, size=10_000)


@pytest.mark.parametrize("name", FOR_CLASSES)
def test_a_method_that_needs_classes_refuses_a_regression(name):
    with pytest.raises(InapplicableError, match="this is a regression"):
        Algorithm.named(name).check(SQUARED)


@pytest.mark.parametrize(
    ("name", "task"),
    [(name, Binary(shape=(4,))) for name in ALL]
    + [(name, SQUARED) for name in ALL if name not in FOR_CLASSES],
    ids=lambda value: value if isinstance(value, str) else type(value).__name__,
)
def test_a_method_is_not_erm_on_one_logit_or_on_a_regression(name, task):
    ours, erm = (trained(Updates(n, at_once(n), SGD, task)) for n in (name, "erm"))

    assert np.isfinite(ours).all()
    assert ours != pytest.approx(erm, abs=1e-6)


class InThousands(Regression):
    """Its head gives, and its targets are in, other units than its loss."""

    def losses(self, outputs, targets):
        return super().losses(outputs / 1000, targets)

    def slopes(self, outputs, targets):
        return super().slopes(outputs / 1000, targets)


class Thousandfold(Network):
    def forward(self, x):
        return 1000 * super().forward(x)


class InOtherUnits(Updates):
    def new_network(self):
        net = super().new_network()
        return Thousandfold(net.features, net.head)


@pytest.mark.parametrize("name", sorted({*ALL} - {*FOR_CLASSES, "trm"}))
def test_a_subclasss_forward_trains_and_the_targets_units_change_nothing(name):
    plain = trained(Updates(name, at_once(name), SGD, SQUARED))

    scaled = trained(InOtherUnits(name, at_once(name), SGD, InThousands(shape=(4,))))

    assert scaled == pytest.approx(plain, abs=1e-4)


@pytest.mark.parametrize("name", ["coral", "mmd", "dann"])
def test_one_environment_is_enough_beside_unlabeled_rows_which_then_move_the_features(name):
    objective, net = Checking(name, envs=1, unlabeled=object()).objective, network(VECTORS)
    objective.envs = 1
    objective.setup(net, WIDTH)
    target, env = wave(6, 4, phase=1).requires_grad_(), torch.zeros(6, dtype=torch.long)
    batch = Batch(wave(6, 4), env, env, env[:1], unlabeled=target)

    getattr(objective, "network_loss", objective)(net, batch).backward()

    assert objective.uses_unlabeled
    assert target.grad.any()


def test_coral_matches_unlabeled_rows_as_one_more_environment():
    env, x = torch.zeros(2, dtype=torch.long), torch.tensor([[0.0], [2.0]])
    batch = Batch(x, x[:, 0], env, env[:1], unlabeled=torch.tensor([[3.0], [5.0], [7.0]]))
    objective = AlignedRisk(SQUARED, 1.0, MomentDistance(), adapts=True)

    loss = objective(Network(nn.Identity(), nn.Identity()), batch)

    assert loss.item() == pytest.approx((1 - 5) ** 2 + (2 - 4) ** 2)  # means, then variances


def test_the_discrepancy_of_two_points_is_unchanged_far_from_the_origin():
    expected = sum(2 - 2 * np.exp(-(10.0**power) / 16) for power in range(-3, 4))

    found = KernelDistance()(torch.tensor([[1e4], [1e4 + 0.25]]), torch.eye(2))

    assert found.item() == pytest.approx(expected, rel=1e-5)


@given(st.lists(st.floats(0, 5, width=32), min_size=2, max_size=6), st.floats(0.5, 0.99))
def test_eqrms_loss_is_where_the_smoothed_distribution_reaches_its_level(risks, level):
    risks = np.array([*risks, 6.0])
    bandwidth = 1.06 * risks.std(ddof=1) * len(risks) ** -0.2

    found = smoothed_quantile(torch.tensor(risks, dtype=torch.float32), level).item()

    assert norm.cdf(found, risks, bandwidth).mean() == pytest.approx(level, abs=1e-4)


def test_eqrm_on_equal_risks_is_that_risk_with_a_finite_gradient():
    risks = torch.full((3,), 0.5, requires_grad=True)

    (loss := smoothed_quantile(risks, 0.9)).backward()

    assert loss.item() == 0.5
    assert risks.grad.sum().item() == pytest.approx(1)


@given(st.lists(st.integers(0, 3), min_size=1, max_size=12))
def test_selfregs_partners_are_a_permutation_within_classes(labels):
    batch = batch_of(None, labels, [0] * len(labels))

    partners = classmates(batch)

    assert sorted(partners.tolist()) == list(range(len(labels)))
    assert batch.y[partners].tolist() == labels


def test_trms_series_begins_with_the_vector_itself():
    # One row of x = ½ under a squared error has H = 2x² = ½, so the series is 1 + ½ + … + 2⁻¹⁰.
    inputs, env = torch.tensor([[0.5, 1.0]]), torch.zeros(1, dtype=torch.long)
    fit = ProbeFit(lambda outputs: outputs[:, 0].square(), inputs, torch.ones(1, 1), env)

    found = fit.inverse_hessian_times(torch.zeros(1, 1, 2), torch.ones(1, 1, 2))

    assert found.flatten().tolist() == [2 - 2**-10, 0]


def test_mtl_predicts_from_each_row_and_the_mean_of_its_pass():
    net = ContextInHead(Network(nn.Identity(), nn.Linear(1, 1, bias=False)), nn.Identity)
    next(net.head.parameters()).data = torch.tensor([[1.0, 10.0]])

    assert net(torch.tensor([[1.0], [3.0]])).flatten().tolist() == [21, 23]


@pytest.mark.parametrize(("name", "task"), [("arm", IMAGES), ("arm", VECTORS), ("mtl", VECTORS)])
def test_a_context_is_of_one_environments_rows_in_any_order_and_is_exported(name, task):
    net, x = Updates(name, {}, SGD, task).net.eval(), batch_at(0, task).x

    exported = torch.export.export(net, (x[:6],)).module()

    assert net.context_rows == 6
    torch.testing.assert_close(exported(x[6:12].flip(0)).flip(0), net(x[6:12]))
    assert not torch.allclose(net(x)[:6], net(x[:6]))


@pytest.mark.parametrize("name", ["arm", "selfreg"])
def test_every_module_that_a_method_adds_trains(name):
    run = Updates(name, {}, SGD)
    added = run.net.summary if name == "arm" else run.objective
    before = summary(added.parameters())

    run.take(0)

    assert all(np.not_equal(summary(added.parameters()), before))


@pytest.mark.parametrize("name", ["sandmask", "mldg"])
def test_defaults_at_which_the_peer_never_moves_do_train_on_two_environments(name):
    run = Updates(name, {}, SGD)
    batch = batch_at(0, VECTORS)[:12]
    batch = batch_of(batch.x, batch.y, batch.env)
    before = F.cross_entropy(run.net(batch.x), batch.y)

    run.stepper(batch)

    assert F.cross_entropy(run.net(batch.x), batch.y) < before - 1e-3
