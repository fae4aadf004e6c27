"""Text as a dataset holds it, before a model has tokenised it."""

import hashlib
from collections.abc import Callable, Iterator
from functools import cached_property
from typing import TypeAlias

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch
from numpy.typing import NDArray

from oodbench.data.inputs import Inputs
from oodbench.util.hashing import digest

Text = str | tuple[str, str]
_Column: TypeAlias = list[str] | pa.Array | pa.ChunkedArray

_CHUNK = 1024  # texts


class Texts(Inputs):
    """Strings, in a list or in an Arrow array, which may be memory-mapped.

    With `second`, each row is a pair, such as a premise and a hypothesis. A network that does not
    encode them gets a list of strings, or of pairs. `values` may be a function that opens the
    array, for a file that can be replaced while it is in use.
    """

    def __init__(
        self,
        values: _Column | Callable[[], _Column],
        fingerprint: str | None = None,
        second: _Column | None = None,
    ) -> None:
        self._first = values if callable(values) else _as_arrow(values)
        self._second = [] if second is None else [_as_arrow(second)]
        self._fingerprint, self._length = fingerprint, len(self.values)
        if second is not None and len(second) != len(self):
            raise ValueError(f"There are {len(self)} first texts and {len(second)} second ones.")

    def __len__(self) -> int:
        return self._length

    @property
    def values(self) -> pa.Array | pa.ChunkedArray:
        return _as_arrow(self._first()) if callable(self._first) else self._first

    @property
    def paired(self) -> bool:
        return bool(self._second)

    @cached_property
    def fingerprint(self) -> str:
        if self._fingerprint:
            return self._fingerprint
        parts = []
        for column in (self.values, *self._second):
            content = hashlib.sha256()
            for chunk in _chunks(column):
                content.update("".join(chunk).encode())
            parts += [content.hexdigest(), np.asarray(pc.binary_length(column), np.int64)]
        return digest(*parts)

    def row_keys(self, index: NDArray) -> NDArray[np.uint64]:
        return self._keys[index]

    def chunks(self) -> Iterator[list[Text]]:
        """Yield every row in order, a few at a time."""
        return map(_rows, *map(_chunks, (self.values, *self._second)))

    def load(self, index: NDArray, rng: np.random.Generator | None) -> list[Text]:
        # `take` would first join the chunks of a memory-mapped array, in memory.
        columns, positions = (self.values, *self._second), index.tolist()
        return _rows(*([column[i].as_py() for i in positions] for column in columns))

    def finish(self, loaded: list[Text], device: torch.device) -> list[Text]:
        return loaded

    @cached_property
    def _keys(self) -> NDArray[np.uint64]:
        keys = bytearray()
        for chunk in self.chunks():
            for row in chunk:
                text = row if isinstance(row, str) else "\0".join(row)
                keys += hashlib.sha256(text.encode()).digest()[:8]
        return np.frombuffer(keys, np.uint64)


def _as_arrow(column: _Column) -> pa.Array | pa.ChunkedArray:
    return pa.array(column, pa.large_string()) if isinstance(column, list) else column


def _chunks(column: pa.Array | pa.ChunkedArray) -> Iterator[list[str]]:
    for start in range(0, len(column), _CHUNK):
        yield column.slice(start, _CHUNK).to_pylist()


def _rows(first: list[str], second: list[str] | None = None) -> list[Text]:
    return list(first if second is None else zip(first, second, strict=True))
