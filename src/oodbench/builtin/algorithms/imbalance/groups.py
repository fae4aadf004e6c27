"""What the methods for imbalance share: groups, their sizes, and a logit for every class."""

from typing import Literal

import numpy as np
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from oodbench.api import Algorithm, InapplicableError, Rows, Task

Groups = Literal["class-and-env", "class"]


class ForClasses(Algorithm):
    def check(self, task: Task) -> None:
        if task.classes is None:
            raise InapplicableError("it needs classes, and this is a regression.")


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


def class_logits(outputs: Tensor) -> Tensor:
    """Return [rows, classes], also where one logit stands for two classes."""
    return F.pad(outputs, (1, 0)) if outputs.shape[1] == 1 else outputs
