import copy
import math
from collections.abc import Callable
from typing import Annotated

import torch
import torch.nn.functional as F
from pydantic import Field
from torch import Tensor, nn

from oodbench.api import (
    Algorithm,
    Batch,
    InapplicableError,
    Network,
    Objective,
    Phase,
    Rows,
    Run,
    Search,
    Task,
)

_START, _FLOOR, _RATE = 0.1, 1e-5, 10.0  # of the variances, as in the paper


class MIRO(Algorithm):
    """Keep each block's features predictable from the pretrained model's (Cha et al., 2022)."""

    weight: Annotated[float, Field(ge=0), Search(1e-3, 1, log=True)] = 0.1
    """λ, the penalty's weight."""

    def fit(self, run: Run, data: Rows) -> Network:
        net = run.new_network()
        if not (net.taps and net.learns_features):
            raise InapplicableError("it needs a model with `taps` whose features train.")
        _, seen = _tapped(net, lambda: run.features(net, data[:2]))
        channels = {position: values.shape[1] for position, values in seen}
        return run.train("final", data, Phase(AnchoredRisk(run.task, self.weight, channels)))


class AnchoredRisk(Objective):
    """Risk + λ Σ over blocks of the Gaussian loss of its features around the oracle's."""

    uses_envs = False
    additive = True

    def __init__(self, task: Task, weight: float, channels: dict[int, int]) -> None:
        super().__init__(task)
        self.weight = weight
        start = math.log(math.expm1(_START - _FLOOR))
        self.spreads = nn.ParameterDict(
            {str(i): torch.full((n,), start) for i, n in channels.items()}
        )
        self.rates[self.spreads] = _RATE

    def setup(self, net: Network, width: int) -> None:
        self.oracle = copy.deepcopy(net).requires_grad_(False).eval()

    def forward(self, net: Network, batch: Batch) -> Tensor:
        outputs, ours = _tapped(net, lambda: net(batch.x))
        with torch.no_grad():
            _, theirs = _tapped(self.oracle, lambda: self.oracle.features(batch.x))
        risk, penalty = self.task.losses(outputs, batch.y).mean(), outputs.new_zeros(())
        for (position, own), (_, oracle) in zip(ours, theirs, strict=True):
            variance = F.softplus(self.spreads[str(position)]) + _FLOOR
            error = (own - oracle).square().mean([0, *range(2, own.ndim)])
            # A batch of texts may come in several passes.
            penalty = (
                penalty + (error / variance + variance.log()).mean() * len(own) / len(batch) / 2
            )
        self.log(risk=risk, penalty=penalty)
        return risk + self.weight * penalty


def _tapped(net: Network, run: Callable[[], Tensor]) -> tuple[Tensor, list[tuple[int, Tensor]]]:
    """Return `run`'s result, and each tap's position and [rows, channels, ...] values."""
    seen: list[tuple[int, Tensor]] = []
    with net.tapping(lambda i, values: seen.append((i, values.mT if values.ndim == 3 else values))):
        return run(), seen
