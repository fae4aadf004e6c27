"""Watching which of a trial's parameters train."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from oodbench.api import Network
from oodbench.engine.trainer.history import History
from oodbench.engine.trainer.run import Planned, Trainer
from oodbench.engine.trainer.stage import Observer, Stage

_TORCHS_OWN = frozenset(vars(nn.Module()))


class WatchedTrainer(Trainer):
    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.moved: dict[str, bool] = {}
        """For each parameter that a stage could train, by name, whether any stage changed it."""

    def _stage(self, net: Network, planned: Planned) -> Stage:
        stage = super()._stage(net, planned)
        objective = stage.stepper.objective
        self._owners = {"net": net, type(objective).__name__: objective}
        self._before = {p: p.detach().clone() for _, p in _learnable(self._owners)}
        return stage

    def _train(
        self, net: Network, planned: Planned, observer: Observer, resume: Path, keep: bool
    ) -> History:
        history = super()._train(net, planned, observer, resume, keep)
        frozen = {p for name in planned.recipe.frozen for p in net.get_submodule(name).parameters()}
        for name, now in _learnable(self._owners):
            if now not in frozen:
                # One that was made during the stage is unknown to the optimizer.
                changed = now in self._before and not torch.equal(now, self._before[now])
                self.moved[name] = self.moved.get(name, False) or changed
        return history


def _learnable(owners: Mapping[str, nn.Module]) -> Iterator[tuple[str, Tensor]]:
    """Yield every tensor that asks for a gradient, also where torch would not find it."""
    seen: set[int] = set()
    pending: list[tuple[str, Any]] = list(owners.items())
    for name, value in pending:
        if id(value) in seen:
            continue
        seen.add(id(value))
        if isinstance(value, Tensor):
            if value.requires_grad and value.is_leaf:
                yield name, value
        elif isinstance(value, nn.Module):
            others = {key: held for key, held in vars(value).items() if key not in _TORCHS_OWN}
            parts = [*value.named_parameters(recurse=False), *value.named_children()]
            pending += [(f"{name}.{key}", held) for key, held in (*parts, *others.items())]
        elif isinstance(value, list | tuple | dict):
            items = value.items() if isinstance(value, dict) else enumerate(value)
            pending += [(f"{name}[{key!r}]", held) for key, held in items]
