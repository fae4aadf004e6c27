"""The tasks of a user's table, whose numbers may be on any scale."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import torch
from torch import Tensor, nn

from oodbench.api import Classification, Network, Regression, Rows
from oodbench.builtin.datasets.groups import Grouped
from oodbench.builtin.datasets.table.columns import Kind
from oodbench.builtin.datasets.table.encoding import Encoder, Encoding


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
class TableTask(Grouped):
    """Encodes raw values inside the network, and so in its weights.

    Once it is fitted, `shape` is that of an encoded row, which is what a model is built for.
    """

    kinds: tuple[Kind, ...] = ()
    """Of the input columns, unless those are texts or images."""
    encoding: Encoding | None = None

    @property
    def inputs_blend(self) -> bool:
        """Nothing lies between two categories' positions, or between a value and none."""
        return not (self.encoding and (len(self.encoding.levels) or len(self.encoding.waves)))

    def fitted(self, train: Rows) -> Self:
        if not self.kinds:
            return self
        encoding = Encoding.fit(train.inputs.read(train.index).numpy(), self.kinds)
        return replace(self, encoding=encoding, shape=(encoding.width,))

    def adapt(self, net: Network, train: Rows) -> Network:
        if self.encoding:
            net.features = nn.Sequential(Encoder(self.encoding), net.features)
        return net


@dataclass(frozen=True, kw_only=True)
class TableClassification(TableTask, Classification):
    pass


@dataclass(frozen=True, kw_only=True)
class TableRegression(TableTask, Regression):
    """Predicts and scores in the target's own units, and trains on its standardised error.

    A learning rate or a penalty's weight then means the same for prices as for proportions.
    """

    mean: float = 0.0
    std: float = 1.0

    def fitted(self, train: Rows) -> Self:
        targets = train.targets.astype(np.float64)
        mean, std = float(targets.mean()), float(targets.std()) or 1.0
        return replace(super().fitted(train), mean=mean, std=std)

    def adapt(self, net: Network, train: Rows) -> Network:
        net.head = nn.Sequential(net.head, _Restore(self.mean, self.std))
        return super().adapt(net, train)

    def losses(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return super().losses(self._standard(outputs), self._standard(targets))

    def slopes(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return super().slopes(self._standard(outputs), self._standard(targets))

    def _standard(self, values: Tensor) -> Tensor:
        return (values - self.mean) / self.std
