"""Tasks that are scored by their worst group.

A dataset names its groups in the task, and gives its rows a column `group` of positions among
those names. Where groups overlap it gives a mask for each instead, under the group's name. Methods
that train or refit by group read `Rows.env`, which is the dataset's to set.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from oodbench.api import (
    Classification,
    Predicted,
    Rows,
    Score,
    Split,
    Task,
    group_means,
    group_sizes,
)

WORST_GROUP = Score("worst_group_accuracy")

_LISTED_UP_TO = 64  # groups; more would fill the store with a metric each at every checkpoint


@dataclass(frozen=True, kw_only=True)
class Grouped(Task):
    """Adds `worst_group_<metric>`, `<metric>/<group>` and the count `empty_groups` to a task."""

    groups: tuple[str, ...]

    def measure(self, split: Predicted) -> dict[str, float]:
        metrics = super().measure(split)
        if not self.groups:
            return metrics
        means = group_means(split.scores, _members(split.rows, self.groups), len(self.groups))
        scores = {self.groups[group]: mean for group, mean in means.items()}
        metrics["empty_groups"] = len(self.groups) - len(scores)
        if scores:
            worst = np.min if self.higher_is_better else np.max  # unlike `min`, these keep a NaN
            metrics[f"worst_group_{self.metric}"] = float(worst(list(scores.values())))
        if len(self.groups) <= _LISTED_UP_TO:
            metrics |= {f"{self.metric}/{name}": score for name, score in scores.items()}
        return metrics


@dataclass(frozen=True, kw_only=True)
class GroupedClassification(Grouped, Classification):
    pass


def with_empty_groups(splits: Iterable[Split], names: Sequence[str]) -> Iterator[Split]:
    """Yield the splits, each followed by an empty one for every group that it lacks.

    Like any empty split, those are named before training, recorded with the study, and not scored.
    """
    for split in splits:
        yield split
        if not names or not len(split.rows):
            continue
        sizes = group_sizes(_members(split.rows, names), len(names))
        lacking = [f"group {names[group]}" for group in np.flatnonzero(sizes == 0).tolist()]
        if len(lacking) > _LISTED_UP_TO:
            lacking = [f"{len(lacking):,} groups"]
        for name in lacking:
            yield Split(f"{split.name} [{name}]", "extra", split.rows[:0])


def _members(rows: Rows, names: Sequence[str]) -> NDArray:
    if "group" in rows.columns:
        return rows.columns["group"]
    return np.stack([rows.columns[name] for name in names], axis=1)
