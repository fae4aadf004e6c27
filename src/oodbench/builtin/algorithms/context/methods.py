"""Training with each environment's rows as their own context."""

from functools import partial
from typing import Annotated, ClassVar

import torch
from pydantic import Field
from torch import Tensor, nn

from oodbench.api import (
    SMALL_IMAGES,
    Algorithm,
    Batch,
    Network,
    Objective,
    Phase,
    Rows,
    Run,
    Search,
    Task,
    Under,
)
from oodbench.builtin.algorithms.context.networks import ContextInHead, ContextInImage, first_layer
from oodbench.builtin.algorithms.shared import mlp

_HIDDEN = 64


class ARM(Algorithm):
    """Adaptive risk minimisation: learn a summary of a batch to predict with (Zhang et al., 2021).

    A convolutional model's context is one more channel of the image. Any other's goes to its head.
    """

    adjusts: ClassVar = {
        "train.batch_size": [
            Under("domainbed", search=None, default=8, per_domain=True, but=SMALL_IMAGES)
        ]
    }

    def fit(self, run: Run, data: Rows) -> Network:
        net = run.new_network()
        layer = first_layer(net.features)
        if isinstance(layer, nn.Conv2d) and _can_take_a_channel(layer, run.task):
            net = ContextInImage(net, layer, _image_summary(layer.in_channels))
        else:
            net = ContextInHead(net, lambda width: mlp(width, _HIDDEN, _HIDDEN, width))
        return _train(run, data, net, _RiskInContext(run.task))


class MTL(Algorithm):
    """Marginal transfer: predict from features and their domain's mean (Blanchard et al., 2021)."""

    share: Annotated[float, Field(gt=0, le=1), Search(choices=[0.5, 0.9, 0.99, 1.0])] = 0.99
    """In training, this batch's share of an environment's running mean of features."""

    def fit(self, run: Run, data: Rows) -> Network:
        net = ContextInHead(run.new_network(), lambda width: nn.Identity())
        return _train(run, data, net, _RiskInRunningContext(run.task, self.share))


class _RiskInContext(Objective):
    min_envs = 2

    def forward(self, net: Network, batch: Batch) -> Tensor:
        outputs = net(batch.x, partial(self._pool, batch))
        return batch.env_means(self.task.losses(outputs, batch.y)).mean()

    def contexts(self, summaries: Tensor, batch: Batch) -> Tensor:
        return batch.env_means(summaries)

    def _pool(self, batch: Batch, summaries: Tensor) -> Tensor:
        contexts = self.contexts(summaries, batch)
        self.log(context_variance=(contexts - contexts.mean(0)).detach().square().mean())
        return contexts.index_select(0, batch.env)


class _RiskInRunningContext(_RiskInContext):
    means: Tensor

    def __init__(self, task: Task, share: float) -> None:
        super().__init__(task)
        self.share = share

    def setup(self, net: Network, width: int) -> None:
        self.register_buffer("means", torch.zeros(self.envs, width))

    def contexts(self, summaries: Tensor, batch: Batch) -> Tensor:
        means = self.means[batch.env_ids].lerp(batch.env_means(summaries), self.share)
        self.means.index_copy_(0, batch.env_ids, means.detach())
        return means


def _train(run: Run, data: Rows, net: Network, objective: Objective) -> Network:
    """A context is evaluated on as many rows as it had in training."""
    size, envs = run.settings.batch_size, data.env_count
    if size == "full":
        net.context_rows = len(data) // envs
    else:
        net.context_rows = max(2, size // min(envs, max(2, run.settings.envs_per_batch or envs)))
    return run.train("final", data, Phase(objective, start=net))


def _can_take_a_channel(layer: nn.Conv2d, task: Task) -> bool:
    reads_images = task.modality == "image" and layer.in_channels == task.shape[0]
    return reads_images and layer.groups == 1 and layer.weight.requires_grad


def _image_summary(channels: int) -> nn.Module:
    layers = nn.Sequential()
    for inputs in (channels, _HIDDEN):
        convolution = nn.Conv2d(inputs, _HIDDEN, 5, padding=2, bias=False)
        layers.extend([convolution, nn.BatchNorm2d(_HIDDEN), nn.ReLU(inplace=True)])
    return layers.append(nn.Conv2d(_HIDDEN, 1, 5, padding=2))
