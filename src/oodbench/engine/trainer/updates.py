"""The `Step` that an objective's `update` gets.

An optimizer such as SAM wants a step's gradients again, at other weights. For that `update` is
called once more as a replay, which passes over the earlier steps and ends at the wanted one.
"""

from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor, nn

from oodbench.api import Batch
from oodbench.engine.trainer.optimizing import Backward, Optimizing, trainable

if TYPE_CHECKING:
    from oodbench.engine.trainer.step import Stepper


class Wanted(NamedTuple):
    """The step at which a replay ends: the n-th of one optimizer, from 0."""

    optimizing: Optimizing
    number: int


class Reached(BaseException):
    """Ends a replay. Like an interrupt, it passes through a method's own `except Exception`."""

    def __init__(self, loss: Tensor) -> None:
        self.loss = loss


class _Descent:
    """Steps on one optimizer's parameters."""

    net: nn.Module
    _optimizing: Optimizing

    @property
    def _update(self) -> "Update":
        raise NotImplementedError

    def minimise(self, loss: Tensor, *parts: nn.Module) -> None:
        update, chosen = self._update, trainable(*parts) if parts else self._optimizing.parameters
        update.note(loss)
        update.descend(
            self._optimizing, lambda: update.stepper.backward(loss, update.batch, chosen)
        )

    def grads(
        self, losses: Tensor | Sequence[Tensor], *parts: nn.Module, create_graph: bool = False
    ) -> list[Tensor]:
        chosen, stepper = trainable(*parts or [self.net]), self._update.stepper
        if isinstance(losses, Tensor) and not losses.ndim:
            self._update.note(losses)
            return stepper.gradients(losses, chosen, create_graph)
        self._update.note(*losses)
        by_loss = [stepper.gradients(loss, chosen, create_graph) for loss in losses]
        return [torch.stack(grads) for grads in zip(*by_loss, strict=True)]

    def apply(self, grads: Sequence[Tensor], *parts: nn.Module) -> None:
        chosen = trainable(*parts or [self.net])
        if [grad.shape for grad in grads] != [parameter.shape for parameter in chosen]:
            raise ValueError("step.apply needs a gradient for each trainable parameter, in order.")

        def assign() -> Tensor:
            for parameter, grad in zip(chosen, grads, strict=True):
                # A copy in the parameter's own layout, which fused optimizers assume.
                parameter.grad = torch.empty_like(parameter).copy_(grad.detach())
            return self._update.value

        self._update.descend(self._optimizing, assign)


class _Inner(_Descent):
    def __init__(self, update: "Update", optimizing: Optimizing, of: nn.Module, net: nn.Module):
        self._outer, self._optimizing, self._of, self.net = update, optimizing, of, net

    @property
    def _update(self) -> "Update":
        return self._outer

    @torch.no_grad()
    def merge(self, share: float) -> None:
        if self._update.wanted is None:
            self._update.moved = True
            ours, theirs = (
                [t for t in (*trainable(m), *m.buffers()) if t.is_floating_point()]
                for m in (self._of, self.net)
            )
            torch._foreach_lerp_(ours, theirs, share)


class Update(_Descent):
    def __init__(self, stepper: "Stepper", batch: Batch, wanted: Wanted | None = None) -> None:
        self.stepper, self.batch, self.wanted = stepper, batch, wanted
        self._optimizing, self.net = stepper.optimizing, stepper.net
        self.moved = False
        """Whether weights may have changed, so that it is too late to begin again."""
        self._value: Tensor | None = None
        self._taken: dict[Optimizing, int] = {}
        # At other outer weights, inner steps come out differently. Nothing else is taken twice.
        self._takes_inner = wanted is None or wanted.optimizing is stepper.optimizing

    @property
    def _update(self) -> "Update":
        return self

    @property
    def value(self) -> Tensor:
        """The first loss that it met, which is what the trial records as its objective."""
        return (
            self.batch.y.new_zeros((), dtype=torch.float32) if self._value is None else self._value
        )

    def note(self, *losses: Tensor) -> None:
        if self._value is None:
            self._value = torch.stack(losses).detach().mean() if losses[1:] else losses[0].detach()

    def inner(self, net: nn.Module, fresh: bool = False) -> _Inner:
        copy, optimizing = self.stepper.inner_copy(net)
        if self._takes_inner:
            with torch.no_grad():
                ours, theirs = ([*m.parameters(), *m.buffers()] for m in (copy, net))
                torch._foreach_copy_(ours, theirs)
            if fresh:
                optimizing.reset()
        return _Inner(self, optimizing, net, copy)

    def log(self, **terms: Tensor | float) -> None:
        self.stepper.objective.log(**terms)

    def descend(self, optimizing: Optimizing, backward: Backward) -> None:
        this = Wanted(optimizing, self._taken.get(optimizing, 0))
        self._taken[optimizing] = this.number + 1
        if this == self.wanted:
            optimizing.clear()
            raise Reached(backward())
        if self.wanted and (optimizing is self._optimizing or not self._takes_inner):
            return

        def first() -> Tensor:
            self.note(loss := backward())
            self.moved = True
            return loss

        stepper, step = self.stepper, self.batch.step
        factor, divisor = stepper.rate(step), stepper.objective.divisor(step)
        optimizing.step(factor, divisor, first, lambda: stepper.replay(self.batch, this))
