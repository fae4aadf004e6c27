"""Measuring a checkpoint. Nothing else in a trial holds the test splits."""

import math
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import groupby

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from oodbench.api import Metrics, Network, Predicted, Rows, Split
from oodbench.api.scoring import LOSS
from oodbench.data.sampling import ahead
from oodbench.engine.fast.known import is_known
from oodbench.engine.fast.placement import batch_norms, has_convolutions, place
from oodbench.engine.hardware import Hardware
from oodbench.engine.trainer.scoring import Outputs, Pool, Reading, Scoring
from oodbench.engine.workload import Workload
from oodbench.store.predictions import Predictions
from oodbench.store.records import Scores
from oodbench.util.hashing import derive_seed

_BLOCK_VALUES = 2**22


class DivergedError(Exception):
    """The loss, or the network's output on training data, is no longer finite."""


@dataclass(frozen=True, eq=False)
class Measurement:
    metrics: Metrics
    scores: Scores
    outputs: Outputs


class Evaluator:
    def __init__(self, workload: Workload, hardware: Hardware, sample: int, seed: int) -> None:
        self.task, self.hardware = workload.task, hardware
        order = np.random.default_rng(derive_seed(seed, "sample")).permutation(len(workload.train))
        self._sample = workload.train[np.sort(order[:sample])]
        self.scoring = Scoring(workload.task, workload.splits, seed)
        self._small_rows = workload.row_size <= 4096
        self._largest_pass = sys.maxsize

    def measure(self, net: Network) -> Measurement:
        with _evaluating(net):
            metrics = {"train": self._metrics(self._predicted(net, self._sample))}
            # Only training data may decide a trial's status, as the search hears of that.
            if not math.isfinite(metrics["train"]["loss"]):
                raise DivergedError
            outputs = self._of_splits(net, self.scoring.splits)
        metrics |= self._measure(self.scoring.pools.values(), outputs)
        for split, values in self.task.derived(metrics, net).items():
            metrics.setdefault(split, {}).update({k: float(v) for k, v in values.items()})
        return Measurement(metrics, self.scoring.scores(metrics, outputs), outputs)

    def validate(self, net: Network, metric: str | None = None) -> float | None:
        """Return the validation score, or the mean of another metric over the same splits."""
        val = self.scoring.val
        pools = [self.scoring.pools[name] for name in val.names if name in self.scoring.pools]
        with _evaluating(place(net, self.hardware)):
            outputs = self._of_splits(net, [split for pool in pools for split in pool.splits])
        if metric:
            val = Reading(self.task.metric_of(replace(self.task.val, metric=metric)), val.names)
        return val.of(self._measure(pools, outputs))

    def predictions(self, outputs: Outputs, step: int) -> Predictions:
        """Return what the store keeps of each test row."""
        splits = [split for split in self.scoring.splits if split.role == "test"]
        parts = []
        for position, split in enumerate(splits):
            rows, found = split.rows, outputs[split.name]
            parts.append(
                [
                    np.full(len(rows), position, np.int32),
                    rows.inputs.origin(rows.index),
                    rows.targets,
                    found.predictions,
                    found.confidence.astype(np.float32),
                    found.scores.astype(np.float64),
                    *(_numbers(rows, name) for name in ("entity", "group")),
                ]
            )
        columns = map(np.concatenate, zip(*parts or [[np.zeros(0, int)] * 8], strict=True))
        return Predictions(np.array(step), np.array([s.name for s in splits], str), *columns)

    def outputs(self, net: Network, rows: Rows, head: bool = True) -> Tensor:
        """Return the network's outputs, or its features, on the CPU and in the rows' order."""
        with _evaluating(place(net, self.hardware)):
            return self._predict(net, rows, head)

    def _of_splits(self, net: Network, splits: Sequence[Split]) -> Outputs:
        """Small splits of one role share their passes, as a table may have a thousand domains."""
        values = sum(len(split.rows) for split in splits) * self.task.outputs
        if not (self._small_rows and values <= _BLOCK_VALUES and self._is_by_row(net, splits)):
            return {split.name: self._predicted(net, split.rows) for split in splits}
        outputs: dict[str, Predicted] = {}
        for _, alike in groupby(splits, lambda split: (split.role, id(split.rows.inputs))):
            parts = {split.name: split.rows for split in alike}
            joined = Rows.concat([replace(rows, columns={}) for rows in parts.values()])
            found = Predicted(self.task, self._predict(net, joined), joined)
            outputs |= zip(parts, found.split(list(parts.values())), strict=True)
        return outputs

    def _is_by_row(self, net: Network, splits: Sequence[Split]) -> bool:
        """Tell whether a row's result is sure not to depend on the others in its pass."""
        adapts = net.context_rows or any(norm.running_mean is None for norm in batch_norms(net))
        return not adapts and is_known(net, self.task, *(split.rows.inputs for split in splits))

    def _predicted(self, net: Network, rows: Rows) -> Predicted:
        if self.task.reads_outputs or net.context_rows:
            return Predicted(self.task, self._predict(net, rows), rows)
        size = max(1, _BLOCK_VALUES // self.task.outputs)
        blocks = (rows[start : start + size] for start in range(0, len(rows), size))
        parts = (Predicted(self.task, self._predict(net, block), block) for block in blocks)
        return Predicted.join([part.condensed() for part in parts], rows)

    def _predict(self, net: Network, rows: Rows, head: bool = True) -> Tensor:
        while True:
            size = net.context_rows or self._rows_per_pass(net)
            try:
                return self._in_passes(net, rows, head, size)
            except torch.OutOfMemoryError:
                if size == 1 or net.context_rows:
                    raise
                self._largest_pass = size // 2

    def _rows_per_pass(self, net: Network) -> int:
        """Large passes suit small rows, except that a CPU convolves fastest inside its cache."""
        gpu = self.hardware.is_gpu
        wide = self._small_rows and (gpu or not has_convolutions(net))
        size = (2048 if wide else 256) if gpu else (1024 if wide else 32)
        return min(size, self._largest_pass)

    @torch.no_grad()
    def _in_passes(self, net: Network, rows: Rows, head: bool, size: int) -> Tensor:
        inputs = rows.inputs
        order = _shuffled(rows) if net.context_rows else inputs.order(rows.index)
        index = rows.index[order]
        chunks = (index[start : start + size] for start in range(0, max(1, len(index)), size))
        loaded: Iterable[object] = (ahead if inputs.slow else map)(
            lambda chunk: inputs.load(chunk, None), chunks
        )
        # Filled in place: small results kept between large inputs would fragment the heap.
        for position, part in enumerate(loaded):
            x = inputs.finish(part, self.hardware.device)
            values = net(x) if head else net.with_features(x)[0]
            if position == 0:
                result = values.new_empty((len(order), *values.shape[1:]))
            result[position * size : (position + 1) * size] = values
        if (order[1:] > order[:-1]).all():
            return result.cpu()
        return result.cpu()[torch.from_numpy(np.argsort(order))]

    def _measure(self, pools: Iterable[Pool], outputs: Outputs) -> Metrics:
        return {pool.name: self._metrics(pool.of(outputs)) for pool in pools}

    def _metrics(self, split: Predicted) -> dict[str, float]:
        with np.errstate(all="ignore"):  # outputs may overflow away from the training rows
            found = self.task.read(split)
        return {"loss": LOSS.function(split)} | {name: float(v) for name, v in found.items()}


@contextmanager
def _evaluating(net: nn.Module) -> Iterator[None]:
    modes = [(module, module.training) for module in net.modules()]
    net.eval()
    try:
        yield
    finally:
        for module, training in modes:
            module.training = training


def _shuffled(rows: Rows) -> NDArray:
    return np.argsort(rows.index, kind="stable")[np.random.default_rng(0).permutation(len(rows))]


def _numbers(rows: Rows, column: str) -> NDArray:
    values = rows.columns.get(column)
    usable = values is not None and values.ndim == 1 and values.dtype.kind in "iu"
    return np.asarray(values, np.float64) if usable else np.full(len(rows), np.nan)
