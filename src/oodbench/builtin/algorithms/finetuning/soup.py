import copy
from collections.abc import Sequence
from typing import Annotated, Literal

import numpy as np
import torch
from pydantic import Field

from oodbench.api import Algorithm, Network, Phase, Risk, Rows, Run, UserError
from oodbench.builtin.algorithms.finetuning.probing import split_steps
from oodbench.builtin.algorithms.shared import cost


class Soup(Algorithm):
    """Average the weights of several trainings from one start (DiWA; Ramé et al., 2022).

    They differ in their batches and learning rates, and a trial costs the steps of them all.
    """

    members: Annotated[int, Field(ge=2, le=100)] = 5
    """How many trainings there are."""
    choose: Literal["uniform", "greedy"] = "uniform"
    """`greedy` tries members from the best on, and keeps each that does not lower the validation
    score (Wortsman et al., 2022)."""
    shared: Annotated[float, Field(gt=0, lt=1)] = 0.2
    """The share of the steps that members take together, which keeps them in one valley."""
    spread: Annotated[float, Field(ge=1)] = 2.0
    """Members' learning rates run from the optimizer's divided by this, up to the optimizer's."""

    def fit(self, run: Run, data: Rows) -> Network:
        first, rest = split_steps(run.settings, len(data), self.shared)
        start = run.train("shared", data, Phase(Risk(run.task), first))
        members = [
            run.train(f"member-{n}", data, Phase(Risk(run.task), rest, start, rate=rate))
            for n, rate in enumerate(np.geomspace(1, 1 / self.spread, self.members).tolist(), 1)
        ]
        kept = choose_greedily(run, members) if self.choose == "greedy" else members
        run.record("soup", "members", {"kept": len(kept)})
        return mean_of(kept)


def choose_greedily(run: Run, members: Sequence[Network]) -> list[Network]:
    costs = [(cost(run.task, run.validate(net)), net) for net in members]
    (best, first), *others = sorted(costs, key=lambda pair: pair[0])
    if best == np.inf:
        raise UserError('choose = "greedy" needs validation rows. Set choose = "uniform".')
    kept = [first]
    for _, net in others:
        if (tried := cost(run.task, run.validate(mean_of([*kept, net])))) <= best:
            best, kept = tried, [*kept, net]
    return kept


@torch.no_grad()
def mean_of(nets: Sequence[Network]) -> Network:
    soup, states = copy.deepcopy(nets[0]), [net.state_dict() for net in nets]
    for name, value in soup.state_dict().items():
        if value.is_floating_point():
            value.copy_(torch.stack([state[name] for state in states]).mean(0))
    return soup
