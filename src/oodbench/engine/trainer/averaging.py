"""Averages of the weights along a trajectory, evaluated in place of the latest ones."""

import math
from collections.abc import Callable
from statistics import fmean
from typing import Any

import torch

from oodbench.api import Network, State, Train

Interval = tuple[float, State, int]
"""The validation loss at its end, its mean weights, and its length in steps."""


class Average:
    """An exponential moving average, normalised so that it owes nothing to its starting value."""

    def __init__(self, net: Network, decay: float, start: int = -1) -> None:
        # A tied parameter is kept under each name, or loading its other name would undo the mean.
        named = net.named_parameters(remove_duplicate=False)
        self._live = {name: p for name, p in named if p.requires_grad}
        self._decay, self._start = decay, start
        self.state: dict[str, Any] = {
            "mean": {name: p.detach().clone() for name, p in self._live.items()},
            "mass": 0.0,
        }

    @torch.no_grad()
    def update(self, step: int = 0) -> None:
        mass = self.state["mass"] = self._decay * self.state["mass"] * (step > self._start) + 1
        torch._foreach_lerp_(list(self.state["mean"].values()), list(self._live.values()), 1 / mass)

    def checkpoint(self, validation_loss: Callable[[], float | None]) -> State:
        """Return the averaged parameters."""
        return self.state["mean"]


class Swad(Average):
    """Average every step of the validation loss's valley (Cha et al., 2021)."""

    CONVERGE, OVERFIT = 3, 6

    def __init__(self, net: Network, tolerance: float) -> None:
        super().__init__(net, decay=1.0)
        self._tolerance = tolerance
        # Intervals in "open" are not yet known to lie in the valley.
        self.state |= {"open": [], "valley": [], "threshold": None, "stopped": False}

    def checkpoint(self, validation_loss: Callable[[], float | None]) -> State:
        state = self.state
        if not state["stopped"]:
            loss = validation_loss()  # None if it is not finite
            mean = {name: value.clone() for name, value in state["mean"].items()}
            state["open"].append((math.inf if loss is None else loss, mean, int(state["mass"])))
            state["mass"] = 0.0
            self._advance()
        if state["threshold"] is None:
            return state["open"][-1][1]
        return _merge(state["valley"] + state["open"])[1]

    def _advance(self) -> None:
        state = self.state
        if state["threshold"] is None:
            state["open"] = state["open"][-self.CONVERGE :]
            losses = [loss for loss, _, _ in state["open"]]
            if len(losses) < self.CONVERGE or losses[0] > min(losses) or math.inf in losses:
                return
            state["threshold"] = max(self._tolerance * fmean(losses), losses[0])
        below = [i for i, interval in enumerate(state["open"]) if interval[0] <= state["threshold"]]
        if below:
            state["valley"] = [_merge(state["valley"] + state["open"][: below[-1] + 1])]
            state["open"] = state["open"][below[-1] + 1 :]
        if len(state["open"]) >= self.OVERFIT:
            state["open"], state["stopped"] = [], True


def make_average(net: Network, train: Train, mean_from: int | None = None) -> Average | None:
    if train.average == "swad":
        return Swad(net, train.swad_tolerance)
    if train.average == "ema":
        return Average(net, train.ema_decay)
    return None if mean_from is None else Average(net, 1.0, mean_from)


def _merge(intervals: list[Interval]) -> Interval:
    total = sum(steps for _, _, steps in intervals)
    mean = {name: torch.zeros_like(value) for name, value in intervals[0][1].items()}
    for _, weights, steps in intervals:
        torch._foreach_add_(list(mean.values()), list(weights.values()), alpha=steps / total)
    return intervals[-1][0], mean, total
