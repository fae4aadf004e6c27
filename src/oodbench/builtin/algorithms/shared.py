"""What several families of methods need."""

import copy
import math
from dataclasses import dataclass
from itertools import pairwise
from typing import Annotated, Any, Generic, Self, TypeVar

import torch
from pydantic import NonNegativeInt
from torch import Tensor, nn

from oodbench.api import (
    Algorithm,
    Batch,
    InapplicableError,
    Network,
    Objective,
    Rows,
    Run,
    Search,
    Steps,
    Task,
    Under,
)

Method = TypeVar("Method", bound=Algorithm)
Anneal = Annotated[
    NonNegativeInt,
    Search(1, Steps(0.5), log=True),
    Under("domainbed", search=Search(1, 10_000, log=True)),
]

_MOST_PAIRED_ROWS = 8192


class ForClasses(Algorithm):
    """A method that has no form for regression."""

    def check(self, task: Task) -> None:
        if task.classes is None:
            raise InapplicableError("it needs classes, and this is a regression.")


class Configured(Objective, Generic[Method]):
    """An objective that reads its settings from its algorithm."""

    def __init__(self, task: Task, method: Method) -> None:
        super().__init__(task)
        self.method = method

    def losses(self, net: Network, batch: Batch) -> Tensor:
        return self.task.losses(net(batch.x), batch.y)


class Annealed(Configured[Method]):
    """ERM up to step `anneal`. There the optimizer restarts, at `late_rate` times its rate."""

    def __init__(self, task: Task, method: Method, anneal: int, late_rate: float = 1.0) -> None:
        super().__init__(task, method)
        self.anneal = self.penalty_from = self.reset_optimizer_at = anneal
        self.late_rate = late_rate

    def rate_factor(self, step: int) -> float:
        return self.late_rate if step >= self.anneal else 1.0


@dataclass(frozen=True, eq=False)
class LastLayer:
    """What the head's last linear layer took and gave in a pass, and the network's outputs.

    A table's regression goes on to restore the target's units, which no penalty should depend on.
    """

    inputs: Tensor
    result: Tensor
    outputs: Tensor

    @classmethod
    def of(cls, net: Network, x: Any) -> Self:
        layers: list[nn.Module] = [m for m in net.head.modules() if isinstance(m, nn.Linear)]
        seen: list[tuple[Tensor, Tensor]] = []
        with (layers or [net.head])[-1].register_forward_hook(
            lambda _, inputs, result: seen.append((inputs[0], result))
        ):
            features, outputs = net.with_features(x)
        return cls(*seen[-1] if seen else (features, outputs), outputs)


def cost(task: Task, score: float | None) -> float:
    """Make a score from `Run.validate` lower when better, whatever its metric. None is worst."""
    return math.inf if score is None else task.metric_of(task.val).cost(score)


def head_of(net: Network) -> Network:
    """Return a copy of all that follows `features`, a subclass's `forward` included."""
    return copy.deepcopy(net, {id(net.features): nn.Identity(), id(net.taps): ()})


def mlp(*widths: int, dropout: float = 0.0, activation: type[nn.Module] = nn.ReLU) -> nn.Sequential:
    layers = nn.Sequential()
    for inputs, outputs in pairwise(widths):
        if len(layers):
            layers.extend([nn.Dropout(dropout), activation()] if dropout else [activation()])
        layers.append(nn.Linear(inputs, outputs))
    return layers


def class_logits(outputs: Tensor) -> Tensor:
    """Return [rows, classes], even where one logit stands for two classes."""
    return outputs if outputs.shape[1] > 1 else torch.cat([-outputs, outputs], 1) / 2


def blended_losses(
    task: Task, net: Network, batch: Batch, partner: Tensor, share: Tensor
) -> Tensor:
    """Return [rows]: the loss of each row's blend with its partner, of which it makes up `share`.

    Where nothing lies between two inputs, as with texts and categories, their features blend.
    """

    def blend(values: Tensor) -> Tensor:
        weight = share.to(values.dtype).view(-1, *[1] * (values.ndim - 1))
        return values.index_select(0, partner).lerp(values, weight)

    if task.inputs_blend and isinstance(batch.x, Tensor) and batch.x.is_floating_point():
        outputs = net(blend(batch.x))
    else:
        outputs = net.from_features(blend(net.features(batch.x)))
    own, other = (task.losses(outputs, y) for y in (batch.y, batch.y[partner]))
    return other.lerp(own, share)


def same(values: Tensor) -> Tensor:
    """Return [rows, rows]: whether two rows have the same value."""
    return values[:, None] == values


def others(batch: Batch) -> Tensor:
    """Return [rows, rows]: whether two rows are not the same row."""
    return ~same(torch.arange(len(batch), device=batch.y.device))


def masked_mean(values: Tensor, counted: Tensor) -> Tensor:
    """Return the mean of the counted values, or 0 if there are none."""
    return torch.where(counted, values, 0).sum() / counted.sum().clamp(min=1)


def gaussian_kernel(points: Tensor, precisions: Tensor) -> Tensor:
    """Return [rows, rows]: the sum over the precisions γ of exp(−γ‖a − b‖²)."""
    centred = points - points.mean(0).detach()  # or rounding would swamp small distances
    products = centred @ centred.T
    norms = products.diagonal()
    distances = (norms[:, None] + norms).sub(products, alpha=2).clamp(min=0)
    # A CPU is many times slower where exp underflows.
    return (-precisions[:, None, None] * distances).clamp(min=-40).exp().sum(0)


def require_small_batches(run: Run, data: Rows) -> None:
    """Refuse batches whose pairs of rows would not fit in memory."""
    size = run.settings.batch_size
    if (rows := len(data) if size == "full" else size) > _MOST_PAIRED_ROWS:
        raise InapplicableError(
            f"it compares every two rows of a batch, so train.batch_size may be at most "
            f"{_MOST_PAIRED_ROWS:,}, and a batch here has {rows:,}."
        )
