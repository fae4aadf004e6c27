"""Predictions for a user's new rows, written and scored a few at a time."""

import csv
import tempfile
from collections.abc import Iterable, Iterator
from typing import TextIO

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from oodbench.analysis.labels import count
from oodbench.api import Array, NewRows, Predicted, Rows, Task
from oodbench.data.progress import progress
from oodbench.export.portable import Predict
from oodbench.export.restoring import Restored
from oodbench.report.formats import csv_text
from oodbench.util.errors import UserError

_NUMBERS_AT_ONCE = 2**17
_KEPT_ROWS, _KEPT_NUMBERS = 100_000, 2**22
_SHOWN = ("balanced_accuracy", "macro_f1", "auroc", "ece", "mae")


class Tally:
    """The task's own metric over every row, and the others over a sample of bounded size."""

    def __init__(self, task: Task) -> None:
        self._task, self._rng = task, np.random.default_rng(0)
        self.rows = self._scored = self._not_finite = 0
        self._sum, self._has_targets = 0.0, False
        self._limit = min(_KEPT_ROWS, _KEPT_NUMBERS // task.outputs)
        self._sample: list[NDArray] = []
        """Outputs, targets, and random numbers of which the smallest stay."""

    def add(self, outputs: Tensor, targets: NDArray | None) -> None:
        finite = outputs.isfinite().all(1).numpy()
        self.rows += len(outputs)
        self._not_finite += int((~finite).sum())
        if targets is None:
            return
        known = targets >= 0 if self._task.classes else np.isfinite(targets)
        outputs, targets = outputs[finite & known], targets[finite & known]
        self._has_targets, self._scored = True, self._scored + len(targets)
        if len(targets):
            self._sum += float(self._predicted(outputs, targets).scores.sum())
            parts = [outputs.numpy(), targets, self._rng.random(len(targets))]
            if self._sample:
                parts = list(map(np.concatenate, zip(self._sample, parts, strict=True)))
            kept = np.argpartition(parts[2], min(self._limit, len(parts[2])) - 1)[: self._limit]
            self._sample = [part[kept] for part in parts]

    def lines(self) -> Iterator[str]:
        yield f"Predicted {count(self.rows, 'row')}."
        if self._not_finite:
            yield f"Left empty, as the output is not finite: {count(self._not_finite, 'row')}."
        if self._has_targets and (lacking := self.rows - self._not_finite - self._scored):
            yield f"Not scored, as the target is missing or unknown: {count(lacking, 'row')}."
        if not self._scored:
            return
        metrics = self._task.declared()
        own = metrics[self._task.metric]
        yield f"{own.name} {own.format(self._sum / self._scored)} on {count(self._scored, 'row')}"
        outputs, targets, _ = self._sample
        sample = self._predicted(torch.from_numpy(outputs), targets)
        rows = f" on a random {len(targets):,} of them" if len(targets) < self._scored else ""
        for metric in (metrics[name] for name in _SHOWN if name in metrics):
            if np.isfinite(value := metric.function(sample)):
                yield f"{metric.name} {metric.format(value)}{rows}"

    def _predicted(self, outputs: Tensor, targets: NDArray) -> Predicted:
        return Predicted(self._task, outputs, Rows.of(Array(outputs), targets))


def write_predictions(
    restored: Restored, predict: Predict, chunks: Iterable[NewRows], file: TextIO
) -> Tally:
    """Write a CSV with a line for each row, in the order that they come."""
    task, together = restored.task, bool(restored.net.context_rows)
    chunks = _joined(chunks) if together else chunks
    tally, writer = Tally(task), csv.writer(file, lineterminator="\n")
    classes = task.class_names or tuple(map(str, range(task.classes or 0)))
    shown = np.array([csv_text(name) for name in classes], object)
    step = max(256, _NUMBERS_AT_ONCE // task.outputs)
    with progress(None, "Predicting", " rows") as bar:
        for chunk in chunks:
            rows = Rows.of(chunk.inputs, np.zeros(len(chunk.inputs), int))
            whole = predict(rows) if together and len(rows) else None
            for part in (slice(start, start + step) for start in range(0, len(rows), step)):
                outputs = predict(rows[part]) if whole is None else whole[part]
                if not tally.rows:
                    first = "row" if chunk.names is None else "name"
                    writer.writerow([first, "prediction", *(f"probability_{c}" for c in classes)])
                numbers = range(tally.rows + 1, tally.rows + 1 + len(outputs))
                names = numbers if chunk.names is None else map(csv_text, chunk.names[part])
                writer.writerows(zip(names, *_cells(task, outputs, shown).tolist(), strict=True))
                tally.add(outputs, None if chunk.targets is None else chunk.targets[part])
                bar.update(len(outputs))
    if not tally.rows:
        raise UserError("There are no rows to predict.")
    return tally


def _joined(chunks: Iterable[NewRows]) -> Iterator[NewRows]:
    """Gather arrays on disk, so that a row's context is not its neighbours in a sorted file."""
    names: list[str] = []
    targets, values = [], None
    with tempfile.TemporaryFile() as file:
        for chunk in chunks:
            if type(chunk.inputs) is not Array:
                yield chunk
                continue
            values = chunk.inputs.values.numpy()
            file.write(values.tobytes())
            names += chunk.names or ()
            targets += [] if chunk.targets is None else [chunk.targets]
        if values is not None and file.tell():
            file.flush()
            inputs = Array(np.memmap(file, values.dtype, "c").reshape(-1, *values.shape[1:]))
            yield NewRows(names or None, inputs, np.concatenate(targets) if targets else None)


def _cells(task: Task, outputs: Tensor, classes: NDArray) -> NDArray:
    """Return [columns, rows] of text."""
    predictions = task.predict(outputs).numpy()
    if task.classes:
        probabilities = task.probabilities(outputs).numpy().T.astype(str).astype(object)
        cells = np.vstack([classes[predictions], probabilities])
    else:
        values = predictions.reshape(len(outputs), -1).astype(str).tolist()
        cells = np.array([list(map(" ".join, values))], object)
    cells[:, ~outputs.isfinite().all(1).numpy()] = ""
    return cells
