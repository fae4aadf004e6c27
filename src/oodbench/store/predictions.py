"""A trial's predictions for its test rows, as its worker leaves them in its folder."""

import io
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Self

import numpy as np
from numpy.typing import NDArray

from oodbench.util.files import replacing

PREDICTIONS = "predictions.npz"


@dataclass(frozen=True, eq=False)
class Predictions:
    """Columns of the `predictions` table, each [rows] but the first two. NaN stands for NULL."""

    step: NDArray
    splits: NDArray
    """The test splits' names."""
    split: NDArray
    """Each row's position in `splits`."""
    row: NDArray
    target: NDArray
    prediction: NDArray
    confidence: NDArray
    score: NDArray
    entity: NDArray
    group: NDArray

    def write(self, folder: Path) -> None:
        with replacing(folder / PREDICTIONS) as draft, draft.open("wb") as file:
            np.savez(file, **vars(self))

    @classmethod
    def parse(cls, content: bytes) -> Self:
        with np.load(io.BytesIO(content)) as file:
            return cls(*(file[column.name] for column in fields(cls)))

    def rows(self) -> dict[str, NDArray]:
        """Return the table's columns, all but `trial_id`."""
        columns = {name: values for name, values in vars(self).items() if name != "splits"}
        return columns | {
            "step": np.full(len(self.row), self.step),
            "split": self.splits[self.split],
        }
