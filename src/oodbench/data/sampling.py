"""Drawing batches. A batch is a function of the seed and the step, so resuming needs no state."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from typing import Any, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray

from oodbench.data.batch import Batch
from oodbench.data.rows import Rows
from oodbench.plugin.protocol import Train

T = TypeVar("T")
U = TypeVar("U")


class Sampler:
    """Chooses each step's rows: all of them, equally from environments, or by shuffled epochs."""

    def __init__(self, rows: Rows, train: Train, balanced: bool, seed: int) -> None:
        self.rows, self.train, self.balanced, self.seed = rows, train, balanced, seed
        _, self._env, self._sizes = np.unique(rows.env, return_inverse=True, return_counts=True)
        self._by_env = np.argsort(self._env, kind="stable")
        self._starts = np.cumsum(self._sizes) - self._sizes
        self._epoch: tuple[int, NDArray] = (-1, self._by_env)

    def batches(self, steps: range, device: torch.device) -> Iterator[Batch]:
        inputs = self.rows.inputs
        if self.train.batch_size == "full" and not inputs.augments:
            whole = self._finish(self._load(0), device)
            return (replace(whole, step=step) for step in steps)
        loaded = ahead(self._load, steps) if inputs.slow else map(self._load, steps)
        return (self._finish(parts, device) for parts in loaded)

    def draw(self, step: int) -> NDArray:
        """Return the positions, in `rows`, of one step's batch."""
        size = self.train.batch_size
        if size == "full":
            return np.arange(len(self.rows))
        return self._draw_balanced(step, size) if self.balanced else self._draw_epoch(step, size)

    def _draw_balanced(self, step: int, size: int) -> NDArray:
        rng = np.random.default_rng([self.seed, 0, step])
        # Two rows an environment are the fewest that give a covariance or IRM's two halves.
        available = len(self._sizes)
        count = min(self.train.envs_per_batch or available, available, max(1, size // 2))
        chosen = np.arange(count)
        if count < available or size % count:
            chosen = rng.choice(available, count, replace=False)
        envs = np.repeat(chosen, size // count + (np.arange(count) < size % count))
        return self._by_env[self._starts[envs] + rng.integers(self._sizes[envs])]

    def _draw_epoch(self, step: int, size: int) -> NDArray:
        epoch, offset = divmod(step, self.train.steps_per_epoch(len(self.rows)))
        known, order = self._epoch
        if known != epoch:
            order = np.random.default_rng([self.seed, 1, epoch]).permutation(len(self.rows))
            self._epoch = (epoch, order)
        # An epoch's last batch is filled from its start, so that every batch has one shape.
        size = min(size, len(order))
        return order.take(np.arange(offset * size, (offset + 1) * size), mode="wrap")

    def _load(self, step: int) -> tuple[int, NDArray, Any]:
        picked, inputs = self.draw(step), self.rows.inputs
        rng = np.random.default_rng([self.seed, 2, step]) if inputs.augments else None
        return step, picked, inputs.load(self.rows.index[picked], rng)

    def _finish(self, parts: tuple[int, NDArray, Any], device: torch.device) -> Batch:
        step, picked, loaded = parts
        present, local = np.unique(self._env[picked], return_inverse=True)
        y, env, env_ids = (
            torch.from_numpy(array).to(device, non_blocking=True)
            for array in (self.rows.targets[picked], local, present)
        )
        return Batch(self.rows.inputs.finish(loaded, device), y, env, env_ids, step)


def ahead(function: Callable[[T], U], items: Iterable[T], depth: int = 2) -> Iterator[U]:
    """Map in order, keeping `depth` results under way on other threads."""
    pending: deque[Future[U]] = deque()
    with ThreadPoolExecutor(depth) as threads:
        for item in items:
            pending.append(threads.submit(function, item))
            if len(pending) > depth:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
