import copy
import math

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from oodbench.api import Batch, Binary, Classification, Network, Objective, Regression, Risk, Train
from oodbench.builtin.algorithms.risks.irm import IRM
from oodbench.builtin.models.small import ConvNet
from oodbench.builtin.optimizers.plain import SGD, Momentum
from oodbench.engine.fast.placement import place
from oodbench.engine.hardware import Hardware
from oodbench.engine.trainer.step import Stepper
from oodbench.plugin import registry
from oodbench.util.errors import UserError

TASK = Classification(shape=(4,), outputs=3)
TASKS = [TASK, Binary(shape=(4,)), Regression(shape=(4,))]
CPU = torch.device("cpu")


def make_batch(task=TASK, env=(0, 1, 0, 0, 1, 1, 0, 1, 0, 0), step=0, seed=0):
    generator = torch.Generator().manual_seed(seed)
    x = torch.randn(len(env), 4, generator=generator)
    y = torch.randint(task.classes or 9, (len(env),), generator=generator)
    env = torch.tensor(env)
    return Batch(x, y if task.classes else y.float(), env, env.unique(), step)


def make_net(task=TASK, *layers):
    torch.manual_seed(0)
    return Network(nn.Sequential(nn.Linear(4, 8), *layers, nn.Tanh()), nn.Linear(8, task.outputs))


def make_stepper(objective, net=None, optimizer=None, precision="fp32", total=10, **train):
    hardware = Hardware(CPU, precision)
    net = place(net or make_net(), hardware)
    return Stepper(net, objective, optimizer or SGD(lr=0.1), Train(**train), total, hardware)


def weights(net):
    return nn.utils.parameters_to_vector(net.parameters()).detach()


def after_one_step(objective, **settings):
    stepper = make_stepper(objective, **settings)
    stepper(make_batch())
    return weights(stepper.net)


class Bowl(Objective):
    def forward(self, net, batch):
        return net.head.weight.square().sum() / 2


def scalar_net():
    net = Network(nn.Identity(), nn.Linear(1, 1, bias=False))
    nn.init.ones_(net.head.weight)
    return net


def descend(optimizer, steps=3, objective=None, **train):
    """Return θ after each step on θ²/2, from θ = 1."""
    stepper = make_stepper(objective or Bowl(TASK), scalar_net(), optimizer, total=steps, **train)
    return [(stepper(make_batch(step=i)), weights(stepper.net).item())[1] for i in range(steps)]


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"name": "sgd"}, 0.726573),
        ({"name": "momentum", "momentum": 0.9}, 0.481324),
        ({"name": "nesterov", "momentum": 0.9}, 0.321860),
        ({"name": "nesterov", "momentum": 0.0}, 0.726573),
        ({"name": "rmsprop", "momentum": 0.9, "alpha": 0.99, "eps": 1e-3}, -1.037903),
        ({"name": "adam", "beta1": 0.9, "beta2": 0.999, "eps": 1e-3}, 0.701895),
    ],
)
def test_each_optimizer_gives_its_hand_worked_value(settings, expected):
    optimizer = registry.build("optimizer", settings | {"lr": 0.1, "weight_decay": 0.01})

    assert descend(optimizer)[-1] == pytest.approx(expected, abs=2e-6)


@pytest.mark.parametrize(
    ("train", "rates"),
    [
        ({"schedule": "constant"}, [1, 1, 1, 1]),
        ({"schedule": "decay", "decay_rate": 0.2, "decay_at": 0.5}, [1, 1, 0.2, 0.2]),
        ({"schedule": "linear"}, [1, 0.75, 0.5, 0.25]),
        ({"schedule": "cosine"}, [1, 0.853553, 0.5, 0.146447]),
    ],
)
def test_the_schedule_scales_each_update(train, rates):
    expected = math.prod(1 - 0.1 * rate for rate in rates)

    assert descend(SGD(lr=0.1), 4, **train)[-1] == pytest.approx(expected, abs=1e-6)


