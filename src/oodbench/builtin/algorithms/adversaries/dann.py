"""Domain-adversarial networks."""

from typing import Annotated

import torch
import torch.nn.functional as F
from pydantic import Field, NonNegativeFloat, PositiveFloat
from torch import Tensor, nn

from oodbench.api import Batch, Network, Outputs, Phase, Rows, Run, Search, Task
from oodbench.builtin.algorithms.adversaries.critic import TakingTurns, WithCritic
from oodbench.builtin.algorithms.shared import ForClasses, mlp, same


class DANN(WithCritic):
    """Learn features from which a critic cannot tell the environment (Ganin et al., 2016)."""

    weight: Annotated[NonNegativeFloat, Search(0.01, 100, log=True)] = 1.0
    """λ, the weight of the critic's loss, which the network maximises."""
    gradient_penalty: Annotated[NonNegativeFloat, Search(0.01, 10, log=True)] = 0.0
    """The weight, within the critic's loss, of its squared gradient in the features."""
    critic_rate: Annotated[PositiveFloat, Search(0.1, 10, log=True)] = 1.0
    """The critic's learning rate, as a multiple of the network's."""
    critic_dropout: Annotated[float, Field(ge=0, lt=1), Search(choices=[0.0, 0.1, 0.5])] = 0.0
    """Share of the critic's hidden units that are dropped."""

    def fit(self, run: Run, data: Rows) -> Network:
        return run.train(
            "final", data, Phase(_Confusion(run.task, self, run.unlabeled is not None))
        )


class CDANN(ForClasses, DANN):
    """DANN whose critic knows the class, and weighs all classes equally (Li et al., 2018)."""

    def fit(self, run: Run, data: Rows) -> Network:
        return run.train("final", data, Phase(_ConfusionWithinClasses(run.task, self)))


class _Confusion(TakingTurns[DANN]):
    """If it `adapts`, the held-out domain's unlabeled rows are one more environment to tell."""

    def __init__(self, task: Task, method: DANN, adapts: bool = False) -> None:
        super().__init__(task, method)
        self.uses_unlabeled, self.min_envs = adapts, 1 if adapts else 2

    def setup(self, net: Network, width: int) -> None:
        method, domains = self.method, self.envs + self.uses_unlabeled
        judge = mlp(width, *method.hidden_widths, domains, dropout=method.critic_dropout)
        self.critic = nn.ModuleDict({"judge": judge})
        self.rates[self.critic] = method.critic_rate

    def shown(self, net: Network, batch: Batch) -> Tensor:
        return self._with_unlabeled(net.with_features(batch.x)[0], net, batch)

    def critic_loss(self, shown: Tensor, batch: Batch) -> Tensor:
        domains = F.pad(batch.env_ids[batch.env], (0, len(shown) - len(batch)), value=self.envs)
        if weight := self.method.gradient_penalty:
            shown.requires_grad_()
        judge = self.critic.get_submodule("judge")
        losses = F.cross_entropy(judge(shown), domains, reduction="none")
        if not weight:
            return self.mean(losses, batch)
        [slopes] = torch.autograd.grad(losses.sum(), shown, create_graph=True)
        return self.mean(losses, batch) + weight * slopes.square().sum(1).mean()

    def network_loss(self, net: Network, batch: Batch) -> Tensor:
        out = Outputs.of(self.task, net, batch)
        critic = self.critic_loss(self._with_unlabeled(out.features, net, batch), batch)
        self.log(risk=(risk := out.losses.mean()), critic=critic)
        return risk - self.method.weight * critic

    def mean(self, losses: Tensor, batch: Batch) -> Tensor:
        return losses.mean()

    def _with_unlabeled(self, features: Tensor, net: Network, batch: Batch) -> Tensor:
        if not self.uses_unlabeled:
            return features
        return torch.cat([features, net.with_features(batch.unlabeled)[0]])


class _ConfusionWithinClasses(_Confusion):
    def setup(self, net: Network, width: int) -> None:
        super().setup(net, width)
        self.classes = self.task.classes or 0
        self.critic.add_module("classes", nn.Embedding(self.classes, width))

    def critic_loss(self, shown: Tensor, batch: Batch) -> Tensor:
        return super().critic_loss(shown + self.critic.get_submodule("classes")(batch.y), batch)

    def mean(self, losses: Tensor, batch: Batch) -> Tensor:
        return (losses / same(batch.y).sum(1)).sum() / self.classes
