"""What a stage minimises."""

from dataclasses import dataclass
from typing import Self

from torch import Tensor, nn

from oodbench.api.network import Network
from oodbench.api.tasks import Task
from oodbench.data.batch import Batch


@dataclass(frozen=True, eq=False)
class Outputs:
    """A network's results on a batch, in fp32."""

    task: Task
    features: Tensor
    logits: Tensor
    targets: Tensor

    @classmethod
    def of(cls, task: Task, net: Network, batch: Batch) -> Self:
        features = net.features(batch.x)
        return cls(task, features, net.head(features), batch.y)

    @property
    def losses(self) -> Tensor:
        return self.task.losses(self.logits, self.targets)

    @property
    def slopes(self) -> Tensor:
        return self.task.slopes(self.logits, self.targets)


class Objective(nn.Module):
    """A module from `(net, batch)` to a loss. State that lasts between steps goes in buffers."""

    uses_envs: bool = True
    """Whether it reads `batch.env`. Batches are then drawn equally from environments."""
    additive: bool = False
    """Whether it is a plain mean over rows, which makes gradient accumulation cheaper."""
    traceable: bool = False
    """Whether it can be compiled along with the network: it keeps its settings in buffers, changes
    no state, and accepts a tensor as `batch.step`. Otherwise only `net.features` is compiled."""
    penalty_from: int | None = None
    """The first step under the full penalty, if there is a warm-up."""
    reset_optimizer_at: int | None = None
    """The step before which the optimizer's state is cleared. Its schedule goes on."""

    def __init__(self, task: Task) -> None:
        super().__init__()
        self.task = task

    def forward(self, net: Network, batch: Batch) -> Tensor:
        raise NotImplementedError

    def divisor(self, step: int) -> float:
        """Return what the whole loss, `train.l2` included, is divided by."""
        return 1.0


class Risk(Objective):
    """The mean loss. Stages that minimise it on the same rows are trained once and shared."""

    uses_envs = False
    additive = True
    traceable = True

    def forward(self, net: Network, batch: Batch) -> Tensor:
        return self.task.losses(net(batch.x), batch.y).mean()