def test_a_reset_clears_momentum_but_keeps_the_optimizer_and_its_schedule():
    objective = Bowl(TASK)
    objective.reset_optimizer_at = 2

    path = descend(Momentum(lr=0.1, momentum=0.5), 4, objective, schedule="linear")

    # The buffer is 1, then 1.4; cleared, it is 0.795, then 1.15275.
    assert path == pytest.approx([0.9, 0.795, 0.75525, 0.72643125])


def test_clipping_bounds_the_gradients_norm():
    assert descend(SGD(lr=0.1), 1, clip=0.25) == pytest.approx([0.975], abs=1e-6)


def test_rescaling_divides_the_l2_term_too():
    class Rescaled(Bowl):
        def divisor(self, step):
            return 4.0

    # The gradient of (θ²/2 + 1.5·θ²) / 4 at 1 is 1.
    assert descend(SGD(lr=0.1), 1, Rescaled(TASK), l2=1.5) == pytest.approx([0.9])


def published_irm(task, net, batch, estimator, weight):
    """IRMv1 as its authors compute it, by differentiating a dummy scale."""
    losses = {
        Classification: F.cross_entropy,
        Binary: lambda z, y: F.binary_cross_entropy_with_logits(z[:, 0], y.to(z.dtype)),
        Regression: lambda z, y: F.mse_loss(z[:, 0], y.to(z.dtype)),
    }
    loss, scale = losses[type(task)], torch.ones((), dtype=batch.x.dtype, requires_grad=True)
    total = 0
    for env in batch.env_ids:
        z, y = net(batch.x[batch.env == env]), batch.y[batch.env == env]
        halves = (
            [slice(0, None, 2), slice(1, None, 2)] if estimator == "halves" else [slice(None)] * 2
        )
        a, b = (
            torch.autograd.grad(loss(z[h] * scale, y[h]), scale, create_graph=True)[0]
            for h in halves
        )
        total = total + loss(z, y) + weight * a * b
    return total / len(batch.env_ids)


@pytest.mark.parametrize("task", TASKS, ids=lambda task: type(task).__name__)
@pytest.mark.parametrize("estimator", ["halves", "square"])
@given(sizes=st.lists(st.integers(2, 7), min_size=1, max_size=4), seed=st.integers(0, 999))
def test_the_closed_form_penalty_equals_autograds_and_so_do_its_gradients(
    task, estimator, sizes, seed
):
    env = torch.arange(len(sizes)).repeat_interleave(torch.tensor(sizes))
    env = env[torch.randperm(len(env), generator=torch.Generator().manual_seed(seed))]
    batch, net = make_batch(task, env.tolist(), seed=seed), make_net(task)

    ours = IRM(weight=7.0, anneal=0, estimator=estimator).objective(task)(net, batch)
    theirs = published_irm(task, net, batch, estimator, 7.0)

    gradients = (torch.autograd.grad(loss, list(net.parameters())) for loss in (ours, theirs))
    torch.testing.assert_close(ours, theirs, rtol=1e-4, atol=1e-4)
    torch.testing.assert_close(*gradients, rtol=1e-4, atol=1e-3)


def test_the_penalty_has_weight_one_until_anneal():
    objective, net = IRM(weight=50.0, anneal=3).objective(TASK), make_net()

    for step, weight in ((2, 1.0), (3, 50.0)):
        batch = make_batch(step=step)
        torch.testing.assert_close(
            objective(net, batch), published_irm(TASK, net, batch, "halves", weight)
        )


def test_the_penaltys_weight_changes_the_update():
    light, heavy = (after_one_step(IRM(weight=w, anneal=0).objective(TASK)) for w in (0.0, 1000.0))

    assert (light - heavy).abs().max() > 0.01


@pytest.mark.parametrize(
    "objective",
    [Risk(TASK), *(IRM(anneal=0, estimator=e).objective(TASK) for e in ("halves", "square"))],
)
def test_doubling_a_batch_leaves_its_loss_alone(objective):
    one, net = make_batch(), make_net()
    two = Batch(one.x.repeat(2, 1), one.y.repeat(2), one.env.repeat(2), one.env_ids)

    torch.testing.assert_close(objective(net, two), objective(net, one))


