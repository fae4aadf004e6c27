from typing import Annotated

from pydantic import Field
from torch import Tensor

from oodbench.api import Batch, Outputs, Penalized, Search, Under


class VREx(Penalized):
    """Penalise the variance of risk across environments (Krueger et al., 2021)."""

    weight: Annotated[
        float,
        Field(ge=0),
        Search(1, 1e4, log=True),
        Under("domainbed", search=Search(0.1, 1e5, log=True)),
    ] = 10.0
    """λ, the penalty's weight."""

    def penalty(self, out: Outputs, batch: Batch) -> Tensor:
        # Population variance, so a batch with one environment gives 0, not NaN.
        return batch.env_means(out.losses).var(correction=0)
