from typing import Annotated

from pydantic import Field
from torch import Tensor

from oodbench.api import Batch, Outputs, Penalized, Search


class RiskGap(Penalized):
    """Penalise the gap between the highest and the lowest risk of an environment."""

    weight: Annotated[float, Field(ge=0), Search(0.1, 100, log=True)] = 2.0
    """The penalty's weight."""

    def penalty(self, out: Outputs, batch: Batch) -> Tensor:
        risks = batch.env_means(out.losses)
        return risks.max() - risks.min()
