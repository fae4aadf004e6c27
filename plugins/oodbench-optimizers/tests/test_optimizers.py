import copy

import pytest
import pytorch_optimizer
import torch
from oodbench_optimizers.lion import Lion
from oodbench_optimizers.sam import SAM
from oodbench_optimizers.schedule_free import ScheduleFree
from oodbench_optimizers.soap import SOAP
from torch import nn

from oodbench.api import Network, Optimizer
from oodbench.testing import check


def point(*values):
    net = Network(nn.Identity(), nn.Linear(len(values), 1, bias=False))
    net.head.weight.data = torch.tensor([values])
    return net


def closure_of(net, loss=lambda net: net.head.weight.square().sum() / 2):
    @torch.enable_grad()
    def closure():
        net.zero_grad()
        (value := loss(net)).backward()
        return value.detach()

    return closure


def descend(plugin, net, steps):
    opt = plugin.build(net)
    for _ in range(steps):
        plugin.step(opt, closure_of(net))
    return plugin.weights(opt, net)["head.weight"][0].tolist()


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("soap", {}),
        ("lion", {}),
        ("schedule-free", {}),
        ("sam", {}),
        ("sam", {"base": {"name": "muon", "lr": 0.02}}),
        ("sam", {"base": {"name": "schedule-free", "lr": 0.02}}),
    ],
    ids=str,
)
def test_it_learns_follows_a_schedule_and_resumes_through_irms_reset(name, settings):
    assert [str(finding) for finding in check(name, settings) if finding.status != "pass"] == []


def test_sam_descends_the_gradient_of_a_point_rho_uphill():
    # The gradient at (3, 4) has length 5, so the point is (3.6, 4.8).
    end = descend(SAM(rho=1, base=Optimizer.named("sgd", lr=0.5)), point(3.0, 4.0), steps=1)

    assert end == pytest.approx([3 - 1.8, 4 - 2.4])


def test_sam_agrees_with_the_librarys():
    torch.manual_seed(0)
    ours, x = Network(nn.Sequential(nn.Linear(3, 5), nn.Tanh()), nn.Linear(5, 1)), torch.randn(8, 3)
    theirs = copy.deepcopy(ours)
    plugin = SAM(rho=0.2, base=Optimizer.named("momentum", lr=0.1))
    opt = plugin.build(ours)
    peer = pytorch_optimizer.SAM(theirs.parameters(), torch.optim.SGD, 0.2, lr=0.1, momentum=0.9)

    def loss(net):
        return (net(x) - 1).square().mean()

    for _ in range(5):
        plugin.step(opt, closure_of(ours, loss))
        closure_of(theirs, loss)()
        peer.step(closure_of(theirs, loss))

    torch.testing.assert_close(ours.state_dict(), theirs.state_dict())


def test_sam_wraps_a_base_that_takes_a_closure_itself():
    class TwoSteps(Optimizer):
        needs_closure = True

        def build(self, net):
            return torch.optim.SGD(net.parameters(), lr=0.5)

        def step(self, opt, closure):
            opt.step(closure)
            opt.step(closure)

    # Each step is θ ← θ − (θ + 1) / 2: 7, 3, 1.
    assert descend(SAM(rho=1, base=TwoSteps()), point(7.0), steps=1) == pytest.approx([1])


def test_lion_moves_by_the_rate_and_decays_apart_from_it():
    end = descend(Lion(lr=0.1, weight_decay=0.5), point(10.0, -0.5), steps=1)

    assert end == pytest.approx([9.5 - 0.1, -0.475 + 0.1])


def test_schedule_free_evaluates_the_mean_of_its_iterates():
    # With β₂ = 0 each step is η times a sign, so the iterates are 0.9, 0.8 and 0.7.
    net = point(1.0)

    end = descend(ScheduleFree(lr=0.1, beta2=0, warmup=0), net, steps=3)

    assert end == pytest.approx([0.8])
    assert net.head.weight.item() == pytest.approx(0.9 * 0.8 + 0.1 * 0.7)


def test_soap_steps_along_the_gradient_where_adam_steps_by_its_sign():
    # The first step only finds the basis, in which the gradient (3, 4) is (5, 0).
    end = descend(SOAP(lr=0.1, weight_decay=0, eps=1e-4), point(3.0, 4.0), steps=2)

    assert end == pytest.approx([3 - 0.06, 4 - 0.08], abs=2e-3)


@pytest.mark.parametrize(
    ("width", "max_dim", "sides"),
    [(512, "auto", [2, 512]), (513, "auto", [2]), (513, 600, [2, 513])],
)
def test_soap_leaves_the_long_side_of_a_lopsided_weight_alone(width, max_dim, sides):
    net = Network(nn.Identity(), nn.Linear(width, 2))
    opt = SOAP(max_dim=max_dim).build(net)

    opt.step(closure_of(net))

    assert [len(basis) for basis in opt.state[net.head.weight]["Q"] if len(basis)] == sides


def test_soap_diverges_on_gradients_that_are_not_finite_without_raising():
    net = point(*[float("nan")] * 5)

    assert torch.tensor(descend(SOAP(), net, steps=12)).isnan().all()
