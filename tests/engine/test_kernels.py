"""The CPU's faster layers against torch's own, in double precision."""

import copy

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from oodbench.api import Network
from oodbench.engine.fast.kernels import WinogradConvolution, use_fp32_kernels
from oodbench.engine.fast.placement import place
from oodbench.engine.hardware import Hardware


def results(layer, x):
    x = x.detach().requires_grad_()
    out = layer(x)
    slopes = torch.linspace(-1, 2, out.numel(), dtype=x.dtype).view(out.shape).sin()
    return [out, *torch.autograd.grad(out, [x, *layer.parameters()], slopes)]


def assert_agree(fast, layer, x):
    for ours, theirs in zip(results(fast, x), results(layer.double(), x.double()), strict=True):
        assert ours.shape == theirs.shape
        assert (ours - theirs).norm() < 2e-5 * theirs.norm()


@given(st.integers(1, 30), st.integers(1, 5), st.booleans())
def test_winograd_convolves_any_height_with_the_same_gradients(height, width, bias):
    torch.manual_seed(0)
    layer, x = nn.Conv2d(5, 6, 3, padding=1, bias=bias), torch.randn(2, 5, height, width)
    forced = type("Forced", (WinogradConvolution,), {"_pays": lambda self, x: True})
    fast = copy.deepcopy(layer)
    fast.__class__ = forced

    assert_agree(fast, layer, x)


class Doubled(nn.Conv2d):
    def forward(self, x):
        return self._conv_forward(x, 2 * self.weight, self.bias)


@pytest.mark.parametrize(
    ("make", "shape"),
    [
        (lambda: Doubled(128, 128, 3, padding=1), (16, 128, 14, 14)),
        (lambda: nn.Conv2d(128, 128, 3, padding=1, padding_mode="reflect"), (16, 128, 14, 14)),
        (lambda: nn.Conv2d(128, 128, 3, 2, 1), (16, 128, 14, 14)),
        (lambda: nn.Conv2d(128, 128, 3, padding=1, groups=2), (16, 128, 14, 14)),
        (lambda: nn.Linear(700, 400), (3, 23, 700)),
        (lambda: nn.Linear(2048, 7, bias=False), (97, 2048)),
    ],
)
def test_a_layer_keeps_its_own_meaning(make, shape):
    torch.manual_seed(0)
    layer = make()
    use_fp32_kernels(fast := copy.deepcopy(layer))

    assert_agree(fast, layer, torch.randn(shape))
    assert isinstance(fast, WinogradConvolution) == isinstance(layer, Doubled)


def test_a_large_linear_layer_has_second_derivatives():
    torch.manual_seed(0)
    layer, x = nn.Linear(300, 200), torch.randn(100, 300)
    use_fp32_kernels(fast := copy.deepcopy(layer))

    def curvature(layer, x):
        [slope] = torch.autograd.grad(layer(x).sin().sum(), layer.weight, create_graph=True)
        return torch.autograd.grad(slope.square().sum(), layer.weight)[0]

    ours, exact = curvature(fast, x), curvature(layer.double(), x.double())
    assert (ours - exact).norm() < 2e-5 * exact.norm()


@pytest.mark.parametrize(("stride", "shape"), [(2, (1, 1)), (2, (4, 1)), (3, (2, 2))])
def test_a_strided_convolution_of_a_tiny_image_has_the_right_gradient_in_bf16(stride, shape):
    torch.manual_seed(0)
    exact = Network(nn.Conv2d(16, 16, 3, stride, 1, bias=False), nn.Identity())
    low = place(copy.deepcopy(exact), Hardware(torch.device("cpu"), "bf16"))
    for x in torch.randn(5, 12, 16, *shape):
        [ours], [expected] = (
            torch.autograd.grad(net(x).square().sum(), net.features.weight) for net in (low, exact)
        )

        assert (ours - expected).norm() < 0.02 * expected.norm()
