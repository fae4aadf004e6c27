import math

from pydantic import PositiveInt
from torch import nn

from oodbench.api import Model, Network, Task, UserError


class TanhNet(Model):
    """One hidden layer with tanh."""

    width: PositiveInt = 32
    """Hidden units."""

    def build(self, task: Task) -> Network:
        if task.modality == "text":
            raise UserError('"example-model" needs numbers, and this dataset has text.')
        hidden = nn.Linear(math.prod(task.shape), self.width)
        features = nn.Sequential(nn.Flatten(), hidden, nn.Tanh())
        return Network(features, head=nn.Linear(self.width, task.outputs))
