"""Environment inference: the split of the examples on which a reference model is least invariant.

Creager, Jacobsen and Zemel (2021). With g_i the gradient that IRM penalises and q_i the share of
example i in the first environment, it maximises ½[(Σ q·g / N)² + (Σ (1 − q)·g / N)²].
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from oodbench.api import Rows, Run

STAGE = "inference"
MARK = "shuffled"
"""A column whose name starts so marks the rows known to go against a shortcut."""


@dataclass(frozen=True, eq=False)
class Round:
    """One split of all training rows, and the reference model's results that gave it."""

    number: int
    minority: NDArray
    step: int
    """The reference's checkpoint."""
    outputs: Tensor
    slopes: Tensor
    kept: bool = False
    """Whether this round's own reference gave one side, so that the last split stands."""

    def repeated(self) -> Self:
        return replace(self, number=self.number + 1, kept=True)


def split_exactly(slopes: Tensor) -> NDArray:
    """Return the best split for [rows] slopes, as a mask.

    The two sums add up to a constant, so their squares are largest when they lie furthest apart:
    when one side has every positive slope.
    """
    return slopes.numpy() > 0


def split_by_adam(slopes: Tensor, start: Tensor, lr: float, steps: int) -> NDArray:
    """Return the mask q > ½ that Adam reaches on q = sigmoid(u), from u = `start`.

    `slopes` is [rows, coordinates], and the objective is averaged over the coordinates.
    """
    logits = start.clone()
    adam = torch.optim.Adam([logits], lr, maximize=True, fused=True)
    # With A and B the two sums, the gradient in q is g·(A − B) / N, and A − B = Σ (2q − 1)·g / N.
    scaled = (slopes / len(slopes)).T.contiguous()
    for _ in range(steps):
        shares = logits.sigmoid()
        rest = 1 - shares
        apart = scaled @ (shares - rest) / len(scaled)
        logits.grad = (apart @ scaled).mul_(shares).mul_(rest)
        adam.step()
    return logits.numpy() > 0


def is_two_sided(side: NDArray) -> bool:
    return bool(0 < np.count_nonzero(side) < len(side))


def smaller_side(side: NDArray) -> NDArray:
    """Return the mask of the minority. Of equal sides, that is the one already marked."""
    return side if 2 * np.count_nonzero(side) <= len(side) else ~side


def record(run: Run, data: Rows, now: Round, before: Round) -> None:
    """Add a round to the study's `metrics`, as stage "inference" with the round as its step."""
    sides = {
        "majority": ~now.minority,
        "minority": now.minority,
        "previous-minority": before.minority,
    }
    values = {name: {"size": float(side.sum())} for name, side in sides.items()}
    values["reference"] = {"one_sided": float(now.kept)}
    if not now.kept:
        values["reference"]["step"] = now.step
        scores = run.task.scores(now.outputs, data)
        for name, side in sides.items():
            values[name][run.task.metric] = scores[side].mean()
    for name, marked in _marks(data).items():
        if marked.any():
            suffix = name.removeprefix(MARK)
            values["minority"][f"recall{suffix}"] = now.minority[marked].mean()
            values["minority"][f"precision{suffix}"] = marked[now.minority].mean()
    for name, measured in values.items():
        run.record(STAGE, name, measured, now.number)


def export(run: Run, data: Rows, rounds: Sequence[Round], used: Round) -> None:
    """Save each training row's side, as `environments.parquet` in the trial's folder."""
    run.record(STAGE, "result", {"round": used.number}, used.number)
    columns = {
        "position": data.inputs.origin(data.index),
        **{key: column for key, column in data.columns.items() if key == "name"},
        "target": data.targets,
        "minority": used.minority,
        "rounds_in_minority": np.sum([one.minority for one in rounds], axis=0),
        "prediction": run.task.predict(used.outputs).numpy(),
        "slope": used.slopes.numpy(),
        **_marks(data),
    }
    order = np.argsort(data.index, kind="stable")
    run.save("environments", {key: column[order] for key, column in columns.items()})


def _marks(data: Rows) -> dict[str, NDArray]:
    return {
        name: column.astype(bool)
        for name, column in data.columns.items()
        if name.startswith(MARK) and column.dtype.kind in "biu"
    }
