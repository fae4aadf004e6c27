"""Losses that favour rare classes or hard rows."""

from typing import Annotated

import numpy as np
import torch
import torch.nn.functional as F
from pydantic import Field
from torch import Tensor

from oodbench.api import Batch, Network, Objective, Phase, Rows, Run, Search, Task
from oodbench.builtin.algorithms.imbalance.groups import require_imbalance
from oodbench.builtin.algorithms.shared import Configured, ForClasses, class_logits


class Focal(ForClasses):
    """Scale each row's loss by (1 − p)^γ, p being its class's probability (Lin et al., 2017)."""

    gamma: Annotated[float, Field(ge=0), Search(0.5, 5, log=True)] = 1.0
    """γ."""

    def fit(self, run: Run, data: Rows) -> Network:
        return run.train("final", data, Phase(_FocalRisk(run.task, self)))


class _FocalRisk(Configured[Focal]):
    uses_envs = False
    additive = True

    def forward(self, net: Network, batch: Batch) -> Tensor:
        losses = self.losses(net, batch)
        doubt = (-(-losses).expm1()).clamp(min=1e-12)  # a root has no gradient at 0
        self.log(risk=losses.mean())
        return (doubt**self.method.gamma * losses).mean()


class LDAM(ForClasses):
    """Demand a margin of n^−¼ from a class of n rows (Cao et al., 2019)."""

    margin: Annotated[float, Field(ge=0), Search(0.1, 0.8, log=True)] = 0.5
    """The rarest class's margin."""
    scale: Annotated[float, Field(gt=0), Search(choices=[10.0, 30.0])] = 30.0
    """s, which multiplies the logits."""

    def fit(self, run: Run, data: Rows) -> Network:
        sizes = _class_sizes(data, run.task)
        margins = self.margin * (sizes[sizes > 0].min() / sizes.clamp(min=1)) ** 0.25
        objective = AdjustedRisk(run.task, torch.zeros_like(sizes), margins, self.scale)
        return run.train("final", data.pooled(), Phase(objective))


class BalancedSoftmax(ForClasses):
    """Add log n to the logit of a class of n rows, in training only (Ren et al., 2020)."""

    def fit(self, run: Run, data: Rows) -> Network:
        sizes = _class_sizes(data, run.task)
        require_imbalance(sizes[sizes > 0].numpy())
        # A class with no rows counts as one, or nothing would hold its logit down.
        objective = AdjustedRisk(run.task, sizes.clamp(min=1).log(), torch.zeros_like(sizes))
        return run.train("final", data.pooled(), Phase(objective))


class AdjustedRisk(Objective):
    """The cross-entropy of scale × (logits + offsets − the true class's margin)."""

    uses_envs = False
    additive = True
    offsets: Tensor
    margins: Tensor

    def __init__(self, task: Task, offsets: Tensor, margins: Tensor, scale: float = 1.0) -> None:
        super().__init__(task)
        self.scale = scale
        self.register_buffer("offsets", offsets)
        self.register_buffer("margins", margins)

    def forward(self, net: Network, batch: Batch) -> Tensor:
        outputs, true = net(batch.x), batch.y[:, None]
        logits = (class_logits(outputs) + self.offsets).scatter_add(1, true, -self.margins[true])
        self.log(risk=self.task.losses(outputs.detach(), batch.y).mean())
        return F.cross_entropy(self.scale * logits, batch.y)


def _class_sizes(data: Rows, task: Task) -> Tensor:
    return torch.from_numpy(np.bincount(data.targets, minlength=task.classes or 0)).float()
