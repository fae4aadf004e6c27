"""Text as a dataset holds it, before a model has tokenised it."""

import hashlib
from collections.abc import Iterator
from functools import cached_property

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch
from numpy.typing import NDArray

from oodbench.data.inputs import Inputs
from oodbench.util.hashing import digest

_CHUNK = 1024  # texts


class Texts(Inputs):
    """Strings, in a list or in an Arrow array, which may be memory-mapped.

    A network that does not encode them gets a list of strings.
    """

    def __init__(
        self, values: list[str] | pa.Array | pa.ChunkedArray, fingerprint: str | None = None
    ) -> None:
        self.values = pa.array(values, pa.large_string()) if isinstance(values, list) else values
        self._fingerprint = fingerprint

    def __len__(self) -> int:
        return len(self.values)

    @cached_property
    def fingerprint(self) -> str:
        if self._fingerprint:
            return self._fingerprint
        content = hashlib.sha256()
        for chunk in self.chunks():
            content.update("".join(chunk).encode())
        lengths = np.asarray(pc.binary_length(self.values), np.int64)
        return digest(content.hexdigest(), lengths)

    def chunks(self) -> Iterator[list[str]]:
        """Yield every text in order, a few at a time."""
        for start in range(0, len(self), _CHUNK):
            yield self.values.slice(start, _CHUNK).to_pylist()

    def load(self, index: NDArray, rng: np.random.Generator | None) -> list[str]:
        # `take` would first join the chunks of a memory-mapped array, in memory.
        return [self.values[position].as_py() for position in index.tolist()]

    def finish(self, loaded: list[str], device: torch.device) -> list[str]:
        return loaded
