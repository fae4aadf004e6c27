"""Where a dataset's inputs live, and how a batch of them reaches the device."""

import hashlib
import math
from abc import ABC, abstractmethod
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from oodbench.util.errors import UserError
from oodbench.util.hashing import digest

if TYPE_CHECKING:
    from oodbench.data.rows import Rows


class Inputs(ABC):
    """The inputs of a whole dataset, by position.

    A batch takes two calls: `load` on the host, then `finish` on the device.
    """

    augments: bool = False
    """Whether training batches are random functions of their rows."""
    slow: bool = False
    """Whether `load` is worth running ahead of the step, on other threads."""

    @abstractmethod
    def __len__(self) -> int: ...

    @property
    @abstractmethod
    def fingerprint(self) -> str:
        """Identifies the content: it changes with any input, and not with where files are."""

    @abstractmethod
    def load(self, index: NDArray, rng: np.random.Generator | None) -> Any:
        """Fetch rows, in order. Training passes `rng`, the only source of augmentation's draws."""

    @abstractmethod
    def finish(self, loaded: Any, device: torch.device) -> Any:
        """Return what the network takes: a tensor, or anything with a length and slices."""

    def read(self, index: NDArray, rng: np.random.Generator | None = None) -> Any:
        """Return some rows as the network takes them, on the CPU."""
        return self.finish(self.load(index, rng), torch.device("cpu"))

    def compute_on(self, device: torch.device) -> None:  # noqa: B027
        """Say, before `preload`, which device any heavy preparation may use."""

    def preload(self) -> None:  # noqa: B027
        """Do whatever once makes `load` faster. Only workers call it, on what a model reads."""

    def order(self, index: NDArray) -> NDArray:
        """Return the permutation of `index` in which evaluation is cheapest."""
        return np.arange(len(index))

    @property
    def row_size(self) -> float:
        """The numbers in one row as the network takes it. Text has no limit."""
        row = self.read(np.zeros(1, int))
        return row.numel() if torch.is_tensor(row) and row.is_floating_point() else math.inf

    def row_keys(self, index: NDArray) -> NDArray[np.uint64]:
        """Return a hash of each row's content, which rows with the same input share."""
        chunks = np.array_split(index, 1 + len(index) // 256)
        # Adding 0 makes -0.0 the same as 0.0.
        rows = (row for chunk in chunks for row in self.read(chunk).numpy() + 0)
        hashes = (hashlib.blake2b(row.tobytes(), digest_size=8).digest() for row in rows)
        return np.frombuffer(b"".join(hashes), np.uint64)

    def with_augmentation(self, name: str) -> "Inputs":
        """Return these inputs under a `train.augment` other than "auto"."""
        if name != "none" or self.augments:
            raise UserError(
                f'train.augment = "{name}" needs images, and a model that is not frozen.'
            )
        return self

    def fitted(self, train: "Rows") -> "Inputs":
        """Return these inputs on a scale that the training rows alone decide."""
        return self

    def legend(self) -> dict[str, Any]:
        """Return what an exported model's user must do to inputs."""
        return {}

    def stand_in(self) -> "Inputs":
        """Return inputs that are as slow to train on, if these would first have to be computed."""
        return self

    def origin(self, index: NDArray) -> NDArray:
        """Return the rows' positions in the whole dataset."""
        return index


class Subset(Inputs):
    """Some rows of other inputs, numbered from 0. An algorithm gets no more than this."""

    def __init__(self, whole: Inputs, index: NDArray, augment: str = "auto") -> None:
        self._original, self._index = whole, index
        self._whole = whole if augment == "auto" else whole.with_augmentation(augment)
        self.augments, self.slow = self._whole.augments, self._whole.slow

    def __len__(self) -> int:
        return len(self._index)

    @cached_property
    def fingerprint(self) -> str:
        return digest(self._whole.fingerprint, self._index)

    def load(self, index: NDArray, rng: np.random.Generator | None) -> Any:
        return self._whole.load(self._index[index], rng)

    def finish(self, loaded: Any, device: torch.device) -> Any:
        return self._whole.finish(loaded, device)

    def order(self, index: NDArray) -> NDArray:
        return self._whole.order(self._index[index])

    @property
    def row_size(self) -> float:
        return self._whole.row_size

    def with_augmentation(self, name: str) -> "Subset":
        return Subset(self._original, self._index, name)

    def origin(self, index: NDArray) -> NDArray:
        return self._whole.origin(self._index[index])


class Array(Inputs):
    """Inputs that fit in memory. They move to the device once; bytes become floats in [0, 1].

    Give a `fingerprint` for floats that you computed, as their last bits differ between machines.
    """

    def __init__(self, values: Tensor | NDArray, fingerprint: str | None = None) -> None:
        self.values = torch.as_tensor(values)
        self._fingerprint = fingerprint
        self._resident = {self.values.device: self.values}

    def __len__(self) -> int:
        return len(self.values)

    @cached_property
    def fingerprint(self) -> str:
        return self._fingerprint or digest(self.values.numpy())

    def load(self, index: NDArray, rng: np.random.Generator | None) -> Tensor:
        return torch.from_numpy(index)

    def finish(self, loaded: Tensor, device: torch.device) -> Tensor:
        if device not in self._resident:
            self._resident[device] = self.values.to(device)
        x = self._resident[device].index_select(0, send(loaded, device))
        return x / 255 if x.dtype == torch.uint8 else x.float() if x.is_floating_point() else x


def send(values: Tensor | NDArray, device: torch.device) -> Tensor:
    """Move values to the device with no wait for it, which takes page-locked memory."""
    tensor = torch.from_numpy(values) if isinstance(values, np.ndarray) else values
    if device.type == "cpu":
        return tensor
    return tensor.pin_memory().to(device, non_blocking=True)
