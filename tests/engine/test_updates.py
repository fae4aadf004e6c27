"""Objectives that make their own update, against the same steps taken by hand."""

import copy
import weakref

import pytest
import torch
import torch.nn.functional as F
from oodbench_optimizers.sam import SAM
from torch import nn

from oodbench.api import Batch, Classification, Network, Objective, Optimizer, Risk, Train
from oodbench.builtin.optimizers.adaptive import Adam, RMSprop
from oodbench.builtin.optimizers.plain import SGD, Momentum
from oodbench.engine.fast.placement import place
from oodbench.engine.hardware import Hardware
from oodbench.engine.trainer.step import Stepper
from oodbench.util.errors import UserError

TASK = Classification(shape=(4,), outputs=3)


def make_batch(step=0):
    generator = torch.Generator().manual_seed(step)
    x, y = torch.randn(8, 4, generator=generator), torch.randint(3, (8,), generator=generator)
    return Batch(x, y, torch.arange(8) // 4, torch.arange(2), step)


def make_net(*layers):
    torch.manual_seed(0)
    features = nn.Sequential(nn.Linear(4, 5), *layers, nn.Tanh(), nn.Linear(5, 5), nn.Tanh())
    return Network(features, nn.Linear(5, 3))


def make_stepper(objective, optimizer=None, precision="fp32", net=None, **train):
    hardware = Hardware(torch.device("cpu"), precision)
    net = place(net or make_net(), hardware)
    objective.setup(net, 5)
    return Stepper(net, objective, optimizer or SGD(lr=0.1), Train(**train), 4, hardware)


def trained(objective, optimizer=None, steps=3, **settings):
    stepper = make_stepper(objective, optimizer, **settings)
    for step in range(steps):
        stepper(make_batch(step))
    return weights(stepper.net)


def weights(net):
    return nn.utils.parameters_to_vector(net.parameters()).detach()


def risk(net, batch):
    return F.cross_entropy(net(batch.x), batch.y)


class Minimising(Objective):
    def update(self, net, batch, step):
        step.minimise(risk(net, batch))


class Averaging(Objective):
    def update(self, net, batch, step):
        grads = step.grads([risk(net, env) for env in batch.by_env()])
        step.apply([grad.mean(0) for grad in grads])


class Copying(Objective):
    def update(self, net, batch, step):
        inner = step.inner(net)
        inner.minimise(risk(inner.net, batch))
        inner.merge(1.0)


@pytest.mark.parametrize("method", [Minimising, Averaging, Copying])
@pytest.mark.parametrize("optimizer", [Momentum(lr=0.1), Adam(lr=0.01), SAM(rho=0.5)], ids=type)
@pytest.mark.parametrize("train", [{}, {"schedule": "cosine", "clip": 0.1, "micro_batch": 3}])
def test_each_way_to_write_erm_follows_the_studys_optimizer(method, optimizer, train):
    torch.testing.assert_close(
        trained(method(TASK), optimizer, **train), trained(Risk(TASK), optimizer, **train)
    )


@pytest.mark.parametrize("method", [Minimising, Averaging, Copying])
def test_each_way_to_write_erm_is_scaled_and_unscaled_in_fp16(method):
    start = weights(make_net())
    scaled = trained(method(TASK), precision="fp16", steps=1)

    expected = trained(Risk(TASK), steps=1)
    torch.testing.assert_close(scaled - start, expected - start, rtol=0.02, atol=2e-5)


class Reptile(Objective):
    def update(self, net, batch, step):
        inner = step.inner(net)
        for env in batch.by_env():
            inner.minimise(risk(inner.net, env))
        inner.merge(0.25)


@pytest.mark.parametrize("rho", [0.0, 0.3])
def test_inner_steps_equal_those_taken_by_hand_on_a_copy(rho):
    net = make_net()
    twin = copy.deepcopy(net)
    for env in make_batch().by_env():
        start = weights(twin)
        slope = nn.utils.parameters_to_vector(
            torch.autograd.grad(risk(twin, env), twin.parameters())
        )
        nn.utils.vector_to_parameters(start + rho * slope / slope.norm(), twin.parameters())
        slope = nn.utils.parameters_to_vector(
            torch.autograd.grad(risk(twin, env), twin.parameters())
        )
        nn.utils.vector_to_parameters(start - 0.1 * slope, twin.parameters())

    ours = trained(Reptile(TASK), SAM(rho=rho, base=SGD(lr=0.1)), steps=1)

    torch.testing.assert_close(ours, weights(net).lerp(weights(twin), 0.25))


class Adversarial(Objective):
    def setup(self, net, width):
        self.critic = nn.Linear(width, 2)
        self.register_buffer("updates", torch.zeros(()))
        self.rates[self.critic] = 3.0

    def update(self, net, batch, step):
        self.updates += 1
        confusion = F.cross_entropy(self.critic(net.features(batch.x)), batch.env)
        step.minimise(confusion, self.critic)
        step.minimise(risk(net, batch), net)
        step.log(confusion=confusion)


def test_a_step_moves_only_the_named_part_and_at_its_own_rate():
    stepper, net, batch = make_stepper(Adversarial(TASK)), make_net(), make_batch()
    critic = copy.deepcopy(stepper.objective.critic)
    confusion = F.cross_entropy(critic(net.features(batch.x)), batch.env)
    [slope] = torch.autograd.grad(confusion, critic.weight)

    stepper(batch)

    torch.testing.assert_close(stepper.objective.critic.weight, critic.weight - 0.3 * slope)
    torch.testing.assert_close(weights(stepper.net), trained(Risk(TASK), steps=1))
    assert stepper.objective.logged == {"confusion": confusion}


def test_an_optimizers_second_gradient_changes_no_state():
    norm = nn.BatchNorm1d(5)
    stepper = make_stepper(Adversarial(TASK), SAM(), net=make_net(norm))

    stepper(make_batch())

    assert stepper.objective.updates == 1
    assert norm.num_batches_tracked == 2  # the update itself makes two passes
    assert stepper.backward_passes == 4


@pytest.mark.parametrize("method", [Reptile, Adversarial])
def test_a_methods_own_modules_and_optimizers_resume(method):
    first, second = (make_stepper(method(TASK), Adam(lr=0.1)) for _ in range(2))
    first(make_batch(0))
    second.load_state_dict(copy.deepcopy(first.state_dict()))

    for stepper in (first, second):
        stepper(make_batch(1))

    assert torch.equal(weights(first.optimizing.net), weights(second.optimizing.net))


def test_an_optimizer_without_a_fused_kernel_skips_a_step_that_overflows():
    stepper = make_stepper(Risk(TASK), RMSprop(lr=0.01, momentum=0.5, weight_decay=0.1), "fp16")
    stepper(make_batch())
    before = copy.deepcopy(stepper.state_dict())
    stepper._scale.factor.fill_(2.0**40)

    stepper(make_batch(1))

    after = stepper.state_dict()
    torch.testing.assert_close(after["net"], before["net"], rtol=0, atol=0)
    states = (state["optimizer"]["state"]["state"][0] for state in (after, before))
    assert torch.equal(*(state["square_avg"] for state in states))
    assert after["scale"]["factor"] == 2.0**39


def test_head_lr_and_layer_decay_multiply_each_layers_step():
    start = make_net().state_dict()
    plain, decayed = make_stepper(Risk(TASK)), make_stepper(Risk(TASK), head_lr=10, layer_decay=0.5)

    for stepper in (plain, decayed):
        stepper(make_batch())

    for name, multiple in {
        "head.bias": 10,
        "features.2.bias": 0.5,
        "features.0.bias": 0.25,
    }.items():
        ours, theirs = (one.net.state_dict()[name] - start[name] for one in (decayed, plain))
        torch.testing.assert_close(ours, multiple * theirs, rtol=1e-3, atol=1e-7)


class Scheduled(Optimizer):
    def build(self, net):
        opt = torch.optim.SGD(net.parameters(), 0.1)
        scheduler = torch.optim.lr_scheduler.StepLR(opt, 1)
        opt.register_step_post_hook(lambda *_: scheduler.step())
        return opt


class Halving(Optimizer):
    def build(self, net):
        opt = torch.optim.SGD(net.parameters(), 0.1)
        opt.register_step_post_hook(lambda *_: (g := opt.param_groups[0]).update(lr=g["lr"] / 2))
        return opt


class Damped(Optimizer):
    def build(self, net):
        opt = torch.optim.SGD(net.parameters(), 0.2)
        opt.register_step_pre_hook(lambda *_: (g := opt.param_groups[0]).update(lr=g["lr"] / 2))
        return opt


def test_a_factor_that_a_hook_applies_before_each_step_does_not_compound():
    torch.testing.assert_close(trained(Risk(TASK), Damped()), trained(Risk(TASK)))


def test_a_scheduler_inside_an_optimizer_is_refused():
    with pytest.raises(UserError, match=r"scheduler.*train\.schedule"):
        make_stepper(Risk(TASK), Scheduled())


def test_a_rate_that_an_optimizer_sets_itself_is_kept():
    halved = trained(Risk(TASK), Halving(), steps=2)

    expected = trained(Risk(TASK), steps=2, schedule="decay", decay_rate=0.5, decay_at=0.25)
    torch.testing.assert_close(halved, expected)


@pytest.mark.parametrize("objective", [Risk(TASK), Minimising(TASK)], ids=type)
@pytest.mark.parametrize("size", [1, 7])
def test_batchnorm_never_gets_a_pass_of_one_row(objective, size):
    norm, sizes = nn.BatchNorm1d(5), []
    own, norm.forward = norm.forward, lambda x: (sizes.append(len(x)), own(x))[1]

    trained(objective, steps=1, net=make_net(norm), micro_batch=size)

    assert set(sizes) == {2 if size == 1 else 4}


def test_taps_end_each_block_and_can_replace_its_result():
    net, x, seen = place(make_net(), Hardware(torch.device("cpu"), "bf16")), make_batch().x, []

    with net.tapping(lambda position, values: seen.append(values) or values * (position == 0)):
        outputs = net(x)

    assert net.taps == (net.features[1], net.features[3])
    assert [values.dtype for values in seen] == [torch.float32] * 2
    torch.testing.assert_close(outputs, net.head.bias.expand(8, 3))
    assert not torch.equal(net(x), outputs)


def test_a_placed_network_is_freed_at_once_and_its_copy_runs_its_own_weights():
    net, x = place(make_net(), Hardware(torch.device("cpu"), "fp32")), make_batch().x
    twin, expected, alive = copy.deepcopy(net), net(x).detach(), weakref.ref(net.features)
    net.features[0].weight.data.zero_()

    del net

    assert alive() is None
    assert torch.equal(twin(x), expected)


class LookingAhead(Objective):
    def update(self, net, batch, step):
        grads = step.grads(risk(net, batch))
        step.inner(net).apply(grads)
        step.apply(grads)


def test_an_inner_steps_second_gradient_leaves_the_networks_statistics():
    norm = nn.BatchNorm1d(5)

    trained(LookingAhead(TASK), SAM(), steps=1, net=make_net(norm))

    assert norm.num_batches_tracked == 1


def test_no_step_is_taken_by_a_gradient_that_overflowed_earlier_in_the_update():
    stepper = make_stepper(LookingAhead(TASK), precision="fp16")
    stepper._scale.factor.fill_(2.0**40)

    stepper(make_batch())

    assert torch.equal(weights(stepper.net), weights(make_net()))
    assert stepper._scale.factor == 2.0**39


class FusedMomentum(Optimizer):
    def build(self, net):
        return torch.optim.SGD(net.parameters(), 0.1, 0.9, fused=True)


def test_a_first_step_that_is_skipped_leaves_no_unset_momentum(monkeypatch):
    monkeypatch.setattr(torch, "empty_like", lambda tensor: torch.full_like(tensor, torch.nan))
    stepper = make_stepper(Risk(TASK), FusedMomentum(), "fp16")
    stepper._scale.factor.fill_(2.0**40)

    stepper(make_batch())

    assert not any(s["momentum_buffer"].any() for s in stepper.optimizing.opt.state.values())


class Coupled(Objective):
    def forward(self, net, batch):
        return risk(net, batch).square()


def test_the_check_of_compiled_code_keeps_to_the_micro_batch(monkeypatch):
    monkeypatch.setattr("oodbench.engine.fast.placement.compiled", lambda function: function)
    layer, sizes = nn.Identity(), []
    layer.forward = lambda x: (sizes.append(len(x)), x)[1]

    trained(Coupled(TASK), steps=1, net=make_net(layer), micro_batch=2, compile=True)

    assert set(sizes) == {2}


def test_a_pass_that_is_computed_again_gets_its_devices_draws_whatever_its_input(monkeypatch):
    """Torch keeps the random state only of the devices of `checkpoint`'s tensor arguments."""
    devices = []

    def checkpoint(function, *arguments, use_reentrant):
        devices.append([one.device.type for one in arguments if torch.is_tensor(one)])
        return torch.zeros(1, 5)

    monkeypatch.setattr("oodbench.engine.fast.placement.checkpoint", checkpoint)
    net = place(make_net(), Hardware(torch.device("meta"), "fp32"))
    net.features.forward.__self__.recompute_rows = 1

    net.features(["one text", "another"])

    assert devices == [["meta"], ["meta"]]
