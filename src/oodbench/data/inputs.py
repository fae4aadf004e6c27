"""Where a dataset's inputs live, and how a batch of them reaches the device."""

from abc import ABC, abstractmethod
from functools import cached_property
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from oodbench.util.hashing import digest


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

    def preload(self) -> None:  # noqa: B027
        """Do whatever once makes `load` faster. It is called only on inputs that a model reads."""

    def order(self, index: NDArray) -> NDArray:
        """Return the permutation of `index` in which evaluation is cheapest."""
        return np.arange(len(index))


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
        x = self._resident[device].index_select(0, loaded.to(device, non_blocking=True))
        return x / 255 if x.dtype == torch.uint8 else x.float() if x.is_floating_point() else x
