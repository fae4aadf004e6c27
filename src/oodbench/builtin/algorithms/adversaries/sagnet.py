from typing import Annotated

import torch
from pydantic import NonNegativeFloat
from torch import Tensor, nn

from oodbench.api import Batch, Network, Phase, Rows, Run, Search, Step
from oodbench.builtin.algorithms.shared import Configured, ForClasses, class_logits

_EPSILON = 1e-5


class SagNet(ForClasses):
    """Classify by content, and leave nothing to classify by in style (Nam et al., 2021).

    A row's style is the mean and variance of its features, and its content is the rest.
    """

    weight: Annotated[NonNegativeFloat, Search(0.01, 10, log=True)] = 0.1
    """λ, the weight of making a critic that sees only styles unsure of the class."""

    def fit(self, run: Run, data: Rows) -> Network:
        return run.train("final", data, Phase(_StyleAgnostic(run.task, self)))


class _StyleAgnostic(Configured[SagNet]):
    uses_envs = False
    needs_features = True

    def setup(self, net: Network, width: int) -> None:
        self.critic = nn.Linear(width, self.task.outputs)

    def update(self, net: Network, batch: Batch, step: Step) -> None:
        restyled = _with_mixed_styles(net.features(batch.x), batch)
        risk = self.task.losses(net.from_features(restyled), batch.y).mean()
        step.minimise(risk, net)

        content, mean, variance = _split(net.features(batch.x))
        content, deviation = content.detach(), variance.sqrt()
        styles = _shuffled(content, batch) * deviation.detach() + mean.detach()
        critic = self.task.losses(self.critic(styles), batch.y).mean()
        step.minimise(critic, self.critic)

        guesses = class_logits(self.critic(_shuffled(content, batch) * deviation + mean))
        certainty = -guesses.log_softmax(1).mean()
        step.minimise(self.method.weight * certainty, net.features)
        step.log(risk=risk, critic=critic, certainty=certainty)


def _split(features: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return each row's content, mean and variance."""
    mean = features.mean(1, keepdim=True)
    centred = features - mean
    variance = centred.square().sum(1, keepdim=True) / max(1, features.shape[1] - 1) + _EPSILON
    return centred * variance.rsqrt(), mean, variance


def _with_mixed_styles(features: Tensor, batch: Batch) -> Tensor:
    content, *style = _split(features)
    own, share = torch.cat(style, 1), batch.send(torch.rand(len(batch), 1))
    mean, variance = _shuffled(own, batch).lerp(own, share).split(1, dim=1)
    return content * variance.sqrt() + mean


def _shuffled(values: Tensor, batch: Batch) -> Tensor:
    return values.index_select(0, batch.send(torch.randperm(len(batch))))
