"""The tasks of a user's table, whose numbers may be on any scale."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import torch
from torch import Tensor, nn

from oodbench.api import Classification, Network, Regression, Rows
from oodbench.builtin.datasets.groups import Grouped


class _Standardize(nn.Module):
    mean: Tensor
    gain: Tensor

    def __init__(self, x: Tensor) -> None:
        super().__init__()
        std, mean = torch.std_mean(x.double(), dim=0, correction=0)
        self.register_buffer("mean", mean.float())
        # Nothing can be learnt of a column that never varies, so it must not sway a test row.
        self.register_buffer("gain", torch.where(x.amax(0) > x.amin(0), 1 / std, 0).float())

    def forward(self, x: Tensor) -> Tensor:
        return (x - self.mean) * self.gain


class _Restore(nn.Module):
    mean: Tensor
    std: Tensor

    def __init__(self, mean: float, std: float) -> None:
        super().__init__()
        self.register_buffer("mean", torch.tensor(mean))
        self.register_buffer("std", torch.tensor(std))

    def forward(self, x: Tensor) -> Tensor:
        return x * self.std + self.mean


@dataclass(frozen=True, kw_only=True)
class _Standardized(Grouped):
    """Standardises numeric inputs by the training rows, inside the network and so its weights."""

    def adapt(self, net: Network, train: Rows) -> Network:
        if self.modality != "vector":
            return net
        x = train.inputs.read(train.index)
        return Network(nn.Sequential(_Standardize(x), net.features), net.head)


@dataclass(frozen=True, kw_only=True)
class TableClassification(_Standardized, Classification):
    pass


@dataclass(frozen=True, kw_only=True)
class TableRegression(_Standardized, Regression):
    """Predicts and scores in the target's own units, and trains on its standardised error.

    A learning rate or a penalty's weight then means the same for prices as for proportions.
    """

    mean: float = 0.0
    std: float = 1.0

    def fitted(self, train: Rows) -> Self:
        targets = train.targets.astype(np.float64)
        return replace(self, mean=float(targets.mean()), std=float(targets.std()) or 1.0)

    def adapt(self, net: Network, train: Rows) -> Network:
        net = super().adapt(net, train)
        return Network(net.features, nn.Sequential(net.head, _Restore(self.mean, self.std)))

    def losses(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return super().losses(self._standard(outputs), self._standard(targets))

    def slopes(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return super().slopes(self._standard(outputs), self._standard(targets))

    def _standard(self, values: Tensor) -> Tensor:
        return (values - self.mean) / self.std
