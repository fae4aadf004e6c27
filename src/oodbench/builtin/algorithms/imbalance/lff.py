from typing import Annotated

from pydantic import Field
from torch import Tensor

from oodbench.api import Batch, Network, Objective, Phase, Rows, Run, Search, Task
from oodbench.builtin.algorithms.shared import ForClasses


class LfF(ForClasses):
    """Learn from failure: stress the rows that a biased twin gets wrong (Nam et al., 2020).

    It reads no environment labels, and trains two networks at once.
    """

    q: Annotated[float, Field(gt=0, le=1), Search(0.05, 0.95)] = 0.7
    """How strongly the twin's generalised cross-entropy favours easy rows."""

    def fit(self, run: Run, data: Rows) -> Network:
        run.new_network()  # the first has the result's own initial weights
        objective = RelativeDifficulty(run.task, run.new_network().train(), self.q)
        return run.train("final", data.pooled(), Phase(objective))


class RelativeDifficulty(Objective):
    uses_envs = False
    additive = True

    def __init__(self, task: Task, biased: Network, q: float) -> None:
        super().__init__(task)
        self.biased, self.q = biased, q

    def forward(self, net: Network, batch: Batch) -> Tensor:
        own, biased = (self.task.losses(one(batch.x), batch.y) for one in (net, self.biased))
        difficulty = (biased / (biased + own + 1e-8)).detach()
        ease = self.q * (-self.q * biased.detach()).exp()
        weighted, generalised = (difficulty * own).mean(), (ease * biased).mean()
        self.log(risk=weighted, biased=generalised)
        return weighted + generalised
