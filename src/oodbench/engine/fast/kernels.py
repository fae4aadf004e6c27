"""Layers in place of torch's own on a CPU: faster or safer ones, with the same meaning."""

import math
from functools import cache
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

_POINTS = (0, 1, -1, 2, -2, 1 / 2, -1 / 2, -1 / 4)
_TILES = range(4, len(_POINTS))


def use_fp32_kernels(net: nn.Module) -> None:
    """Change the class of each layer that has a faster form. Its parameters stay as they are."""
    for module in net.modules() if torch.backends.mkldnn.is_available() else ():
        if type(module) is nn.Linear:
            module.__class__ = OneDNNLinear
        elif isinstance(module, nn.Conv2d) and _is_wide_3x3(module):
            _extend(module, WinogradConvolution)


def use_amp_kernels(net: nn.Module) -> None:
    for module in net.modules():
        if type(module) is nn.GroupNorm and module.num_channels < 16 * module.num_groups:
            module.__class__ = NarrowGroupNorm
        elif isinstance(module, nn.Conv2d) and max(module.stride) > 1:
            _extend(module, GuardedConvolution)


class NarrowGroupNorm(nn.GroupNorm):
    """Normalises in fp32, which is three times as fast where a group does not fill a vector."""

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x.float()).to(x.dtype)


