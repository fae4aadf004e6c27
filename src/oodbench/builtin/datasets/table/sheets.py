"""The rows of one or more files, end to end. Each file keeps its own way of writing values."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Self

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from oodbench.api import UserError
from oodbench.api.tables import as_text, cell_error, find_column, is_missing

_SAMPLE = 10_000  # rows


@dataclass(frozen=True, eq=False)
class Sheets:
    paths: Sequence[Path]
    frames: Sequence[pd.DataFrame]
    _values: dict[str, pd.Series] = field(default_factory=dict, init=False)

    def __len__(self) -> int:
        return sum(map(len, self.frames))

    def __str__(self) -> str:
        return ", ".join(map(str, self.paths))

    def __getitem__(self, mask: NDArray) -> Self:
        parts = zip(self.frames, self.by_file(mask), strict=True)
        return replace(self, frames=[frame[part] for frame, part in parts])

    @property
    def columns(self) -> list[str]:
        """Those of the first file."""
        return list(self.frames[0].columns)

    @property
    def plain_columns(self) -> list[str]:
        """Those that every file has, and that hold neither lists, records nor bytes."""
        plain = []
        for name in self.columns:
            with suppress(UserError):
                if any(column.dtype == object for column, _ in self._parts(name)):
                    self.sample.text(name)
                plain.append(name)
        return plain

    @property
    def file(self) -> NDArray:
        """[rows]: positions in `paths`."""
        return np.repeat(np.arange(len(self.frames)), [len(frame) for frame in self.frames])

    @cached_property
    def sample(self) -> Self:
        """Enough rows to tell what a column holds."""
        if len(self) <= 2 * _SAMPLE:
            return self
        return self[np.random.default_rng(0).random(len(self)) < _SAMPLE / len(self)]

    def without(self, spellings: Sequence[str]) -> Self:
        """Return these rows, with every cell that is spelt so made empty."""
        if not spellings:
            return self
        numbers = pd.to_numeric(pd.Series(spellings), errors="coerce").dropna()
        texts = [*spellings, *(str(float(number)) for number in numbers)]

        def emptied(column: pd.Series) -> pd.Series:
            if pd.api.types.is_string_dtype(column):
                return column.mask(column.str.strip().isin(texts), "")
            return column.mask(column.isin(numbers)) if column.dtype.kind in "iuf" else column

        frames = [pd.concat([emptied(c) for _, c in f.items()], axis=1) for f in self.frames]
        return replace(self, frames=frames)

    def text(self, name: str, strip: bool = True) -> pd.Series:
        parts = [as_text(column, path) for column, path in self._parts(name)]
        cells = pd.concat(parts) if len(parts) > 1 else parts[0]
        cells = cells.reset_index(drop=True)
        return cells.str.strip() if strip else cells

    def values(self, name: str) -> pd.Series:
        """Return the cells of the `sample` that have a value."""
        if name not in self._values:
            cells = self.sample.text(name)
            self._values[name] = cells[~is_missing(cells)]
        return self._values[name]

    def read(self, name: str, parse: Callable[[pd.Series, Path], NDArray]) -> NDArray:
        return np.concatenate([parse(*part) for part in self._parts(name) if len(part[0])])

    def error(self, name: str, mask: NDArray | pd.Series, complaint: str) -> UserError:
        """Return an error that names the first of these cells."""
        pairs = zip(self._parts(name), self.by_file(np.asarray(mask, bool)), strict=True)
        return next(cell_error(path, c[part], complaint) for (c, path), part in pairs if part.any())

    def place(self, mask: NDArray) -> str:
        """Name the first of these rows."""
        parts = zip(self.paths, self.frames, self.by_file(mask), strict=True)
        return next(
            f"row {f.index[part][0]} of {path.name}" for path, f, part in parts if part.any()
        )

    def _parts(self, name: str) -> list[tuple[pd.Series, Path]]:
        parts = []
        for path, frame in zip(self.paths, self.frames, strict=True):
            if not (found := name if name in frame else find_column(frame.columns, name)):
                raise UserError(
                    f'{path} has no column "{name}", which {self.paths[0].name} has. '
                    "Add it to `ignore`."
                )
            parts.append((frame[found], path))
        return parts

    def by_file(self, values: NDArray) -> list[NDArray]:
        return np.split(values, np.cumsum([len(frame) for frame in self.frames])[:-1])
