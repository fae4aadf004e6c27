"""Watching a trial's steps, each from the drawing of its batch to the drawing of the next."""

import copy
import warnings
from collections import Counter
from contextlib import contextmanager
from dataclasses import dataclass
from unittest import mock

import torch
from device.simulated import Counts

from oodbench.data.sampling import Sampler


@dataclass(frozen=True)
class Step:
    counts: Counts
    """A real GPU tells only of its waits."""
    waited_at: list[str]


@contextmanager
def metered(device):
    """Yield a list that receives every step but a stage's first and last, which are checkpoints."""
    steps = []

    def batches(sampler, numbers, *args, **kwargs):
        drawn = draw(sampler, numbers, *args, **kwargs)
        for number in numbers:
            inner = number not in (numbers[0], numbers[-1])
            with _cost(device, steps if inner else []):
                yield next(drawn)

    draw = Sampler.batches
    with mock.patch.object(Sampler, "batches", batches):
        yield steps


@contextmanager
def _cost(device, steps):
    if device:
        counts, waited_at = copy.copy(device.counts), Counter(device.waited_at)
        yield
        steps.append(Step(device.counts - counts, list(device.waited_at - waited_at)))
        return
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            yield
        finally:
            torch.cuda.set_sync_debug_mode("default")
    places = [f"{w.filename}:{w.lineno}" for w in caught if "a synchronizing" in str(w.message)]
    steps.append(Step(Counts(waits=len(places)), places))


def assert_within(steps, operators, uploads):
    """Hold each step to a budget, in which there is never a wait."""
    assert steps, "no step was taken between two checkpoints"
    places = sorted({place for step in steps for place in step.waited_at})
    assert not places, "\n".join(["a step waits for the device at", *places])
    for name, budget in (("operators", operators), ("uploads", uploads)):
        most = max(getattr(step.counts, name) for step in steps)
        assert most <= budget, f"a step has {most} {name}, and a budget of {budget}"


@contextmanager
def before_step(number, action):
    """Call `action` whenever a stage is about to take the step of this number."""

    def batches(*args, **kwargs):
        for batch in draw(*args, **kwargs):
            if batch.step == number:
                action()
            yield batch

    draw = Sampler.batches
    with mock.patch.object(Sampler, "batches", batches):
        yield
