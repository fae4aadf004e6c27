from typing import Annotated

import numpy as np
from numpy.typing import NDArray
from pydantic import Field
from torch import Tensor

from oodbench.api import Batch, Network, Objective, Phase, Rows, Run, Search, Task
from oodbench.builtin.algorithms.shared import ForClasses, blended_losses


class LISA(ForClasses):
    """Blend rows that share a class or an environment, but not both (Yao et al., 2022).

    Images and vectors are blended as inputs, and texts as features.
    """

    alpha: Annotated[float, Field(gt=0), Search(0.1, 10, log=True)] = 2.0
    """α: a row's share of its blend is drawn from Beta(α, α)."""
    same_class: Annotated[float, Field(ge=0, le=1), Search(0, 1)] = 0.5
    """The share of batches whose pairs have one class. In the others they have one environment."""

    def fit(self, run: Run, data: Rows) -> Network:
        objective = SelectiveBlend(run.task, self.alpha, self.same_class)
        objective.min_envs = min(2, data.env_count)
        return run.train("final", data, Phase(objective))


class SelectiveBlend(Objective):
    def __init__(self, task: Task, alpha: float, same_class: float) -> None:
        super().__init__(task)
        self.alpha, self.same_class = alpha, same_class

    def forward(self, net: Network, batch: Batch) -> Tensor:
        rng, labels, envs = batch.rng(), batch.rows.targets, batch.rows.env
        pairing = (labels, envs) if rng.random() < self.same_class else (envs, labels)
        partners = draw_partners(*pairing, rng)
        self.log(blended=float((partners != np.arange(len(batch))).mean()))
        partner = batch.send(partners)
        share = batch.send(rng.beta(self.alpha, self.alpha, len(batch)).astype(np.float32))
        return blended_losses(self.task, net, batch, partner, share).mean()


def draw_partners(same: NDArray, differing: NDArray, rng: np.random.Generator) -> NDArray:
    """Give each row a random one with its `same` and another `differing`, or else itself."""
    order = np.lexsort((differing, same))
    outer = np.unique(same[order], return_inverse=True)[1]
    inner = np.cumsum(np.r_[0, (np.diff(outer) != 0) | (np.diff(differing[order]) != 0)])
    (start, size), (own_start, own_size) = (
        (np.searchsorted(run, run), np.bincount(run)[run]) for run in (outer, inner)
    )
    # Counted on from the end of the row's own run, round the run that shares `same`.
    offset = own_start - start + own_size + rng.integers(np.maximum(size - own_size, 1))
    partners = np.empty_like(order)
    partners[order] = np.where(size > own_size, order[start + offset % size], order)
    return partners
