"""A critic that tells environments apart by their features, and takes turns with the network."""

from abc import abstractmethod
from typing import Annotated, ClassVar, TypeVar

import torch
from pydantic import Field
from torch import Tensor, nn

from oodbench.api import Algorithm, Batch, Network, Search, Step, Under
from oodbench.builtin.algorithms.shared import Configured

CriticSteps = Annotated[int, Field(ge=1, le=100)]
CriticWidth = Annotated[int, Field(ge=1, le=16_384)]
CriticDepth = Annotated[int, Field(ge=1, le=100)]


class WithCritic(Algorithm):
    adjusts: ClassVar = {
        "optimizer.beta1": [Under("domainbed", search=Search(choices=[0.0, 0.5]), default=0.5)],
        "optimizer.beta2": [Under("domainbed", search=None, default=0.9)],
    }

    critic_steps: Annotated[CriticSteps, Search(1, 7, log=True)] = 1
    """How many of the trial's steps the critic takes for each one that the network takes."""
    critic_width: Annotated[CriticWidth, Search(64, 1023, log=True)] = 256
    """Units in each of the critic's hidden layers."""
    critic_depth: Annotated[CriticDepth, Search(choices=[2, 3, 4])] = 2
    """The critic's hidden layers."""

    @property
    def hidden_widths(self) -> list[int]:
        return [self.critic_width] * self.critic_depth


Method = TypeVar("Method", bound=WithCritic)


class TakingTurns(Configured[Method]):
    """The critic minimises its loss, and every other module minimises `network_loss`."""

    min_envs = 2
    needs_features = True
    critic: nn.Module

    @abstractmethod
    def shown(self, net: Network, batch: Batch) -> Tensor:
        """Return the features that the critic sees."""

    @abstractmethod
    def critic_loss(self, shown: Tensor, batch: Batch) -> Tensor: ...

    @abstractmethod
    def network_loss(self, net: Network, batch: Batch) -> Tensor: ...

    def update(self, net: Network, batch: Batch, step: Step) -> None:
        if (batch.step + 2) % (self.method.critic_steps + 1) == 0:
            helpers = (module for module in self.children() if module is not self.critic)
            step.minimise(self.network_loss(net, batch), net, *helpers)
            return
        with torch.no_grad():
            shown = self.shown(net, batch)
        step.minimise(loss := self.critic_loss(shown, batch), self.critic)
        step.log(critic=loss)
