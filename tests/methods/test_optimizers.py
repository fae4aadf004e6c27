import pytest
import torch
from methods.fixed import wave
from torch import nn

from oodbench.api import Network
from oodbench.builtin.optimizers.adamw import AdamW
from oodbench.builtin.optimizers.adaptive import Adam, RMSprop
from oodbench.builtin.optimizers.muon import Muon, orthogonalize
from oodbench.builtin.optimizers.plain import SGD, Momentum, Nesterov

SHARED = {"lr": 0.1, "weight_decay": 0.01}


def descend(opt, parameters, steps=3):
    """Minimise Σ θ² / 2, whose gradient is θ."""
    for _ in range(steps):
        for parameter in parameters:
            parameter.grad = parameter.detach().clone()
        opt.step()


@pytest.mark.parametrize(
    ("optimizer", "expected"),
    [
        (SGD(**SHARED), 0.726573),
        (Momentum(**SHARED), 0.481324),
        (Nesterov(**SHARED), 0.321860),
        (Nesterov(**SHARED, momentum=0), 0.726573),
        (RMSprop(**SHARED, momentum=0.9, eps=1e-3), -1.037903),
        (Adam(**SHARED, eps=1e-3), 0.701895),
        # With no memory each step is θ ← θ(1 − ηλ) − η: 0.85, 0.7075, 0.572125.
        (AdamW(lr=0.1, weight_decay=0.5, beta1=0, beta2=0), 0.572125),
    ],
    ids=lambda value: type(value).__name__,
)
def test_three_steps_on_a_parabola_end_where_the_equations_say(optimizer, expected):
    net = Network(nn.Identity(), nn.Linear(1, 1, bias=False))
    nn.init.ones_(net.head.weight)

    descend(optimizer.build(net), [net.head.weight])

    assert net.head.weight.item() == pytest.approx(expected, abs=2e-6)


def test_adamw_can_spare_biases_from_decay():
    net = Network(nn.Identity(), nn.Linear(1, 1))
    for parameter in net.parameters():
        nn.init.ones_(parameter)

    opt = AdamW(lr=0.1, weight_decay=0.5, decay_vectors=False).build(net)
    descend(opt, list(net.parameters()), steps=1)

    assert (net.head.weight.item(), net.head.bias.item()) == pytest.approx((0.85, 0.9))


@pytest.mark.parametrize("shape", [(6, 12), (12, 6)])
def test_orthogonalising_keeps_the_singular_vectors_and_evens_the_values(shape):
    u, _, vh = torch.linalg.svd(wave(*shape), full_matrices=False)
    matrix = u @ torch.logspace(1, -1, 6).diag() @ vh

    core = u.T @ orthogonalize(matrix, 5) @ vh.T

    torch.testing.assert_close(core, core.diag().diag(), atol=1e-3, rtol=0)
    assert 0.65 < core.diag().min() < core.diag().max() < 1.25


def test_muon_is_torchs_on_hidden_weights_and_adamw_on_the_rest():
    torch.manual_seed(0)
    features = nn.Sequential(nn.Embedding(5, 4), nn.Linear(4, 8), nn.Conv2d(3, 4, 2))
    net = Network(features.to(memory_format=torch.channels_last), nn.Linear(8, 3))
    start = {name: p.detach().clone() for name, p in net.named_parameters()}
    hidden = {
        name: start[name].flatten(1).clone() for name in ("features.1.weight", "features.2.weight")
    }
    rest = {name: value.clone() for name, value in start.items() if name not in hidden}

    descend(Muon(lr=0.02, weight_decay=0.5).build(net), list(net.parameters()))

    muon = torch.optim.Muon(hidden.values(), 0.02, 0.5, adjust_lr_fn="match_rms_adamw")
    descend(muon, hidden.values())
    descend(torch.optim.AdamW(rest.values(), 0.02, weight_decay=0.5), rest.values())
    for name, parameter in net.named_parameters():
        ours, theirs = (
            parameter - start[name],
            (hidden | rest)[name].view(parameter.shape) - start[name],
        )
        assert (ours - theirs).norm() < (0.03 if name in hidden else 1e-5) * theirs.norm()  # bf16


def test_muon_takes_the_head_of_a_model_with_no_hidden_weights():
    net = Network(nn.Flatten(), nn.Linear(2, 1, bias=False))
    net.head.weight.data = torch.tensor([[3.0, 4.0]])

    descend(Muon(lr=1, weight_decay=0).build(net), [net.head.weight], steps=1)

    first, second = net.head.weight[0].tolist()
    assert first < 3
    assert first / second == pytest.approx(3 / 4)  # AdamW would give 2 / 3
