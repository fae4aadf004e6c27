"""The settings that optimizers share."""

from typing import Annotated

from pydantic import Field
from torch import nn

from oodbench.api import SMALL_IMAGES, Network, Optimizer, Search, Under

STUDY_RATES = Under("optimizer-study", search=Search(1e-5, 1e-2, log=True))
NOT_IN_DOMAINBED = Under("domainbed", search=None)

AdaptiveRate = Annotated[
    float,
    Field(gt=0),
    Search(1e-4, 1e-1, log=True),
    Under("fine-tuning", search=Search(1e-6, 1e-3, log=True), default=5e-5),
]
"""The rate of an optimizer whose steps are of about that size, whatever the gradient's."""
Fraction = Annotated[float, Field(ge=0, lt=1), NOT_IN_DOMAINBED]
MomentumFactor = Annotated[Fraction, Under("optimizer-study", search=Search(0, 0.99999))]


class Descent(Optimizer):
    lr: AdaptiveRate = 1e-3
    """η, the learning rate."""
    weight_decay: Annotated[
        float,
        Field(ge=0),
        Search(1e-6, 1e-2, log=True),
        Under("domainbed", default=0.0),
        Under("domainbed", search=None, on=SMALL_IMAGES),
    ] = 0.0
    """λ: λθ is added to the gradient."""


def trainable(net: Network) -> list[nn.Parameter]:
    return [parameter for parameter in net.parameters() if parameter.requires_grad]
