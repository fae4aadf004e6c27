from typing import Annotated

import numpy as np
from pydantic import Field
from torch import Tensor

from oodbench.api import (
    Algorithm,
    Batch,
    InapplicableError,
    Network,
    Objective,
    Phase,
    Risk,
    Rows,
    Run,
    Search,
    Task,
)


class JTT(Algorithm):
    """Just train twice: train briefly, then afresh with the errors repeated (Liu et al., 2021).

    It reads no environment labels.
    """

    identify: Annotated[float, Field(gt=0, le=1), Search(0.01, 0.5, log=True)] = 0.2
    """Length of the first training, as a share of the trial's steps."""
    upweight: Annotated[int, Field(ge=1, le=1000), Search(2, 100, log=True)] = 6
    """λ: how many times each of its errors occurs in the second."""

    def check(self, task: Task) -> None:
        if task.classes is None:
            raise InapplicableError(
                '"jtt" repeats misclassified examples, so it needs classes, and this is a '
                'regression. "rei-werm" reweights a regression without environment labels.'
            )

    def fit(self, run: Run, data: Rows) -> Network:
        data, task, train = data.pooled(), run.task, run.settings
        steps = train.total_steps(len(data))
        brief = train.model_copy(update={"steps": max(1, round(self.identify * steps))})
        reference = run.train("identify", data, Phase(Risk(task), brief))
        wrong = task.predict(run.predict(reference, data)).numpy() != data.targets
        run.record("errors", "train", {"size": wrong.sum(), "share": wrong.mean()})
        if train.batch_size == "full":  # the same loss, without a batch many times the size
            weighted = UpweightedRisk(task, self.upweight)
            return run.train("final", data.assign(env=wrong), Phase(weighted))
        # Epochs are those of the rows before repeating, so the budget stays that of other methods.
        every = train.steps_per_epoch(len(data)) if train.eval_every == "epoch" else None
        train = train.model_copy(update={"steps": steps, "eval_every": every or train.eval_every})
        repeated = data[np.repeat(np.arange(len(data)), np.where(wrong, self.upweight, 1))]
        return run.train("final", repeated, Phase(Risk(task), train))


class UpweightedRisk(Objective):
    """The mean loss, counting each row of environment 1 `times` times."""

    def __init__(self, task: Task, times: int) -> None:
        super().__init__(task)
        self.times = times

    def forward(self, net: Network, batch: Batch) -> Tensor:
        counts = 1 + (self.times - 1) * batch.env
        return (counts * self.task.losses(net(batch.x), batch.y)).sum() / counts.sum()