class GuardedConvolution(nn.Conv2d):
    """Convolves an image that is smaller than its kernel in fp32.

    In bf16, oneDNN gives a wrong gradient at random for an image narrower than the stride.
    """

    def _conv_forward(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        tiny = min(x.shape[-2:]) < max(*self.kernel_size, *self.stride)
        if not (tiny and torch.is_autocast_enabled("cpu")):
            return super()._conv_forward(x, weight, bias)
        with torch.autocast("cpu", enabled=False):
            exact = super()._conv_forward(x.float(), weight, bias)
        return exact.to(torch.get_autocast_dtype("cpu"))


class OneDNNLinear(nn.Linear):
    """A linear layer whose large products go to oneDNN.

    On a CPU torch gives fp32 products to MKL, which leaves AVX-512 unused on AMD processors.
    """

    def forward(self, x: Tensor) -> Tensor:
        if torch.compiler.is_compiling() or not self._pays(x):
            return F.linear(x, self.weight, self.bias)
        out = _Product.apply(x.reshape(-1, self.in_features), self.weight, self.bias)
        return out if x.ndim == 2 else out.view(*x.shape[:-1], self.out_features)

    def _pays(self, x: Tensor) -> bool:
        """MKL is slowest on a wide input with few outputs, as in a frozen model's head."""
        large = x.numel() * self.out_features >= (2**20 if self.in_features >= 1024 else 2**22)
        plain = x.dtype == torch.float32 and not torch._C._are_functorch_transforms_active()
        return large and plain and x.numel() >= 32 * self.in_features


class _Product(torch.autograd.Function):
    """x·wᵀ + b. Its gradients are such products too, and so have gradients of their own."""

    @staticmethod
    def forward(context: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        context.save_for_backward(x, weight)
        dense = weight if weight.T.is_contiguous() else weight.contiguous()
        return torch.ops.mkldnn._linear_pointwise(x, dense, bias, "none", [], "")

    @staticmethod
    def backward(context: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight), (for_x, for_weight, for_bias) = context.saved_tensors, context.needs_input_grad
        return (
            _Product.apply(grad, weight.T, None) if for_x else None,
            _Product.apply(grad.T, x.T, None) if for_weight else None,
            grad.sum(0) if for_bias else None,
        )


class WinogradConvolution(nn.Conv2d):
    """A 3×3 convolution by Winograd's F(m, 3) down the columns (Lavin and Gray, 2016).

    m rows of output take m + 2 convolutions of one row each, in place of 3m. Autograd saves as
    much on the way back. Transforming the rows too would cost more in copies than it saves.
    """

    def _conv_forward(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        if torch.compiler.is_compiling() or not self._pays(x):
            return super()._conv_forward(x, weight, bias)
        images, channels, height, width = x.shape
        spread, kernel, gather = _transforms(height)
        columns = x.permute(0, 2, 3, 1).reshape(images, height, -1)
        points = torch.bmm(spread.expand(images, -1, -1), columns)
        points = points.view(images, len(kernel), -1, width, channels).permute(1, 0, 4, 2, 3)
        filters = torch.einsum("pk,oikw->powi", kernel, weight).contiguous()
        products = [
            # Every row of a tile takes the value at the point 1 once, so the bias goes there.
            F.conv2d(
                rows.contiguous(memory_format=torch.channels_last),
                taps[:, None].permute(0, 3, 1, 2),
                bias if point == _POINTS.index(1) else None,
                padding=(0, 1),
            ).permute(0, 2, 3, 1)
            for point, (rows, taps) in enumerate(zip(points, filters, strict=True))
        ]
        stacked = torch.stack(products, 1).view(images, len(spread), -1)
        out = torch.bmm(gather.expand(images, -1, -1), stacked)
        out = out.view(images, height, width, -1).permute(0, 3, 1, 2)
        # A ReLU in place on a view would cost several copies on the way back.
        return out.clone() if out.requires_grad else out

    def _pays(self, x: Tensor) -> bool:
        """Transforming an image must be cheap beside convolving it, and so must the weights."""
        if x.ndim != 4 or x.dtype != torch.float32:
            return False
        images, channels, height, width = x.shape
        return (
            7 <= height <= min(channels, self.out_channels) / 4 and images * height * width >= 3000
        )


def _is_wide_3x3(layer: nn.Conv2d) -> bool:
    steps = {layer.stride, layer.padding, layer.dilation, (layer.groups,) * 2}
    plain = layer.kernel_size == (3, 3) and steps == {(1, 1)} and layer.padding_mode == "zeros"
    return plain and min(layer.in_channels, layer.out_channels) >= 128


def _extend(layer: nn.Conv2d, ours: type[nn.Conv2d]) -> None:
    layer.__class__ = _combined(type(layer), ours)  # type: ignore[arg-type]


@cache
def _combined(cls: type[nn.Conv2d], ours: type[nn.Conv2d]) -> type[nn.Conv2d]:
    """A subclass keeps its own methods, and gains only where they call `Conv2d`'s convolution."""
    if issubclass(cls, ours):
        return cls
    return type(cls.__name__, (ours,) if cls is nn.Conv2d else (cls, ours), {})


@cache
@torch.inference_mode(False)
def _transforms(height: int) -> tuple[Tensor, Tensor, Tensor]:
    """Return Toom-Cook's matrices for all tiles of a padded column, by point and then by tile.

    They are [points · tiles, height] for the input, [points, 3] for the kernel, and
    [height, points · tiles] for the output.
    """
    size = min(_TILES, key=lambda size: math.ceil(height / size) * (size + 2))
    points, tiles = size + 2, math.ceil(height / size)

    def powers(count: int) -> np.ndarray:  # the last point is at infinity
        finite = np.vander(_POINTS[: points - 1], count, increasing=True)
        return np.vstack([finite, np.eye(count)[-1]])

    spread = np.zeros((points, tiles, tiles * size + 2))
    gather = np.zeros((tiles * size, points, tiles))
    for tile, top in enumerate(range(0, height, size)):
        spread[:, tile, top : top + points] = np.linalg.inv(powers(points)).T
        gather[top : top + size, :, tile] = powers(size).T
    return (
        torch.tensor(spread[:, :, 1 : 1 + height], dtype=torch.float32).flatten(0, 1),
        torch.tensor(powers(3), dtype=torch.float32),
        torch.tensor(gather[:height], dtype=torch.float32).flatten(1),
    )
