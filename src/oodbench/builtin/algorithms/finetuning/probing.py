"""Training the head first, so that a random one does not distort pretrained features."""

from typing import Annotated

from pydantic import Field

from oodbench.api import (
    Algorithm,
    InapplicableError,
    Network,
    Objective,
    Phase,
    Risk,
    Rows,
    Run,
    Search,
    Train,
)


class LPFT(Algorithm):
    """Fit the head on frozen features, and then fine-tune all of it (Kumar et al., 2022)."""

    probe: Annotated[float, Field(gt=0, lt=1), Search(0.05, 0.5, log=True)] = 0.2
    """The share of the trial's steps in which only the head trains."""
    probe_rate: Annotated[float, Field(gt=0), Search(1, 100, log=True)] = 10.0
    """The learning rate of those steps, as a multiple of the optimizer's."""

    def fit(self, run: Run, data: Rows) -> Network:
        if not run.new_network().learns_features:
            raise InapplicableError(
                "it fine-tunes features, and a linear or frozen model has none."
            )
        first, rest = split_steps(run.settings, len(data), self.probe)
        head = Phase(Risk(run.task), first, rate=self.probe_rate, freeze="features")
        probed = run.train("probe", data, head)
        steps = run.settings.total_steps(len(data))
        return run.train("final", data, Phase(self.objective(run, steps), rest, start=probed))

    def objective(self, run: Run, steps: int) -> Objective:
        return Risk(run.task)


class ERMPlusPlus(LPFT):
    """Warm up the head, fine-tune, and evaluate the mean of the weights (Teterwak et al., 2025).

    Unlike the paper, it never trains on validation rows.
    """

    probe: Annotated[float, Field(gt=0, lt=1)] = 0.1
    """The share of the trial's steps in which only the head trains."""
    probe_rate: Annotated[float, Field(gt=0), Search(0.2, 6, log=True)] = 1.0
    """The learning rate of those steps, as a multiple of the optimizer's."""
    burn_in: Annotated[float, Field(ge=0, lt=1)] = 0.02
    """The share of the trial's steps after the warm-up that the mean leaves out."""

    def objective(self, run: Run, steps: int) -> Objective:
        objective = _AveragedRisk(run.task)
        objective.average_from = round(self.burn_in * steps)
        return objective


class _AveragedRisk(Risk):
    """Its stage is no longer plain ERM's, and so is shared with no other method."""


def split_steps(train: Train, rows: int, share: float) -> tuple[Train, Train]:
    """Return the settings of two stages that together take the trial's steps."""
    total = train.total_steps(rows)
    first = max(1, round(share * total))
    return (
        train.model_copy(update={"steps": first, "average": "none"}),
        train.model_copy(update={"steps": max(1, total - first)}),
    )
