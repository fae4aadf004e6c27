"""Examples as algorithms see them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from oodbench.data.inputs import Array, Inputs
from oodbench.util.errors import UserError


@dataclass(frozen=True, eq=False)
class Rows:
    """A selection of a dataset's examples. Selecting from it never copies the inputs."""

    inputs: Inputs
    index: NDArray
    """Each row's position in `inputs`."""
    targets: NDArray
    env: NDArray
    """Each row's environment, as an integer."""
    columns: Mapping[str, NDArray] = field(default_factory=dict)
    """Other facts about each row, such as the groups that metrics need."""

    @classmethod
    def of(cls, inputs: Any, targets: Any, env: Any = None, **columns: Any) -> Self:
        """Return all rows of `inputs`, which is an `Inputs`, an array or a tensor."""
        inputs = inputs if isinstance(inputs, Inputs) else Array(inputs)
        targets = np.asarray(targets)
        targets = targets.astype(np.float32 if targets.dtype.kind == "f" else np.int64)
        index = np.arange(len(inputs))
        rows = cls(inputs, index, targets, np.zeros_like(index))
        return rows.assign(env=rows.env if env is None else env, targets=targets, **columns)

    @classmethod
    def concat(cls, parts: Sequence[Self]) -> Self:
        """Join selections of the same inputs."""
        first = parts[0]
        if any(part.inputs is not first.inputs for part in parts):
            raise ValueError("Only selections of the same `Rows` can be joined.")
        return cls(
            first.inputs,
            np.concatenate([part.index for part in parts]),
            np.concatenate([part.targets for part in parts]),
            np.concatenate([part.env for part in parts]),
            {key: np.concatenate([part.columns[key] for part in parts]) for key in first.columns},
        )

    def __len__(self) -> int:
        return len(self.index)

    def __getitem__(self, selection: Any) -> Self:
        """Select by slice, mask or positions. A repeated position repeats the row."""
        pick = selection if isinstance(selection, slice) else np.asarray(selection)
        return replace(
            self,
            index=self.index[pick],
            targets=self.targets[pick],
            env=self.env[pick],
            columns={key: column[pick] for key, column in self.columns.items()},
        )

    def assign(self, **columns: Any) -> Self:
        """Return these rows with a new `env`, new `targets` or further columns."""
        arrays = {key: np.asarray(values) for key, values in columns.items()}
        for key, array in arrays.items():
            if len(array) != len(self):
                raise ValueError(f"{key} has {len(array)} values for {len(self)} rows.")
        try:
            env = arrays.pop("env", self.env).astype(np.int64)
        except ValueError:
            raise UserError("A row's `env` is its environment's number, not its name.") from None
        targets = arrays.pop("targets", self.targets)
        return replace(self, env=env, targets=targets, columns={**self.columns, **arrays})

    def pooled(self) -> Self:
        """Return these rows as one environment."""
        return replace(self, env=np.zeros_like(self.env))

    @property
    def env_count(self) -> int:
        return len(np.unique(self.env))
