"""What a stage minimises."""

from dataclasses import dataclass
from typing import Self

from torch import Tensor, nn

from oodbench.api.network import Network
from oodbench.api.step import Step
from oodbench.api.tasks import Task
from oodbench.data.batch import Batch
from oodbench.data.rows import Rows
from oodbench.util.errors import UserError


class InapplicableError(UserError):
    """A method would be ERM under another name here. Its cell is left out, with this reason."""


@dataclass(frozen=True, eq=False)
class Outputs:
    """A network's results on a batch, in fp32."""

    task: Task
    features: Tensor
    logits: Tensor
    targets: Tensor

    @classmethod
    def of(cls, task: Task, net: Network, batch: Batch) -> Self:
        features, logits = net.with_features(batch.x)
        return cls(task, features, logits, batch.y)

    @property
    def losses(self) -> Tensor:
        return self.task.losses(self.logits, self.targets)

    @property
    def slopes(self) -> Tensor:
        return self.task.slopes(self.logits, self.targets)


class Objective(nn.Module):
    """How a stage trains: a loss from `forward`, or a whole `update`.

    Its own parameters train with the network's. Other state that lasts goes in buffers.
    """

    envs: int
    """How many environments the stage has. It is set before `setup`."""
    min_envs: int = 1
    """Every batch has at least this many environments, and data with fewer is refused."""
    needs_features: bool = False
    """Whether it works only through `features`, so that a linear or frozen model is refused."""
    views: int = 1
    """How many augmentations of each row `batch.views` holds."""
    uses_unlabeled: bool = False
    """Whether it reads `batch.unlabeled`, which a dataset with `unlabeled = true` fills."""
    uses_envs: bool = True
    """Whether it reads `batch.env`. Batches are then drawn equally from environments."""
    additive: bool = False
    """Whether it is a plain mean over rows, which makes gradient accumulation cheaper."""
    traceable: bool = False
    """Whether it can be compiled along with the network: it keeps its settings in buffers, changes
    no state, and accepts a tensor as `batch.step`. Otherwise only `net.features` is compiled."""
    penalty_from: int | None = None
    """The first step under the full penalty, if there is a warm-up."""
    average_from: int | None = None
    """Evaluate the mean of the weights after this step and each later one, if `train` has no
    average of its own."""
    reset_optimizer_at: int | tuple[int, ...] | None = None
    """The step, or steps, before which the optimizer's state is cleared. Its schedule goes on."""

    def __init__(self, task: Task) -> None:
        super().__init__()
        self.task = task
        self.rates: dict[nn.Module, float] = {}
        """Multiples of the learning rate, for modules of its own or of the network."""
        self.logged: dict[str, Tensor | float] = {}

    def setup(self, net: Network, width: int) -> None:
        """Make modules of its own, for features of this width. Torch is already seeded."""

    def forward(self, net: Network, batch: Batch) -> Tensor:
        raise NotImplementedError(f"{type(self).__name__} must define forward or update.")

    def update(self, net: Network, batch: Batch, step: Step) -> None:
        """Train on one batch, through `step`.

        An optimizer that takes several gradients, such as SAM, calls this again up to the step
        that it is taking, with the same buffers and draws. So change weights only through `step`,
        or after the last step.
        """
        step.minimise(self(net, batch))

    def log(self, **terms: Tensor | float) -> None:
        """Record terms of the loss, with no wait for the device.

        Each checkpoint stores their means since the last, as `objective/<name>` of split `train`.
        """
        for name, term in terms.items():
            self.logged[name] = term.detach() if isinstance(term, Tensor) else term

    def check(self, net: Network, rows: Rows) -> None:
        """Raise `InapplicableError` if it has nothing to work on in this network or these rows."""
        if rows.env_count < self.min_envs:
            raise InapplicableError(
                f"it compares {self.min_envs} or more training environments, and the data has "
                f"{rows.env_count}."
            )
        if self.needs_features and not net.learns_features:
            raise InapplicableError(
                "it works on learnt features, and a linear or frozen model has none."
            )

    def rate_factor(self, step: int) -> float:
        """Return what the learning rate is multiplied by at this step, beside its schedule."""
        return 1.0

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
