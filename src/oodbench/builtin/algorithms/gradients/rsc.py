import math
from typing import Annotated

import torch
from pydantic import Field
from torch import Tensor

from oodbench.api import Batch, Network, Phase, Rows, Run, Search
from oodbench.builtin.algorithms.shared import Configured, ForClasses, class_logits

_Share = Annotated[float, Field(ge=0, lt=1), Search(0, 0.5)]


class RSC(ForClasses):
    """Mute the features that the right class depends on most (Huang et al., 2020)."""

    feature_share: _Share = 1 / 3
    """Share of a row's features that are muted."""
    row_share: _Share = 1 / 3
    """Share of the rows in which they are: those whose class loses most probability by it."""

    def fit(self, run: Run, data: Rows) -> Network:
        return run.train("final", data, Phase(_SelfChallenging(run.task, self)))


class _SelfChallenging(Configured[RSC]):
    uses_envs = False

    def forward(self, net: Network, batch: Batch) -> Tensor:
        features, label = net.features(batch.x), batch.y[:, None]
        probe = features.detach().requires_grad_()
        logits = class_logits(net.from_features(probe))
        [slopes] = torch.autograd.grad(logits.gather(1, label).sum(), probe)
        with torch.no_grad():
            kept = _below_top(slopes, self.method.feature_share, dim=1)
            muted = class_logits(net.from_features(features * kept))
            drops = (logits.softmax(1) - muted.softmax(1)).gather(1, label)
            kept |= _below_top(drops, self.method.row_share, dim=0)
        self.log(drop=drops.mean())
        return self.task.losses(net.from_features(features * kept), batch.y).mean()


def _below_top(values: Tensor, share: float, dim: int) -> Tensor:
    """Return where the values lie below their quantile at 1 − `share`."""
    position = math.ceil(round((1 - share) * (values.shape[dim] - 1), 6))
    return values < values.topk(values.shape[dim] - position, dim, sorted=False)[0].amin(dim, True)
