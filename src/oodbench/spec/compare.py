"""A spec's `[compare]` table: the question that a study is to answer."""

from collections.abc import Sequence
from typing import Annotated, Any, Self

from pydantic import Field

from oodbench.plugin.settings import Settings
from oodbench.spec.cells import Cell
from oodbench.util.errors import UserError, suggest

CONTENDERS = ("algorithm", "optimizer", "model")
"""The labels that a question can be about. Any setting with a grid can be too."""


class Compare(Settings):
    """The question, stated before any result exists."""

    between: Annotated[str, Field(min_length=1)] | None = None
    """`algorithm`, `optimizer`, `model`, or a key that has a grid. Default: what varies."""
    baseline: str | bool | int | float | None = None
    """The label or grid value that each other contender is set against. Default: every pair."""
    margin: Annotated[float, Field(ge=0)] | None = None
    """A smaller gap counts as none. It is in the score's units: 0.01 is a point of accuracy."""
    max_seeds: Annotated[int, Field(ge=2, le=1000)] | None = None
    """Add seeds, up to this many, until the question is decided."""

    def resolved(self, cells: Sequence[Cell], seeds: int) -> Self:
        """Check the question against a study's cells, and name its key and baseline as they do."""
        if self.max_seeds is not None and self.max_seeds < seeds:
            raise UserError(f"compare.max_seeds is {self.max_seeds}, and `seeds` has {seeds}.")
        contenders = _contenders(cells)
        between, baseline = self.between, self.baseline
        if between is not None:
            between = _key(between, contenders)
        if baseline is not None:
            found = [
                (key, value)
                for key, values in contenders.items()
                for value in values
                if value == baseline and key == (between or key)
            ]
            if not found:
                keys = [between] if between else contenders
                hint = suggest(str(baseline), (str(v) for key in keys for v in contenders[key]))
                raise UserError(f'compare.baseline: "{baseline}" is not a contender. {hint}')
            if len(found) > 1:
                either = " or ".join(f'"{key}"' for key, _ in found)
                raise UserError(f"compare.baseline is ambiguous. Set compare.between to {either}.")
            [(between, baseline)] = found
        return self.model_copy(update={"between": between, "baseline": baseline})


def _contenders(cells: Sequence[Cell]) -> dict[str, list[Any]]:
    """Return the values of each label and grid, of which a question needs two."""
    found: dict[str, dict[str, Any]] = {key: {} for key in CONTENDERS}
    for cell in cells:
        for key, value in ({key: cell.labels[key] for key in CONTENDERS} | cell.grid).items():
            found.setdefault(key, {})[repr(value)] = value
    return {key: list(values.values()) for key, values in found.items()}


def _key(between: str, contenders: dict[str, list[Any]]) -> str:
    """Expand a grid's short name: `batch_size` for `train.batch_size`."""
    keys = [between] if between in contenders else []
    keys = keys or [key for key in contenders if key.endswith(f".{between}")]
    if len(keys) != 1:
        raise UserError(
            f'compare.between cannot be "{between}": it takes a kind of entry, or a key that has '
            f"a grid. {suggest(between, keys or contenders)}"
        )
    return keys[0]
