"""Measuring a checkpoint. Nothing else in a trial holds the test splits."""

import math
import sys
from collections.abc import Iterable
from dataclasses import replace
from statistics import fmean

import numpy as np
import torch
from torch import Tensor

from oodbench.api import Network, Rows, Score, Split
from oodbench.api.tasks import Metrics
from oodbench.data.sampling import ahead
from oodbench.engine.fast.placement import TunedFeatures, has_convolutions
from oodbench.engine.hardware import Hardware
from oodbench.engine.workload import Workload
from oodbench.util.hashing import derive_seed


class DivergedError(Exception):
    """The loss, or the network's output on training data, is no longer finite."""


class Evaluator:
    def __init__(self, workload: Workload, hardware: Hardware, sample: int, seed: int) -> None:
        self.task, self.hardware = workload.task, hardware
        order = np.random.default_rng(derive_seed(seed, "sample")).permutation(len(workload.train))
        self._splits = [
            Split("train", "train", workload.train[np.sort(order[:sample])]),
            *(split for split in workload.splits if split.role != "train" and len(split.rows)),
        ]
        self._small_rows = workload.row_size <= 4096
        self._largest_pass = sys.maxsize

    def measure(self, net: Network) -> Metrics:
        """Return every split's metrics."""
        metrics = self._measure(net, self._splits)
        # Only training data may decide a trial's status, as the search hears of that.
        if not math.isfinite(metrics["train"]["loss"]):
            raise DivergedError
        for split, values in self.task.derived(metrics, net).items():
            metrics.setdefault(split, {}).update(values)
        return metrics

    def scores(self, metrics: Metrics) -> dict[str, float | None]:
        """Return what the protocol makes of a checkpoint's metrics."""
        task = self.task
        return {
            "val_score": self._score(metrics, task.val, "val"),
            "id_score": self._score(metrics, task.id, "val"),
            "ood_score": self._score(metrics, task.ood, "test"),
            "train_score": self._score(metrics, Score(), "train"),
            "oracle_score": self._score(metrics, replace(task.ood, splits=None), "oracle"),
        }

    def validate(self, net: Network, metric: str | None = None) -> float | None:
        """Return the validation score, or the mean of another metric over the same splits."""
        score = replace(self.task.val, metric=metric or self.task.val.metric)
        splits = [split for split in self._splits if split.role == "val"]
        return self._score(self._measure(net, splits), score, "val")

    def outputs(self, net: Network, rows: Rows, head: bool = True) -> Tensor:
        """Return the network's outputs, or its features, on the CPU and in the rows' order."""
        was_training = net.training
        net.eval()
        while True:
            try:
                result = self._outputs(net, rows, head)
                break
            except torch.OutOfMemoryError:
                if (size := self._rows_per_pass(net)) == 1:
                    raise
                self._largest_pass = size // 2
        net.train(was_training)
        return result

    def _rows_per_pass(self, net: Network) -> int:
        """Large passes suit small rows, except that a CPU convolves fastest inside its cache."""
        gpu = self.hardware.is_gpu
        wide = self._small_rows and (gpu or not has_convolutions(net))
        return min((256 if wide else 32) * (8 if gpu else 1), self._largest_pass)

    @torch.no_grad()
    def _outputs(self, net: Network, rows: Rows, head: bool) -> Tensor:
        inputs, size = rows.inputs, self._rows_per_pass(net)
        order = inputs.order(rows.index)
        chunks = np.split(rows.index[order], range(size, len(order), size))
        loaded: Iterable[object] = (ahead if inputs.slow else map)(
            lambda index: inputs.load(index, None), chunks
        )
        features = TunedFeatures(net.features, self.hardware)
        # Filled in place: small results kept between large inputs would fragment the heap.
        for position, part in enumerate(loaded):
            values = features(inputs.finish(part, self.hardware.device))
            values = net.head(values) if head else values
            if position == 0:
                result = values.new_empty((len(order), *values.shape[1:]))
            result[position * size : (position + 1) * size] = values
        return result.cpu()[torch.from_numpy(np.argsort(order))]

    def _measure(self, net: Network, splits: list[Split]) -> Metrics:
        metrics = {}
        for split in splits:
            outputs = self.outputs(net, split.rows)
            loss = self.task.losses(outputs, torch.from_numpy(split.rows.targets)).mean().item()
            metrics[split.name] = {"loss": loss} | self.task.metrics(outputs, split.rows)
        return metrics

    def _score(self, metrics: Metrics, score: Score, role: str) -> float | None:
        names = score.splits or [split.name for split in self._splits if split.role == role]
        metric = score.metric or self.task.metric
        values = [metrics[name][metric] for name in names if metric in metrics.get(name, {})]
        return fmean(values) if values and all(map(math.isfinite, values)) else None
