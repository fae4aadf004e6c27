"""The base of methods that add a penalty to the mean of environments' risks."""

from abc import abstractmethod
from contextlib import suppress
from typing import Annotated, ClassVar

import numpy as np
import torch
from pydantic import Field
from torch import Tensor

from oodbench.api.network import Network
from oodbench.api.objectives import InapplicableError, Objective, Outputs
from oodbench.api.plugins import Algorithm
from oodbench.api.run import Phase, Run
from oodbench.api.tasks import Task
from oodbench.data.batch import Batch
from oodbench.data.rows import Rows
from oodbench.plugin.settings import Search, Steps, Under
from oodbench.util.errors import UserError


class Penalized(Algorithm):
    """Minimise mean risk + w · penalty, where w is 1 before step `anneal` and then `weight`."""

    # A heavy penalty's gradient would make SGD diverge where an adaptive optimizer does not.
    adjusts: ClassVar = {"train.clip": [Under("default", default=1.0)]}
    compares_envs: ClassVar[bool] = True
    """Whether a batch must hold two environments, even where the protocol draws one."""

    weight: Annotated[
        float,
        Field(ge=0),
        Search(1, 1e4, log=True),
        Under("domainbed", "optimizer-study", search=Search(0.1, 1e5, log=True)),
    ] = 100.0
    """λ, the penalty's weight."""
    anneal: Annotated[
        int,
        Field(ge=0),
        Search(1, Steps(0.5), log=True),
        Under("domainbed", "optimizer-study", search=Search(1, 10_000, log=True)),
    ] = 500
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
        self.log(risk=risk, penalty=penalty.reshape(()))
        return risk + weight * penalty

    def check(self, net: Network, rows: Rows) -> None:
        self.min_envs = min(rows.env_count, 1 + self.method.compares_envs)
        learns = net.learns_features
        if rows.env_count == 1 and self._is_idle(rows, 1, learns=True):
            raise InapplicableError("its penalty is constant on one training environment.")
        if not learns and self._is_idle(rows, min(rows.env_count, 2), learns=False):
            raise InapplicableError("its penalty needs learnt features, and this model has none.")

    def _is_idle(self, rows: Rows, envs: int, learns: bool) -> bool:
        """Tell whether the penalty has no gradient on made-up outputs of a batch."""
        generator, size = torch.Generator().manual_seed(0), 32
        features = torch.randn(size, 8, generator=generator).mul(10).requires_grad_(learns)
        logits = torch.randn(size, self.task.outputs, generator=generator).mul(10).requires_grad_()
        targets = torch.from_numpy(rows.targets[np.arange(size) * len(rows) // size])
        batch = Batch(None, targets, torch.arange(size) % envs, torch.arange(envs))
        with suppress(Exception), torch.enable_grad():  # it may need more than can be made up
            penalty = self.method.penalty(Outputs(self.task, features, logits, targets), batch)
            if not penalty.requires_grad:  # otherwise, `forward` names the mistake
                return not learns or bool(penalty == 0)
            penalty.sum().backward()
            return not any(x.grad is not None and x.grad.any() for x in (features, logits))
        return False

    def divisor(self, step: int) -> float:
        method = self.method
        return max(method.weight, 1.0) if method.rescale and step >= method.anneal else 1.0
