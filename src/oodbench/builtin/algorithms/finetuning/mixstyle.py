from typing import Annotated

import numpy as np
import torch
from pydantic import Field, PositiveInt
from torch import Tensor, nn

from oodbench.api import (
    Algorithm,
    Batch,
    InapplicableError,
    Network,
    Phase,
    Rows,
    Run,
    Search,
)
from oodbench.builtin.algorithms.shared import Configured


class MixStyle(Algorithm):
    """Blend each image's mean and spread of early features with another's (Zhou et al., 2021)."""

    chance: Annotated[float, Field(ge=0, le=1), Search(0.25, 1)] = 0.5
    """p, the probability that a block's features are blended in a step."""
    alpha: Annotated[float, Field(gt=0), Search(0.1, 0.4, log=True)] = 0.1
    """α: an image's share of its blend is drawn from Beta(α, α)."""
    blocks: Annotated[PositiveInt, Field(examples=[1])] = 3
    """How many of the first blocks it follows. The last one never, as its means are the class."""

    def fit(self, run: Run, data: Rows) -> Network:
        return run.train("final", data, Phase(_RestyledRisk(run.task, self)))


class _RestyledRisk(Configured[MixStyle]):
    uses_envs = False

    def check(self, net: Network, rows: Rows) -> None:
        if len(net.taps) < 2 or not any(isinstance(m, nn.Conv2d) for m in net.features.modules()):
            raise InapplicableError(
                "it needs a convolutional model or vision transformer to train."
            )

    def forward(self, net: Network, batch: Batch) -> Tensor:
        method, rng = self.method, batch.rng()
        chosen = np.flatnonzero(rng.random(min(method.blocks, len(net.taps) - 1)) < method.chance)

        def visit(position: int, values: Tensor) -> Tensor | None:
            if position not in chosen or values.ndim < 3:
                return None
            share = rng.beta(method.alpha, method.alpha, len(values)).astype(np.float32)
            return restyle(values, batch.send(rng.permutation(len(values))), batch.send(share))

        self.log(blocks=float(len(chosen)))
        with net.tapping(visit):
            return self.losses(net, batch).mean()


def restyle(values: Tensor, partner: Tensor, share: Tensor) -> Tensor:
    """`values` is [images, channels, height, width] or [images, tokens, channels]."""
    places = (2, 3) if values.ndim == 4 else (1,)
    variance, mean = torch.var_mean(values.detach(), places, correction=0, keepdim=True)
    spread, share = (variance + 1e-6).sqrt(), share.view(-1, *[1] * (values.ndim - 1))
    gain = spread[partner].lerp(spread, share) / spread
    return torch.addcmul(mean[partner].lerp(mean, share) - gain * mean, values, gain)
