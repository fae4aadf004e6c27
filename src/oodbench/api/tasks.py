"""What is predicted, how it is scored, and which scores are ID and OOD."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar, Literal

import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from oodbench.api.network import Network
from oodbench.data.rows import Rows
from oodbench.metrics.groups import top_share

Metrics = dict[str, dict[str, float]]
"""Values by split, then by metric."""


@dataclass(frozen=True)
class Score:
    """A metric's unweighted mean over splits. Both default to what the task and role imply."""

    metric: str | None = None
    splits: tuple[str, ...] | None = None


@dataclass(frozen=True, kw_only=True)
class Task(ABC):
    """Subclass `Classification`, `Binary` or `Regression` to add metrics."""

    metric: ClassVar[str]
    higher_is_better: ClassVar[bool] = True

    shape: tuple[int, ...]
    """Of one input as the network takes it: (channels, height, width), (width,), or () for text."""
    outputs: int = 1
    val: Score = Score()
    """What search and selection see. It may read only splits whose role is `val`."""
    id: Score = Score()
    ood: Score = Score()

    @property
    def modality(self) -> Literal["text", "image", "vector"]:
        return "text" if not self.shape else "image" if len(self.shape) == 3 else "vector"

    @property
    def classes(self) -> int | None:
        return None

    @abstractmethod
    def losses(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """Return [rows]: each example's loss."""

    @abstractmethod
    def slopes(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """Return [rows]: the derivative of loss(s · outputs) in s at s = 1, IRM's gradient."""

    @abstractmethod
    def predict(self, outputs: Tensor) -> Tensor:
        """Return predictions that compare with targets."""

    @abstractmethod
    def scores(self, outputs: Tensor, rows: Rows) -> NDArray:
        """Return [rows]: the per-example values whose mean is `metric`."""

    def metrics(self, outputs: Tensor, rows: Rows) -> dict[str, float]:
        """Measure one whole split, from its outputs on the CPU."""
        return {self.metric: float(self.scores(outputs, rows).mean())}

    def derived(self, metrics: Mapping[str, Mapping[str, float]], net: Network) -> Metrics:
        """Return a checkpoint's further metrics, computed from other splits or the weights."""
        return {}

    def fitted(self, train: Rows) -> "Task":
        """Return the task for these training rows, for example with its loss on their scale."""
        return self

    def adapt(self, net: Network, train: Rows) -> Network:
        """Fit a new network to the training rows, for example by standardising its inputs."""
        return net


@dataclass(frozen=True, kw_only=True)
class Classification(Task):
    """One logit per class, and softmax cross-entropy."""

    metric: ClassVar[str] = "accuracy"

    @property
    def classes(self) -> int:
        return max(self.outputs, 2)

    def losses(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return F.cross_entropy(outputs, targets, reduction="none")

    def slopes(self, outputs: Tensor, targets: Tensor) -> Tensor:
        # Σ p·z − z_y, taken relative to z_y so that a confident example keeps its sign.
        margins = outputs - outputs.gather(1, targets[:, None])
        return (outputs.softmax(1) * margins).sum(1)

    def predict(self, outputs: Tensor) -> Tensor:
        return outputs.argmax(1)

    def scores(self, outputs: Tensor, rows: Rows) -> NDArray:
        return self.predict(outputs).numpy() == rows.targets

    def metrics(self, outputs: Tensor, rows: Rows) -> dict[str, float]:
        return super().metrics(outputs, rows) | {
            "top_share": top_share(self.predict(outputs).numpy())
        }


@dataclass(frozen=True, kw_only=True)
class Binary(Classification):
    """One logit for two classes."""

    def losses(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return F.softplus(self._against(outputs, targets))

    def slopes(self, outputs: Tensor, targets: Tensor) -> Tensor:
        against = self._against(outputs, targets)
        return against.sigmoid() * against

    def predict(self, outputs: Tensor) -> Tensor:
        return (outputs[:, 0] > 0).long()

    @staticmethod
    def _against(outputs: Tensor, targets: Tensor) -> Tensor:
        """Return the logit of the wrong class."""
        return outputs[:, 0] * (1 - 2 * targets)


@dataclass(frozen=True, kw_only=True)
class Regression(Task):
    """One real output, and squared error."""

    metric: ClassVar[str] = "mse"
    higher_is_better: ClassVar[bool] = False

    def losses(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return (outputs[:, 0] - targets).square()

    def slopes(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return 2 * (outputs[:, 0] - targets) * outputs[:, 0]

    def predict(self, outputs: Tensor) -> Tensor:
        return outputs[:, 0]

    def scores(self, outputs: Tensor, rows: Rows) -> NDArray:
        return (self.predict(outputs).double().numpy() - rows.targets) ** 2
