"""What the methods for imbalance share: groups and their sizes."""

from typing import Literal

import numpy as np
from numpy.typing import NDArray

from oodbench.api import InapplicableError, Rows, Task

Groups = Literal["class-and-env", "class"]


def group_of(rows: Rows, task: Task, groups: Groups) -> tuple[NDArray, NDArray]:
    """Return each row's group, from 0, and each group's size. A regression has no classes."""
    label = rows.targets if task.classes else np.zeros_like(rows.env)
    env = rows.env if groups == "class-and-env" else np.zeros_like(rows.env)
    _, group, sizes = np.unique(
        np.stack([label, env], 1), axis=0, return_inverse=True, return_counts=True
    )
    return group.ravel(), sizes


def require_imbalance(sizes: NDArray) -> None:
    if sizes.min() == sizes.max():
        raise InapplicableError("it evens out groups of unequal size, and these are all equal.")
