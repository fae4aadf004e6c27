from collections.abc import Callable
from typing import Annotated

import torch
import torch.nn.functional as F
from pydantic import NonNegativeFloat
from torch import Tensor

from oodbench.api import (
    Algorithm,
    Batch,
    Network,
    Outputs,
    Phase,
    Rows,
    Run,
    Search,
)
from oodbench.builtin.algorithms.shared import Anneal, Configured

_PROBE_STEPS, _PROBE_RATE = 30, 0.1
_SERIES_TERMS, _SERIES_LIMIT = 10, 10.0


class TRM(Algorithm):
    """Learn features on which each environment's best head suits the rest (Xu and Jaakkola, 2021).

    Those heads, the probes, are linear and are refitted at every step.
    """

    weight: Annotated[NonNegativeFloat, Search(1e-5, 1, log=True)] = 1e-4
    """λ, the weight of the term for how a probe would move along with the features."""
    anneal: Anneal = 200
    """The step at which the transfer risk is added. Its default is at most half of `steps`."""
    eta: Annotated[NonNegativeFloat, Search(1e-3, 1e-1, log=True)] = 0.01
    """η, how fast weight shifts to the environments that a probe does worst on."""

    def fit(self, run: Run, data: Rows) -> Network:
        return run.train("final", data, Phase(_TransferRisk(run.task, self)))


class _TransferRisk(Configured[TRM]):
    min_envs = 2
    needs_features = True
    probes: Tensor
    """[environments, outputs, features + 1], the bias last."""
    log_weights: Tensor
    """[probes, environments]: how much each other environment counts for a probe."""

    def setup(self, net: Network, width: int) -> None:
        self.penalty_from = self.method.anneal
        probes = torch.empty(self.envs, self.task.outputs, width + 1)
        self.register_buffer("probes", probes.uniform_(-(width**-0.5), width**-0.5))
        self.register_buffer("log_weights", torch.zeros(self.envs, self.envs).fill_diagonal_(-1e30))

    def forward(self, net: Network, batch: Batch) -> Tensor:
        out = Outputs.of(self.task, net, batch)
        self.log(risk=(risk := out.losses.mean()))
        if batch.step < self.method.anneal:
            return risk
        inputs, shares = F.pad(out.features, (0, 1), value=1), batch.shares
        fit = ProbeFit(lambda z: self.task.losses(z, batch.y), inputs.detach(), shares, batch.env)
        probes = self.probes[batch.env_ids]
        probes = fit.descend(probes, _PROBE_RATE if self.task.classes else fit.stable_rate(probes))
        self.probes.index_copy_(0, batch.env_ids, probes)

        logits = inputs @ probes.requires_grad_().mT
        losses = self.task.losses(logits.flatten(0, 1), batch.y.repeat(len(probes)))
        risks = losses.view(len(probes), -1) @ shares.T  # of each probe, in each environment
        transfer = self._weighted(risks, batch.env_ids).sum()
        # By the implicit function theorem, a probe's own move adds −∇transferᵀ H⁻¹ ∇(its own risk).
        [towards] = torch.autograd.grad(transfer, probes, retain_graph=True)
        [own] = torch.autograd.grad(risks.diagonal().sum(), probes, create_graph=True)
        moving = (fit.inverse_hessian_times(probes.detach(), towards) * own).sum()
        penalty = (transfer - self.method.weight * moving) / len(probes)
        self.log(penalty=penalty)
        return risk + penalty

    def _weighted(self, risks: Tensor, env_ids: Tensor) -> Tensor:
        """Weigh the risks, and shift the weights towards the larger ones for the next step."""
        pairs = env_ids[:, None], env_ids
        logs = self.log_weights[pairs]
        weighted = logs.softmax(1) * risks
        self.log_weights.index_put_(pairs, logs + self.method.eta * weighted.detach())
        return weighted


class ProbeFit:
    """Each probe's risk on its own environment's rows, with the features held still."""

    def __init__(
        self, losses: Callable[[Tensor], Tensor], inputs: Tensor, shares: Tensor, env: Tensor
    ) -> None:
        self.losses, self.inputs, self.shares = losses, inputs, shares[:, None]
        self.own = env, torch.arange(len(env), device=env.device)

    def descend(self, probes: Tensor, rate: Tensor | float) -> Tensor:
        for _ in range(_PROBE_STEPS):
            probes = probes - rate * self._to_probes(self._errors(probes)[1])
        return probes

    def stable_rate(self, probes: Tensor) -> Tensor:
        """Return a rate at which a squared error cannot diverge: 1 over its Hessian's trace."""
        logits, errors = self._errors(probes, create_graph=True)
        [curvatures] = torch.autograd.grad(errors.sum(), logits)
        return 1 / (self.shares @ (curvatures * self.inputs.square().sum(1, keepdim=True)))

    def inverse_hessian_times(self, probes: Tensor, vectors: Tensor) -> Tensor:
        """Sum the series Σ (I − H)ᵏ v in the weights, up to where a probe's sum grows too large."""
        logits, errors = self._errors(probes, create_graph=True)
        total = term = _without_bias(vectors)
        for _ in range(_SERIES_TERMS):
            [change] = torch.autograd.grad(errors, logits, self._logits(term), retain_graph=True)
            term = term - _without_bias(self._to_probes(change))
            total = total + term
            term = term * (total.abs().amax((1, 2), keepdim=True) <= _SERIES_LIMIT)
        return total

    def _logits(self, probes: Tensor) -> Tensor:
        return (self.inputs @ probes.mT)[self.own]

    def _errors(self, probes: Tensor, create_graph: bool = False) -> tuple[Tensor, Tensor]:
        logits = self._logits(probes).requires_grad_()
        [errors] = torch.autograd.grad(self.losses(logits).sum(), logits, create_graph=create_graph)
        return logits, errors

    def _to_probes(self, errors: Tensor) -> Tensor:
        return (self.shares * errors.T) @ self.inputs


def _without_bias(probes: Tensor) -> Tensor:
    return F.pad(probes[..., :-1], (0, 1))
