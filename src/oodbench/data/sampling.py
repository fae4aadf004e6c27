"""Drawing batches. A batch is a function of the seed and the step, so resuming needs no state."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from oodbench.data.batch import Batch
from oodbench.data.inputs import send
from oodbench.data.rows import Rows
from oodbench.plugin.protocol import Train

T = TypeVar("T")
U = TypeVar("U")

_BALANCED, _EPOCH, _AUGMENT, _UNLABELED = range(4)  # streams of random numbers
_REMEMBERED_ROWS, _REMEMBERED_STEPS = 256, 2**14


@dataclass(frozen=True)
class Needs:
    """What an objective asks of its batches, beyond the `train` settings."""

    min_envs: int = 1
    views: int = 1
    unlabeled: Rows | None = None


@dataclass(frozen=True)
class _Loaded:
    step: int
    picked: NDArray
    views: list[Any]
    unlabeled: Any


@dataclass(frozen=True)
class _Layout:
    """Which rows of a batch are of which environment. Most steps have the last one's."""

    key: bytes
    known: dict[str, Tensor]
    env_ids: Tensor
    spans: tuple[slice, ...]


class Sampler:
    """Chooses each step's rows: all of them, equally from environments, or by shuffled epochs."""

    def __init__(
        self, rows: Rows, train: Train, balanced: bool, seed: int, needs: Needs | None = None
    ) -> None:
        self.rows, self.train, self.balanced, self.seed = rows, train, balanced, seed
        self._needs = needs or Needs()
        _, self._env, self._sizes = np.unique(rows.env, return_inverse=True, return_counts=True)
        self._by_env = np.argsort(self._env, kind="stable")
        self._sizes_key = self._sizes.astype(np.int64).tobytes()
        self._epoch: tuple[int, NDArray] = (-1, self._by_env)
        self._layout: _Layout | None = None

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
            return self._by_env if self.balanced else np.arange(len(self.rows))
        return self._draw_balanced(step, size) if self.balanced else self._draw_epoch(step, size)

    def _draw_balanced(self, step: int, size: int) -> NDArray:
        # Two rows an environment are the fewest that give a covariance or IRM's two halves.
        available = len(self._sizes)
        count = min(self.train.envs_per_batch or available, max(1, size // 2))
        count = min(max(count, self._needs.min_envs), available)
        draw = _remembered_draw if size <= _REMEMBERED_ROWS else _balanced_draw
        return self._by_env[draw(self.seed, step, size, count, self._sizes_key)]

    def _draw_epoch(self, step: int, size: int) -> NDArray:
        epoch, offset = divmod(step, self.train.steps_per_epoch(len(self.rows)))
        known, order = self._epoch
        if known != epoch:
            order = np.random.default_rng([self.seed, _EPOCH, epoch]).permutation(len(self.rows))
            self._epoch = (epoch, order)
        # An epoch's last batch is filled from its start, so that every batch has one shape.
        size = min(size, len(order))
        return order.take(np.arange(offset * size, (offset + 1) * size), mode="wrap")

    def _load(self, step: int) -> _Loaded:
        picked, inputs = self.draw(step), self.rows.inputs
        rng = np.random.default_rng([self.seed, _AUGMENT, step]) if inputs.augments else None
        views = [inputs.load(self.rows.index[picked], rng) for _ in range(self._needs.views)]
        if (target := self._needs.unlabeled) is None:
            return _Loaded(step, picked, views, None)
        index = target.index
        if self.train.batch_size != "full":
            size = max(2, len(picked) // len(np.unique(self._env[picked])))
            index = np.random.default_rng([self.seed, _UNLABELED, step]).choice(index, size)
        return _Loaded(step, picked, views, target.inputs.load(index, rng))

    def _finish(self, loaded: _Loaded, device: torch.device) -> Batch:
        x, *others = (self.rows.inputs.finish(view, device) for view in loaded.views)
        layout, target = self._lay_out(self._env[loaded.picked], device), self._needs.unlabeled
        return Batch(
            x,
            send(self.rows.targets[loaded.picked], device),
            layout.known["env"],
            layout.env_ids,
            loaded.step,
            tuple(others),
            None if target is None else target.inputs.finish(loaded.unlabeled, device),
            layout.spans,
            (self.rows, loaded.picked),
            layout.known,
        )

    def _lay_out(self, env: NDArray, device: torch.device) -> _Layout:
        if self._layout is None or self._layout.key != env.tobytes():
            present, first, local, sizes = np.unique(env, True, True, True)
            spans = map(slice, first.tolist(), (first + sizes).tolist()) if self.balanced else ()
            on_device = {"env": send(local, device)}, send(present, device)
            self._layout = _Layout(env.tobytes(), *on_device, tuple(spans))
        return self._layout


def _balanced_draw(seed: int, step: int, size: int, count: int, env_sizes: bytes) -> NDArray:
    """Return positions among rows in order of environment, equally from `count` of those."""
    rng, sizes = np.random.default_rng([seed, _BALANCED, step]), np.frombuffer(env_sizes, np.int64)
    chosen = np.arange(count)
    if count < len(sizes) or size % count:
        chosen = rng.choice(len(sizes), count, replace=False)
    envs = np.repeat(chosen, size // count + (np.arange(count) < size % count))
    return (np.cumsum(sizes) - sizes)[envs] + rng.integers(sizes[envs])


# All trials of a seed draw the same batches, and a draw takes a tenth of a small model's step.
_remembered_draw = lru_cache(_REMEMBERED_STEPS)(_balanced_draw)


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
