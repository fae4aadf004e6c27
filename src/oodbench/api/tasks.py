"""What is predicted, how it is scored, and which scores are ID and OOD."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import ClassVar, Literal

import numpy as np
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from oodbench.api.network import Network
from oodbench.api.scoring import LOSS, SHARE, Metric, Predicted, Score
from oodbench.data.rows import Rows
from oodbench.metrics import classes
from oodbench.store.records import Metrics

_AUROC_CLASSES = 100  # it sorts a column for each
_PLAIN = Score()


@dataclass(frozen=True, kw_only=True)
class Task(ABC):
    """Subclass `Classification`, `Binary` or `Regression` to add metrics."""

    metric: ClassVar[str]
    """The name of the mean of `scores`, which is every score's metric unless it names another."""
    higher_is_better: ClassVar[bool] = True
    unit: ClassVar[str] = SHARE

    shape: tuple[int, ...]
    """Of one input as the network takes it: (channels, height, width), (width,), or () for text."""
    outputs: int = 1
    class_names: tuple[str, ...] = ()
    val: Score = _PLAIN
    """What search and selection see. It may read only splits whose role is `val`."""
    id: Score = _PLAIN
    ood: Score = _PLAIN

    @property
    def modality(self) -> Literal["text", "image", "vector"]:
        return "text" if not self.shape else "image" if len(self.shape) == 3 else "vector"

    @property
    def inputs_blend(self) -> bool:
        """Whether a weighted mean of two rows of floats is an input too, as Mixup needs."""
        return True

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

    def probabilities(self, outputs: Tensor) -> Tensor:
        """Return [rows, classes]."""
        raise TypeError(f"{type(self).__name__} has no classes.")

    def measures(self) -> Sequence[Metric]:
        """Return the metrics to store for every split. Those that a `Score` holds are added."""
        return [Metric(self.metric, _mean_score, self.higher_is_better, self.unit, False), LOSS]

    def metrics(self, outputs: Tensor, rows: Rows) -> dict[str, float]:
        """Measure one whole split, from its outputs on the CPU."""
        return self.measure(Predicted(self, outputs, rows))

    def measure(self, split: Predicted) -> dict[str, float]:
        """Do the work of `metrics`, on arrays that its metrics share."""
        return {name: float(metric.function(split)) for name, metric in self.declared().items()}

    @property
    def reads_outputs(self) -> bool:
        """Whether any metric needs more of a row than one number."""
        return self._has_own_metrics or any(
            metric.reads_outputs for metric in self.declared().values()
        )

    def read(self, split: Predicted) -> dict[str, float]:
        """Measure a split, through `metrics` if a subclass has its own."""
        if not self._has_own_metrics:
            return self.measure(split)
        found = self.metrics(split.outputs, split.rows)
        return found | {m.name: float(m.function(split)) for m in self._held if m.name not in found}

    @property
    def _has_own_metrics(self) -> bool:
        return type(self).metrics is not Task.metrics

    @property
    def _held(self) -> list[Metric]:
        named = (score.metric for score in (self.val, self.id, self.ood))
        return [metric for metric in named if isinstance(metric, Metric)]

    def declared(self) -> dict[str, Metric]:
        return self._declared

    @cached_property
    def _declared(self) -> dict[str, Metric]:
        return {metric.name: metric for metric in (*self.measures(), *self._held)}

    def metric_of(self, score: Score) -> Metric:
        """Return a score's metric. One that only `metrics` adds reads as the task's own does."""
        if isinstance(score.metric, Metric):
            return score.metric
        name = score.metric or self.metric
        declared = self.declared().get(name)
        if declared and not self._has_own_metrics:
            return declared

        def function(split: Predicted) -> float:
            if name in (found := self.read(split)):
                return found[name]
            return declared.function(split) if declared else math.nan

        if declared:
            return replace(declared, function=function)
        return Metric(name, function, self.higher_is_better, self.unit)

    def derived(self, metrics: Mapping[str, Mapping[str, float]], net: Network) -> Metrics:
        """Return a checkpoint's further metrics, computed from other splits or the weights."""
        return {}

    def fitted(self, train: Rows) -> "Task":
        """Return the task for these training rows, for example with its loss on their scale."""
        return self

    def adapt(self, net: Network, train: Rows) -> Network:
        """Fit a new network to the training rows, for example by standardising its inputs.

        Replace its `features` or `head`, and return it: another network would lose its `forward`.
        """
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

    def probabilities(self, outputs: Tensor) -> Tensor:
        return outputs.softmax(1)

    def measures(self) -> Sequence[Metric]:
        recall = _on_known_classes(lambda s, labels: classes.balanced_accuracy(s.scores, labels))
        f1 = _on_known_classes(lambda s, labels: classes.macro_f1(s.predictions, labels))
        area = _on_known_classes(lambda s, labels: classes.auroc(s.probabilities, labels))
        per_row = partial(Metric, reads_outputs=False)
        return [
            *super().measures(),
            per_row("balanced_accuracy", recall),
            per_row("macro_f1", f1),
            *[Metric("auroc", area)] * (self.classes <= _AUROC_CLASSES),
            per_row("ece", lambda s: classes.calibration_error(s.confidence, s.scores), False),
            per_row("top_share", lambda s: classes.top_share(s.predictions), False),
        ]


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

    def probabilities(self, outputs: Tensor) -> Tensor:
        return F.pad(outputs, (1, 0)).softmax(1)

    @staticmethod
    def _against(outputs: Tensor, targets: Tensor) -> Tensor:
        """Return the logit of the wrong class."""
        return outputs[:, 0] * (1 - 2 * targets)


@dataclass(frozen=True, kw_only=True)
class Regression(Task):
    """One real output, and squared error."""

    metric: ClassVar[str] = "mse"
    higher_is_better: ClassVar[bool] = False
    unit: ClassVar[str] = "target²"

    def losses(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return (outputs[:, 0] - targets).square()

    def slopes(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return 2 * (outputs[:, 0] - targets) * outputs[:, 0]

    def predict(self, outputs: Tensor) -> Tensor:
        return outputs[:, 0]

    def scores(self, outputs: Tensor, rows: Rows) -> NDArray:
        return (self.predict(outputs).double().numpy() - rows.targets) ** 2

    def measures(self) -> Sequence[Metric]:
        mae = Metric("mae", lambda s: np.abs(s.predictions - s.targets).mean(), False, "target")
        return [*super().measures(), mae]


def _mean_score(split: Predicted) -> float:
    return split.scores.mean()


def _on_known_classes(
    function: Callable[[Predicted, NDArray], float],
) -> Callable[[Predicted], float]:
    """A split may have targets that no output stands for, as ImageNet-9's have."""

    def measure(split: Predicted) -> float:
        labels = split.targets.astype(np.int64, copy=False)  # one logit's may be floats
        known = 0 <= labels.min() <= labels.max() < (split.task.classes or 0)
        return function(split, labels) if known and (labels == split.targets).all() else math.nan

    return measure
