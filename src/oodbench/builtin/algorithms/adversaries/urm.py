from typing import Annotated, Literal

import torch
import torch.nn.functional as F
from pydantic import NonNegativeFloat, PositiveFloat
from torch import nn

from oodbench.api import Algorithm, Batch, Network, Phase, Rows, Run, Search, Step
from oodbench.builtin.algorithms.adversaries.critic import CriticDepth
from oodbench.builtin.algorithms.shared import Configured, head_of, mlp

_CRITIC_WIDTH = 100


class URM(Algorithm):
    """Learn features that a critic cannot tell from uniform noise (Krishnamachari et al., 2024)."""

    weight: Annotated[NonNegativeFloat, Search(0, 0.2)] = 0.1
    """λ, the weight of fooling the critic."""
    activation: Annotated[Literal["tanh", "relu"], Search(choices=["tanh", "relu"])] = "tanh"
    """Added after the features. The noise is in [−1, 1] for `tanh`, and in [0, 1] for `relu`."""
    critic_depth: Annotated[CriticDepth, Search(choices=[2, 3, 4])] = 2
    """The critic's hidden layers."""
    critic_rate: Annotated[PositiveFloat, Search(0.01, 1, log=True)] = 1.0
    """The critic's learning rate, as a multiple of the network's."""

    def fit(self, run: Run, data: Rows) -> Network:
        net = run.new_network()
        head = nn.Sequential(nn.Tanh() if self.activation == "tanh" else nn.ReLU(), head_of(net))
        start = Network(net.features, head, net.taps)
        return run.train("final", data, Phase(_Uniform(run.task, self), start=start))


class _Uniform(Configured[URM]):
    uses_envs = False
    needs_features = True

    def setup(self, net: Network, width: int) -> None:
        hidden = [_CRITIC_WIDTH] * self.method.critic_depth
        self.critic = mlp(width, *hidden, 1, activation=nn.LeakyReLU)
        self.rates[self.critic] = self.method.critic_rate

    def update(self, net: Network, batch: Batch, step: Step) -> None:
        weight, (activation, head) = self.method.weight, net.head.children()
        features = activation(net.features(batch.x))
        risk = self.task.losses(head(features), batch.y).mean()
        fooling = F.softplus(-self.critic(features)).mean()
        step.minimise(risk + weight * fooling, net)

        noise = torch.empty_like(features).uniform_(
            -1 if self.method.activation == "tanh" else 0, 1
        )
        on_noise, on_features = self.critic(torch.stack([noise, features.detach()]))
        critic = F.softplus(-on_noise).mean() + weight * F.softplus(on_features).mean()
        step.minimise(critic, self.critic)
        step.log(risk=risk, fooling=fooling, critic=critic)
