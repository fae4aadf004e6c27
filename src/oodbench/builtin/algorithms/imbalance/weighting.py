"""Giving small groups more weight, or drawing them more often.

Batches are drawn from all rows alike, as in SubpopBench, and not equally from environments.
"""

from abc import abstractmethod
from dataclasses import replace
from typing import Annotated, Literal

import numpy as np
from numpy.typing import NDArray
from pydantic import Field
from torch import Tensor

from oodbench.api import (
    Algorithm,
    Batch,
    InapplicableError,
    Network,
    Objective,
    Phase,
    Risk,
    Rows,
    Run,
    Search,
)
from oodbench.builtin.algorithms.imbalance.groups import Groups, group_of, require_imbalance


class WeightedRisk(Objective):
    """The mean of each row's loss times its column `weight`."""

    uses_envs = False
    additive = True

    def forward(self, net: Network, batch: Batch) -> Tensor:
        losses = self.task.losses(net(batch.x), batch.y)
        self.log(risk=losses.mean())
        return (batch.send(batch.rows.columns["weight"]) * losses).mean()


class _Rebalancing(Algorithm):
    groups: Groups = "class-and-env"
    """A group is one class in one environment, or one class. A regression's are environments."""

    @abstractmethod
    def rebalanced(self, run: Run, data: Rows) -> tuple[Rows, Phase]: ...

    def fit(self, run: Run, data: Rows) -> Network:
        require_imbalance(group_of(data, run.task, self.groups)[1])
        return run.train("final", *self.rebalanced(run, data))


class ReWeight(_Rebalancing):
    """Weigh each row by 1 / n, for a group of n rows (Shimodaira, 2000)."""

    def effective(self, sizes: NDArray) -> NDArray:
        return sizes

    def rebalanced(self, run: Run, data: Rows) -> tuple[Rows, Phase]:
        group, sizes = group_of(data, run.task, self.groups)
        weights = 1 / self.effective(sizes)
        weight = (weights / weights.mean()).astype(np.float32)[group]
        return data.pooled().assign(weight=weight), Phase(WeightedRisk(run.task))


class SqrtReWeight(ReWeight):
    """Weigh each row by 1 / √n, for a group of n rows (Mahajan et al., 2018)."""

    def effective(self, sizes: NDArray) -> NDArray:
        return np.sqrt(sizes)


class ClassBalanced(ReWeight):
    """Weigh each row by (1 − β) / (1 − βⁿ), for a group of n rows (Cui et al., 2019)."""

    overlap: Annotated[float, Field(gt=0, lt=1), Search(1e-5, 1e-2, log=True)] = 1e-4
    """1 − β: rows beyond about its inverse add little to a group's effective size."""

    def effective(self, sizes: NDArray) -> NDArray:
        return (1 - (1 - self.overlap) ** sizes) / self.overlap


class ReSample(_Rebalancing):
    """Draw every group equally often (Japkowicz, 2000)."""

    def fit(self, run: Run, data: Rows) -> Network:
        if run.task.classes is None and run.settings.balance and run.settings.batch_size != "full":
            raise InapplicableError("a regression's groups are environments, as ERM draws them.")
        return super().fit(run, data)

    def rebalanced(self, run: Run, data: Rows) -> tuple[Rows, Phase]:
        group, sizes = group_of(data, run.task, self.groups)
        if run.settings.batch_size == "full":  # nothing is drawn, so weights do the same
            weight = (sizes.mean() / sizes).astype(np.float32)[group]
            return data.pooled().assign(weight=weight), Phase(WeightedRisk(run.task))
        train = run.settings.model_copy(update={"balance": True, "envs_per_batch": 0})
        return data.assign(env=group), Phase(Risk(run.task), train)


class CRT(Algorithm):
    """Keep ERM's features, and train a new head on balanced groups (Kang et al., 2020)."""

    balance: Literal["resample", "reweight", "none"] = "resample"
    """How the head's groups are evened out: SubpopBench's CRT, ReWeightCRT and VanillaCRT."""
    retrain: Annotated[float, Field(gt=0, le=1)] = 0.5
    """Length of the head's training, as a share of the trial's steps."""

    def fit(self, run: Run, data: Rows) -> Network:
        if not (start := run.new_network()).learns_features:
            raise InapplicableError("it keeps learnt features, and this model has none.")
        reference = run.train("reference", data, Phase(Risk(run.task)))
        start.features.load_state_dict(reference.features.state_dict())
        rows, phase = data.pooled(), Phase(Risk(run.task))
        if self.balance != "none":
            method = ReSample() if self.balance == "resample" else ReWeight()
            rows, phase = method.rebalanced(run, data)
        steps = max(1, round(self.retrain * run.settings.total_steps(len(data))))
        train = (phase.train or run.settings).model_copy(update={"steps": steps})
        return run.train("final", rows, replace(phase, train=train, start=start, freeze="features"))