@pytest.mark.parametrize("objective", [Risk(TASK), IRM(anneal=0).objective(TASK)])
def test_accumulation_gives_the_whole_batchs_update(objective):
    torch.testing.assert_close(after_one_step(objective, micro_batch=3), after_one_step(objective))


def test_recomputed_activations_do_not_count_twice_in_batch_statistics():
    norm = nn.BatchNorm1d(8)

    after_one_step(IRM().objective(TASK), net=make_net(TASK, norm), micro_batch=5)

    assert norm.num_batches_tracked == 2


@pytest.mark.parametrize(
    ("precision", "dtype"), [("bf16", torch.bfloat16), ("fp16", torch.float16)]
)
def test_under_amp_a_huge_penalty_is_finite_and_computed_in_fp32(precision, dtype):
    net, seen = make_net(Regression(shape=(4,))), []
    net.features[0].register_forward_hook(lambda _, __, out: seen.append(out.dtype))
    task = Regression(shape=(4,))
    objective, batch = (
        IRM(weight=1e5, anneal=0, estimator="square").objective(task),
        make_batch(task),
    )
    batch.y.mul_(10)
    exact = objective(copy.deepcopy(net), batch).item()

    loss = make_stepper(objective, net, Momentum(lr=1e-9), precision)(batch)

    assert seen[-1] == dtype
    assert loss.dtype == torch.float32
    assert exact > 65504  # the largest fp16
    assert loss.item() == pytest.approx(exact, rel=0.05)
    assert weights(net).isfinite().all()


def test_loss_scaling_skips_overflowing_steps_and_then_follows_fp32():
    objective = IRM(weight=1e3, anneal=0).objective(TASK)
    scaled = make_stepper(objective, optimizer=Momentum(lr=1e-3), precision="fp16")
    start, skipped = weights(scaled.net), -1
    while torch.equal(weights(scaled.net), start) and skipped < 20:
        scaled(make_batch())
        skipped += 1

    assert skipped > 0
    expected = after_one_step(objective, optimizer=Momentum(lr=1e-3))
    torch.testing.assert_close(weights(scaled.net) - start, expected - start, rtol=0.05, atol=1e-4)


class Cramped(nn.Module):
    """Has memory for four rows."""

    def forward(self, x):
        if len(x) > 4:
            raise torch.OutOfMemoryError
        return x


@pytest.mark.parametrize("objective", [Risk(TASK), IRM(anneal=0).objective(TASK)])
def test_running_out_of_memory_retries_in_smaller_passes_with_the_same_update(objective):
    cramped = after_one_step(objective, net=make_net(TASK, Cramped()))

    torch.testing.assert_close(cramped, after_one_step(objective))


def test_running_out_of_memory_with_live_batchnorm_says_what_to_change():
    with pytest.raises(UserError, match=r"BatchNorm.*train.batch_size"):
        after_one_step(Risk(TASK), net=make_net(TASK, nn.BatchNorm1d(8), Cramped()))


def test_the_convnet_has_domainbeds_parameter_count():
    net = ConvNet().build(Classification(shape=(2, 28, 28), outputs=2))

    assert len(weights(net)) == 371_394


@pytest.mark.parametrize("shape", [(160, 400), (7, 23, 400)])
def test_the_fast_linear_layer_equals_torchs_up_to_second_derivatives(shape):
    plain = Network(nn.Identity(), nn.Linear(400, 300))
    fast = place(copy.deepcopy(plain), Hardware(CPU, "fp32"))
    x = torch.randn(shape, requires_grad=True)

    def derivatives(net):
        out = net(x)
        [slope] = torch.autograd.grad(out.square().mean(), x, create_graph=True)
        return out, slope * 1e4, torch.autograd.grad(slope.square().sum() * 1e6, net.head.weight)

    assert type(fast.head) is not nn.Linear
    torch.testing.assert_close(derivatives(fast), derivatives(plain), rtol=1e-3, atol=1e-3)
