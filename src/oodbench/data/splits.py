"""The parts of a dataset, and what each is for."""

import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from oodbench.data.rows import Rows
from oodbench.util.errors import UserError

Role = Literal["train", "val", "test", "oracle", "extra", "unlabeled"]


@dataclass(frozen=True)
class Split:
    """A named part of a dataset.

    Algorithms get `train` rows, and the search a score of `val` rows. `test` gives the OOD
    score, and `extra` is only measured. When its `domain` is held out, a `train` split becomes
    `test`, and a `val` split becomes `oracle`. Only under `unlabeled = true` do algorithms get
    the inputs of `unlabeled` rows, which the `oracle` ones then join.
    """

    name: str
    role: Role
    rows: Rows
    domain: str | None = None
    published: int | None = None
    """The size that the benchmark states. Another size is shown and recorded."""


def domain_splits(
    rows: Rows,
    domains: Sequence[str],
    seed: int,
    holdout: float = 0.2,
    published: Sequence[int] | None = None,
) -> Iterator[Split]:
    """Split each domain into `in` and `out` parts, index for index as DomainBed does.

    `rows.env` holds each row's position in `domains`, and `published` each domain's whole size.
    """
    if (found := np.unique(rows.env).tolist()) != list(range(len(domains))):
        raise UserError(
            f"domain_splits needs each row's `env` to be its domain's position, 0 to "
            f"{len(domains) - 1}, and rows in every domain. The rows have env {found[:20]}."
        )
    members = np.split(np.argsort(rows.env, kind="stable"), np.cumsum(np.bincount(rows.env))[:-1])
    for position, domain in enumerate(domains):
        part = rows[members[position]]
        key = hashlib.md5(str((seed, position)).encode(), usedforsecurity=False).hexdigest()
        order = np.random.RandomState(int(key, 16) % 2**31).permutation(len(part))
        cut = int(len(part) * holdout)
        stated_in = stated_out = None
        if published:
            stated_out = int(published[position] * holdout)
            stated_in = published[position] - stated_out
        yield Split(f"{domain}/in", "train", part[order[cut:]], domain, stated_in)
        yield Split(f"{domain}/out", "val", part[order[:cut]], domain, stated_out)
