from typing import Annotated

from pydantic import Field
from torch import Tensor

from oodbench.api import Batch, Network, Outputs, Penalized, Rows, Run, Search
from oodbench.builtin.algorithms.comparing import train_across_envs


class VREx(Penalized):
    """Penalise the variance of risk across environments (Krueger et al., 2021)."""

    weight: Annotated[float, Field(ge=0), Search(0.1, 1e5, log=True)] = 10.0
    """λ, the penalty's weight."""

    def penalty(self, out: Outputs, batch: Batch) -> Tensor:
        # Population variance, so a batch with one environment gives 0, not NaN.
        return batch.env_means(out.losses).var(correction=0)

    def fit(self, run: Run, data: Rows) -> Network:
        return train_across_envs(run, data, self.objective(run.task))
