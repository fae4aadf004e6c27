"""Averages of the weights along a trajectory, evaluated in place of the latest ones."""

from collections.abc import Callable
from statistics import fmean
from typing import Any

import torch
from torch import Tensor

from oodbench.api import Network, State, Train
from oodbench.errors import UserError


class Average:
    """An exponential moving average, which starts as the plain mean so that it has no bias."""

    def __init__(self, net: Network, decay: float) -> None:
        self._live = {name: p for name, p in net.named_parameters() if p.requires_grad}
        self._decay = decay
        self.state: dict[str, Any] = {
            "mean": {name: p.detach().clone() for name, p in self._live.items()},
            "count": 0,
        }

    @torch.no_grad()
    def update(self) -> None:
        self.state["count"] += 1
        weight = max(1 - self._decay, 1 / self.state["count"])
        for name, mean in self.state["mean"].items():
            mean.lerp_(self._live[name], weight)

    def checkpoint(self, validation_loss: Callable[[], float | None]) -> State:
        """Return the averaged parameters."""
        return self.state["mean"]


class Swad(Average):
    """Average every step of the validation loss's valley (Cha et al., 2021)."""

    CONVERGE, OVERFIT = 3, 6

    def __init__(self, net: Network, tolerance: float) -> None:
        super().__init__(net, decay=1.0)
        self._tolerance = tolerance
        # An interval is (loss at its end, mean weights, how many intervals it stands for).
        # Those in "open" are not yet known to lie in the valley.
        self.state |= {"open": [], "valley": [], "threshold": None, "stopped": False}

    def checkpoint(self, validation_loss: Callable[[], float | None]) -> State:
        state = self.state
        if not state["stopped"]:
            if (loss := validation_loss()) is None:
                raise UserError('train.average = "swad" needs a validation set.')
            state["open"].append((loss, {k: v.clone() for k, v in state["mean"].items()}, 1))
            state["count"] = 0
            self._advance()
        if state["threshold"] is None:
            return state["open"][-1][1]
        return _merge(state["valley"] + state["open"])[1]

    def _advance(self) -> None:
        state = self.state
        if state["threshold"] is None:
            state["open"] = state["open"][-self.CONVERGE :]
            losses = [loss for loss, _, _ in state["open"]]
            if len(losses) < self.CONVERGE or losses[0] > min(losses):
                return
            state["threshold"] = self._tolerance * fmean(losses)
        below = [i for i, interval in enumerate(state["open"]) if interval[0] <= state["threshold"]]
        if below:
            state["valley"] = [_merge(state["valley"] + state["open"][: below[-1] + 1])]
            state["open"] = state["open"][below[-1] + 1 :]
        if len(state["open"]) >= self.OVERFIT:
            state["open"], state["stopped"] = [], True


def make_average(net: Network, train: Train) -> Average | None:
    if train.average == "none":
        return None
    return (
        Swad(net, train.swad_tolerance)
        if train.average == "swad"
        else Average(net, train.ema_decay)
    )


def _merge(intervals: list[tuple[float, State, int]]) -> tuple[float, State, int]:
    total = sum(count for _, _, count in intervals)

    def mean(name: str) -> Tensor:
        return torch.stack([weights[name] * (n / total) for _, weights, n in intervals]).sum(0)

    return intervals[-1][0], {name: mean(name) for name in intervals[0][1]}, total
