from typing import Annotated

import numpy as np
from pydantic import Field
from torch import Tensor

from oodbench.api import Algorithm, Batch, Network, Objective, Phase, Rows, Run, Search, Task
from oodbench.builtin.algorithms.shared import blended_losses


class Mixup(Algorithm):
    """Train on blends of examples from two environments (Zhang et al., 2018; Yan et al., 2020).

    Images and numbers are blended as inputs, and texts and categories as features.
    """

    alpha: Annotated[float, Field(gt=0), Search(0.1, 10, log=True)] = 0.2
    """α: an example's share of its blend is drawn from Beta(α, α)."""

    def fit(self, run: Run, data: Rows) -> Network:
        seed = int(run.rng.integers(2**63))
        return run.train("final", data, Phase(MixedRisk(run.task, self.alpha, seed)))


class MixedRisk(Objective):
    def __init__(self, task: Task, alpha: float, seed: int) -> None:
        super().__init__(task)
        self.alpha, self.seed = alpha, seed

    def check(self, net: Network, rows: Rows) -> None:
        self.min_envs = min(2, rows.env_count)  # the rows of a single one blend with each other

    def forward(self, net: Network, batch: Batch) -> Tensor:
        return batch.env_means(blended_losses(self.task, net, batch, *self._draw(batch))).mean()

    def _draw(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """Return each row's partner, from the next environment of a random cycle, and its share."""
        rng, envs = np.random.default_rng([self.seed, batch.step]), len(batch.env_ids)
        cycle = rng.permutation(envs)
        by_env = (
            np.roll(cycle, -1)[np.argsort(cycle)],
            rng.integers(2**31, size=envs),  # so that a full batch meets new partners each step
            rng.beta(self.alpha, self.alpha, envs).astype(np.float32),
        )
        other, shift, share = (batch.send(values)[batch.env] for values in by_env)
        sizes = batch.members.sum(1).long()
        position = (sizes.cumsum(0) - sizes)[other] + (batch.ranks() + shift) % sizes[other]
        return batch.env.argsort(stable=True)[position], share
