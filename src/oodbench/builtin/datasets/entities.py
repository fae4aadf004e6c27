"""Splits that keep each entity, such as a patient or a user, on one side."""

from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from oodbench.api import Rows, Split


def entity_splits(
    rows: Rows, domains: Sequence[str], seed: int, holdout: float, entity: NDArray | None = None
) -> Iterator[Split]:
    """Split each domain into `in` and `out` parts as `domain_splits` does, but by whole entities.

    `entity` is [rows], and defaults to the column of that name.
    """
    out = holdout_mask(
        rows.columns["entity"] if entity is None else entity, rows.env, seed, holdout
    )
    ends = np.bincount(rows.env, minlength=len(domains)).cumsum()
    parts = np.split(np.argsort(rows.env, kind="stable"), ends[:-1])
    for domain, part in zip(domains, parts, strict=True):
        yield Split(f"{domain}/in", "train", rows[part[~out[part]]], domain)
        yield Split(f"{domain}/out", "val", rows[part[out[part]]], domain)


def holdout_mask(entity: NDArray, domain: NDArray, seed: int, share: float) -> NDArray:
    """Return [rows]: a seeded choice of whole entities, with about `share` of each domain's rows.

    An entity counts towards the domain of its first row. A domain with two or more entities
    gives at least one, and never all.
    """
    _, first, codes, sizes = np.unique(entity, True, True, True)
    order = np.lexsort((np.random.default_rng(seed).random(len(first)), domain[first]))
    home, sizes = domain[first][order], sizes[order]
    opens, closes = np.diff(home, prepend=-1) != 0, np.diff(home, append=-1) != 0
    before = sizes.cumsum() - sizes
    before -= np.maximum.accumulate(before * opens)
    within = before + sizes / 2 <= share * np.bincount(home, sizes)[home]
    return ((within | opens) & ~closes)[np.argsort(order)][codes]
