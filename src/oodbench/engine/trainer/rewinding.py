"""Going back to the start of an update, to compute it again."""

from collections.abc import Iterator
from contextlib import contextmanager

from torch import Tensor, nn

from oodbench.api import Objective
from oodbench.engine.hardware import Hardware


class Rewinder:
    """Remembers an objective's buffers and, if `keeps_draws`, torch's random state."""

    def __init__(self, objective: Objective, hardware: Hardware, keeps_draws: bool) -> None:
        self._objective, self._hardware, self._keeps_draws = objective, hardware, keeps_draws
        owners = [] if objective.traceable else [m for m in objective.modules() if m.training]
        self._slots = [(m, name) for m in owners for name, _ in m.named_buffers("", False)]
        self._buffers: list[Tensor] = []
        self._random_state: list[Tensor] = []

    def mark(self) -> None:
        """Take the present as the start."""
        self._buffers = [getattr(module, name).clone() for module, name in self._slots]
        if self._keeps_draws:
            self._random_state = self._hardware.random_state()

    def restore_buffers(self) -> None:
        self._set([value.clone() for value in self._buffers])

    @contextmanager
    def at_start(self, *nets: nn.Module) -> Iterator[None]:
        """Run a block from the start, which leaves no trace in the objective or these networks."""
        now = [getattr(module, name) for module, name in self._slots]
        logged, self._objective.logged = self._objective.logged, {}
        self.restore_buffers()
        try:
            with self._hardware.own_randomness(), unchanged_buffers(*nets):
                if self._keeps_draws:
                    self._hardware.set_random_state(self._random_state)
                yield
        finally:
            self._set(now)
            self._objective.logged = logged

    def _set(self, values: list[Tensor]) -> None:
        for (module, name), value in zip(self._slots, values, strict=True):
            setattr(module, name, value)


@contextmanager
def unchanged_buffers(*modules: nn.Module) -> Iterator[None]:
    buffers = [buffer for module in modules for buffer in module.buffers()]
    before = [buffer.clone() for buffer in buffers]
    try:
        yield
    finally:
        for buffer, value in zip(buffers, before, strict=True):
            buffer.data.copy_(value)  # unseen by autograd, for which a graph may still hold it
