"""Counting rows that repeat other rows, beyond what chance explains."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd
import torch
from numpy.typing import NDArray

from oodbench.data.inputs import Inputs
from oodbench.data.rows import Rows
from oodbench.util.hashing import derive_seed

Keys = NDArray[np.uint64]

_KEPT = 8  # inputs; some datasets make new ones for each seed
_FEW_ROWS, _FEW_SHARE = 5, 0.05
_UNSEEN_PAIRS = 3  # the rule of three: no event in n draws leaves a rate of up to 3 / n


class RowKeys:
    """The hashes of rows' inputs. Each input is hashed once, however many splits select it."""

    def __init__(self) -> None:
        self._by_content: dict[str, Keys] = {}

    def of(self, parts: Sequence[Rows]) -> list[Keys]:
        inputs = {id(rows.inputs): rows.inputs for rows in parts}
        keys = {identity: self._all(one) for identity, one in inputs.items()}
        return [keys[id(rows.inputs)][rows.index] for rows in parts]

    def _all(self, inputs: Inputs) -> Keys:
        if (content := inputs.fingerprint) not in self._by_content:
            if len(self._by_content) == _KEPT:
                del self._by_content[next(iter(self._by_content))]
            self._by_content[content] = _hashed(inputs)
        return self._by_content[content]


@dataclass(frozen=True)
class Repeats:
    """Of `rows` rows, `count` have an input that was seen, and `unexplained` not by chance."""

    rows: int
    count: int
    unexplained: float

    @property
    def are_many(self) -> bool:
        return self.unexplained > max(_FEW_ROWS, _FEW_SHARE * self.rows)


def repeats(seen: Sequence[Keys], scored: Sequence[Keys]) -> Repeats:
    """Compare the rows of some splits with those of others.

    Discrete inputs repeat by chance, but then they also do so within each side.
    """
    earlier, later = np.concatenate(seen), np.concatenate(scored)
    twins = earlier[pd.Index(earlier).isin(later)]
    rows, count = len(later), int(pd.Index(later).isin(twins).sum())
    if not count:
        return Repeats(rows, 0, 0)
    # The share of rows with a twin is the chance that one more row has one (Good, 1953).
    chance = max(pd.Index(keys).duplicated(keep=False).mean() for keys in (earlier, later))
    if chance:
        # Splits that copy each other have twins too, so pairs within one split also set a limit:
        # two distributions p and q collide at the rate Σpq, which is at most √(Σp² · Σq²).
        chance = min(chance, len(earlier) * math.sqrt(_collisions(seen) * _collisions(scored)))
    noise = 3 * math.sqrt(rows * chance * (1 - chance))
    shifted = chance + min(chance, (1 - chance) / 2)
    return Repeats(rows, count, max(0, count - rows * shifted - noise))


def _collisions(splits: Sequence[Keys]) -> float:
    """Return an upper estimate of the chance that two rows of one split have the same input."""
    sizes = np.array([len(keys) for keys in splits])
    salts = np.repeat(np.arange(len(splits), dtype=np.uint64), sizes)
    counts = np.bincount(pd.factorize(np.concatenate(splits) ^ (salts << 40))[0])
    return (_pairs(counts) + _UNSEEN_PAIRS) / max(_pairs(sizes), 1)


def _pairs(counts: NDArray) -> float:
    return float(counts @ (counts - 1.0)) / 2


def _hashed(inputs: Inputs) -> Keys:
    index = np.arange(len(inputs))
    is_generic = type(inputs).row_keys is Inputs.row_keys
    if len(index) and not (is_generic and not torch.is_tensor(inputs.read(index[:1]))):
        return inputs.row_keys(index)
    # Inputs of a plugin's own type are known only by their positions.
    return np.random.default_rng(derive_seed(0, inputs.fingerprint)).bit_generator.random_raw(
        len(index)
    )
