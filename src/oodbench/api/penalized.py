"""The base of methods that add a penalty to the mean of environments' risks."""

from abc import abstractmethod
from typing import Annotated

import torch
from pydantic import Field
from torch import Tensor

from oodbench.api.network import Network
from oodbench.api.objectives import Objective, Outputs
from oodbench.api.plugins import Algorithm, Phase, Run
from oodbench.api.tasks import Task
from oodbench.data.batch import Batch
from oodbench.data.rows import Rows
from oodbench.plugin.settings import Search, Steps
from oodbench.util.errors import UserError


class Penalized(Algorithm):
    """Minimise mean risk + w · penalty, where w is 1 before step `anneal` and then `weight`."""

    weight: Annotated[float, Field(ge=0), Search(0.1, 1e5, log=True)] = 100.0
    """λ, the penalty's weight."""
    anneal: Annotated[int, Field(ge=0), Search(1, Steps(0.5), log=True)] = 500
    """The step at which `weight` takes over. Its default is at most half of `steps`."""
    rescale: bool = False
    """Divide the whole loss by the penalty's weight when that exceeds 1."""
    reset_optimizer: bool = True
    """Clear the optimizer's state at step `anneal`, where gradients jump in size."""

    @abstractmethod
    def penalty(self, out: Outputs, batch: Batch) -> Tensor: ...

    def objective(self, task: Task) -> Objective:
        return _PenalizedRisk(task, self)

    def fit(self, run: Run, data: Rows) -> Network:
        return run.train("final", data, Phase(self.objective(run.task)))


class _PenalizedRisk(Objective):
    traceable = True
    weight: Tensor
    anneal: Tensor

    def __init__(self, task: Task, method: Penalized) -> None:
        super().__init__(task)
        self.method = method
        self.penalty_from = method.anneal
        self.reset_optimizer_at = method.anneal if method.reset_optimizer else None
        self.register_buffer("weight", torch.tensor(method.weight), persistent=False)
        self.register_buffer("anneal", torch.tensor(method.anneal), persistent=False)

    def forward(self, net: Network, batch: Batch) -> Tensor:
        out = Outputs.of(self.task, net, batch)
        weight = torch.where(self.anneal <= batch.step, self.weight, 1.0)
        # In the other order, torch 2.11's compiler gives IRM a wrong gradient on a CPU.
        risk = batch.env_means(out.losses).mean()
        penalty, name = torch.as_tensor(self.method.penalty(out, batch)), type(self.method).__name__
        if penalty.numel() != 1:
            raise UserError(f"{name}.penalty must return one number, not {tuple(penalty.shape)}.")
        if out.logits.requires_grad and not penalty.requires_grad and penalty != 0:
            raise UserError(f"{name}.penalty has no gradient. Leave out .item() and .detach().")
        return risk + weight * penalty

    def divisor(self, step: int) -> float:
        method = self.method
        return max(method.weight, 1.0) if method.rescale and step >= method.anneal else 1.0
