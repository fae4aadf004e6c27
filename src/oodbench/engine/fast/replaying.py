"""A small model's loss and gradients from a tape, once that has proved equal to eager code."""

from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from typing import Any, cast

import torch
from torch import Tensor, nn

from oodbench.api import Batch, Network, Objective, Optimizer
from oodbench.engine.fast.known import is_known
from oodbench.engine.fast.placement import has_convolutions
from oodbench.engine.fast.tape import Recorder

_MOST_WEIGHTS, _MOST_VALUES, _MOST_ROWS = 2**19, 2**19, 1024
_FEWEST_STEPS, _MOST_TAPES = 50, 3

Differentiate = Callable[[Batch], Tensor]
"""Fills in the parameters' gradients, and returns the loss."""
Undoing = Callable[[], AbstractContextManager[None]]
"""Gives a block that leaves buffers and random state as they were, and no gradients."""


def suits(net: Network, objective: Objective, optimizer: Optimizer, steps: int) -> bool:
    """Tell whether overhead matters, and all code is known to keep no state that a tape misses."""
    small = sum(p.numel() for p in net.parameters()) <= _MOST_WEIGHTS and not has_convolutions(net)
    code = net, objective, objective.task, getattr(objective, "method", objective), optimizer
    return small and steps >= _FEWEST_STEPS and is_known(*code)


class ReplayedLoss:
    """The loss of a traceable objective. Its results last only until the next call."""

    def __init__(
        self, objective: Objective, net: Network, parameters: list[nn.Parameter], undoing: Undoing
    ) -> None:
        self._objective, self._net, self._undoing = objective, net, undoing
        self._parameters = parameters
        self._case: object = None
        self._tapes_left = _MOST_TAPES
        self._tape: _Tape | None = None
        self._trusted = False

    def __call__(self, batch: Batch, eager: Differentiate) -> Tensor:
        envs = self._objective.uses_envs and batch.env_ids.shape
        shapes = getattr(batch.x, "shape", None), batch.y.shape, envs
        if (case := (shapes, self._objective.divisor(batch.step))) != self._case:
            self._case, self._tape, self._trusted = case, None, False
            self._tapes_left -= 1
            if self._tapes_left >= 0 and _is_small(batch):
                with self._undoing():
                    self._tape = _Tape(batch, eager, self._objective, self._parameters)
        elif self._tape and self._trusted:
            return self._tape(batch)
        elif self._tape and self._tape.calls:
            return self._try_out(self._tape, batch, eager)
        return eager(batch)

    def _try_out(self, tape: "_Tape", batch: Batch, eager: Differentiate) -> Tensor:
        """Take the step eagerly, and keep the tape if it gives the same on this other batch."""
        replayed = []
        with self._undoing(), suppress(RuntimeError):
            replayed = self._results(tape(batch))
        loss = eager(batch)
        self._trusted = _same(replayed, self._results(loss))
        self._tape = tape if self._trusted else None
        return loss

    def _results(self, loss: Tensor) -> list[Any]:
        grads, buffers = (p.grad for p in self._parameters), map(torch.clone, self._net.buffers())
        return [loss, *self._objective.logged.values(), *grads, *buffers]


class _Tape:
    def __init__(
        self, batch: Batch, eager: Differentiate, objective: Objective, of: list[nn.Parameter]
    ) -> None:
        own = {name: getattr(batch, name).clone() for name in ("x", "y", "env", "env_ids")}
        self._objective, self._step = objective, torch.tensor(batch.step)
        with Recorder() as recorder:
            # It reaches nothing on the host, which a tape would take for a constant.
            self._loss = eager(Batch(**own, step=cast("int", self._step)))
        self.calls = recorder.tape() or []
        self._inputs = {name: place for name, place in own.items() if recorder.reads(place)}
        self._reads_step = recorder.reads(self._step)
        self._grads, self._logged = [(p, p.grad) for p in of], dict(objective.logged)

    def __call__(self, batch: Batch) -> Tensor:
        for name, place in self._inputs.items():
            place.copy_(getattr(batch, name))
        if self._reads_step:
            self._step.fill_(batch.step)
        with torch.inference_mode():
            for call in self.calls:
                call()
        for parameter, grad in self._grads:
            parameter.grad = grad
        self._objective.logged.update(self._logged)
        return self._loss


def _is_small(batch: Batch) -> bool:
    few = isinstance(batch.x, Tensor) and batch.x.numel() <= _MOST_VALUES
    return few and len(batch) <= _MOST_ROWS


def _same(ours: list[Any], theirs: list[Any]) -> bool:
    return len(ours) == len(theirs) and all(
        torch.equal(a, b) if isinstance(a, Tensor) else a == b
        for a, b in zip(ours, theirs, strict=True)
    )
