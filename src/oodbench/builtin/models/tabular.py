"""The default model for a table of numbers, categories and dates."""

from typing import Annotated

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from pydantic import Field
from torch import Tensor, nn

from oodbench.api import Model, Network, Task
from oodbench.builtin.datasets.table.tasks import TableTask
from oodbench.builtin.models.small import Depth, Width, input_width, layer_inputs

_CLIP = 5  # standard deviations
_MOST_RAMPS = 4096  # a wider table gets fewer bins
_GATE_SPEED = 10  # lets a column's weight change many times over within a short training


class Tabular(Model):
    """An ensemble of networks that share their matrices, after TabM (Gorishniy et al., 2025).

    On a `table`, each number is also cut at its training quantiles (Gorishniy et al., 2022).
    """

    width: Width = 128
    """Units in each hidden layer."""
    depth: Depth = 3
    """Hidden layers."""
    dropout: Annotated[float, Field(ge=0, lt=1)] = 0.1
    """Share of each hidden layer's units that are dropped."""
    members: Annotated[int, Field(gt=0, le=64)] = 8
    """Networks in the ensemble. A training row passes through one, and a scored row through all."""

    def build(self, task: Task) -> Network:
        encoding = task.encoding if isinstance(task, TableTask) else None
        bins = _Bins(input_width(task), encoding.quantiles if encoding else np.zeros((0, 2)))
        widths = layer_inputs(len(bins.gate) + len(bins.column), self.width, self.depth)
        features = _Ensemble(bins, widths, self)
        return Network(features, nn.Linear(self.width, task.outputs), taps=list(features.layers))


class _Bins(nn.Module):
    """Follows the inputs with a ramp across each of their bins, all under a learnt gate each."""

    column: Tensor
    middle: Tensor
    span: Tensor

    def __init__(self, inputs: int, quantiles: NDArray) -> None:
        super().__init__()
        while quantiles.size > _MOST_RAMPS and quantiles.shape[1] > 2:
            quantiles = quantiles[:, ::2]
        spans = np.diff(quantiles)
        cut = (spans > 1e-6) & ((spans > 1e-6).sum(1, keepdims=True) > 1)
        self.register_buffer("column", torch.tensor(np.nonzero(cut)[0]))
        self.register_buffer("middle", torch.tensor((quantiles[:, 1:] - spans / 2)[cut]).float())
        self.register_buffer("span", torch.tensor(spans[cut]).float())
        self.gate = nn.Parameter(torch.zeros(inputs))

    def forward(self, x: Tensor) -> Tensor:
        x = x.flatten(1)
        gate = (_GATE_SPEED * self.gate).clamp(max=3).exp()
        ramps = ((x.index_select(1, self.column) - self.middle) / self.span).clamp(-0.5, 0.5)
        x = x.clamp(-1e4, 1e4)
        clipped = x * (1 + (x / _CLIP).square()).rsqrt()
        return torch.cat([clipped * gate, ramps * gate.index_select(0, self.column) / 2], 1)


class _Layer(nn.Module):
    """One matrix, and a scale and a shift for each member."""

    def __init__(self, inputs: int, settings: Tabular) -> None:
        super().__init__()
        self.linear = nn.Linear(inputs, settings.width)
        self.scale = nn.Parameter(torch.zeros(settings.members, settings.width))
        self.shift = nn.Parameter(torch.zeros(settings.members, settings.width))
        self.dropout = nn.Dropout(settings.dropout)

    def forward(self, x: Tensor, member: Tensor) -> Tensor:
        scale, shift = 1 + F.embedding(member, self.scale), F.embedding(member, self.shift)
        return self.dropout(F.silu(torch.addcmul(shift, self.linear(x), scale)))


class _Ensemble(nn.Module):
    """Drawing a member for each row gives the members' mean loss, at the cost of one network.

    The head is linear and shared, so the mean of their features gives the mean of their outputs.
    """

    def __init__(self, bins: _Bins, widths: list[int], settings: Tabular) -> None:
        super().__init__()
        self.bins = bins
        self.signs = nn.Parameter(torch.randn(settings.members, widths[0]).sign())
        self.layers = nn.ModuleList(_Layer(inputs, settings) for inputs in widths)

    def forward(self, x: Tensor) -> Tensor:
        x, members = self.bins(x), len(self.signs)
        if self.training:
            return self._through(x, torch.randint(members, (x.shape[0],), device=x.device))
        each = torch.arange(members, device=x.device)[:, None]
        return torch.stack([self._through(x, member) for member in each.unbind()]).mean(0)

    def _through(self, x: Tensor, member: Tensor) -> Tensor:
        x = x * F.embedding(member, self.signs)
        for layer in self.layers:
            x = layer(x, member)
        return x
