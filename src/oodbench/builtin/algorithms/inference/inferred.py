"""Invariant learning without environment labels: EIIL, REIIL and REI-WERM."""

import itertools
from abc import abstractmethod
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, Literal, cast

import numpy as np
import torch
from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt, field_validator
from torch import Tensor

from oodbench.api import (
    Algorithm,
    Batch,
    Network,
    NoEffect,
    Objective,
    OnlyWith,
    Phase,
    Risk,
    Rows,
    Run,
    Task,
    UserError,
)
from oodbench.builtin.algorithms.inference import environments
from oodbench.builtin.algorithms.inference.environments import Round
from oodbench.builtin.algorithms.risks import linear
from oodbench.builtin.algorithms.risks.irm import IRM
from oodbench.builtin.algorithms.shared import cost

_ADAM = OnlyWith(solver="adam")


class _Inferring(Algorithm):
    """Splits the training rows in two by a reference model, then learns from the two sides."""

    solver: Annotated[Literal["exact", "adam"], NoEffect("both seek the same split")] = "exact"
    """`exact` splits by the sign of each example's IRM gradient, which is the optimum. `adam` is
    the published procedure: gradient ascent on soft assignments, from a random start."""
    solver_lr: Annotated[PositiveFloat, _ADAM, Field(examples=[1e-5])] = 0.01
    """The `adam` solver's learning rate."""
    solver_steps: Annotated[PositiveInt, _ADAM, Field(examples=[10])] = 5000
    """The `adam` solver's steps."""
    per_feature: Annotated[bool, _ADAM] = False
    """For regression, and the default on `sem`: each example's gradient is a vector, in a scale on
    each feature. A linear model's references are then fitted by least squares."""

    def check(self, task: Task) -> None:
        if self.per_feature:
            linear.require_regression(task)

    @abstractmethod
    def learn(self, run: Run, sides: Rows) -> Network:
        """Train the result on rows whose environments are the majority, 0, and the minority, 1."""

    def fit(self, run: Run, data: Rows) -> Network:
        return self._finish(run, data, [next(self._infer(run, data))])

    def _finish(self, run: Run, data: Rows, rounds: list[Round]) -> Network:
        environments.export(run, data, rounds, rounds[-1])
        return self.learn(run, data.assign(env=rounds[-1].minority))

    def _infer(self, run: Run, data: Rows) -> Iterator[Round]:
        """Yield round after round. Each one's reference has trained on the last one's majority."""
        data = data.pooled()
        closed = self.per_feature and self.solver == "adam" and linear.is_linear(run)
        last: Round | None = None
        for number in itertools.count(1):
            pool = data[~last.minority] if last else data
            if closed:
                references: Iterable[tuple[int, Network]] = [(0, linear.least_squares(run, pool))]
            else:
                # Only the first reference is likely to fit every row: later ones miss the minority.
                phase = Phase(Risk(run.task), keep_checkpoints=last is None)
                references = run.checkpoints(run.train(f"reference-{number}", pool, phase))
            found = self._first_split(run, data, references, number)
            if found:
                environments.record(run, data, found, last or found)
                last = found
            elif last:
                last = last.repeated()
                environments.record(run, data, last, last)
            else:
                raise UserError(
                    "No environments could be inferred: every checkpoint of the reference model "
                    "puts all training rows on one side, as one that fits them all does.\n  "
                    "Weaken it with a lower learning rate, more weight decay or a smaller model."
                )
            yield last

    def _first_split(
        self, run: Run, data: Rows, references: Iterable[tuple[int, Network]], number: int
    ) -> Round | None:
        for step, net in references:
            outputs = run.predict(net, data)
            slopes = run.task.slopes(outputs, torch.from_numpy(data.targets))
            side = environments.split_exactly(slopes)
            # If the optimum has one side, all that Adam leaves on the other is its random start.
            if self.solver == "adam" and environments.is_two_sided(side):
                vectors = (
                    linear.feature_slopes(run, net, data) if self.per_feature else slopes[:, None]
                )
                start = torch.from_numpy(run.rng.standard_normal(len(data), np.float32))
                side = environments.split_by_adam(vectors, start, self.solver_lr, self.solver_steps)
            if environments.is_two_sided(side):
                return Round(number, environments.smaller_side(side), step, outputs, slopes)
        return None


class _Repeating(_Inferring):
    rounds: NonNegativeInt = 9
    """n: how often a new reference trains on the majority side, and all rows are split again."""
    keep: Literal["last", "best"] = "last"
    """Which round's split the result comes from. `best` trains on each and takes the best
    validation score, or the last split without validation rows. It is the default on `sem`."""

    def fit(self, run: Run, data: Rows) -> Network:
        rounds = list(itertools.islice(self._infer(run, data), 1 + self.rounds))
        if self.keep == "last" or run.validate(run.new_network()) is None:
            return self._finish(run, data, rounds)
        distinct = {one.minority.tobytes(): one for one in rounds}.values()
        chosen, net = min(
            ((one, self._learn_within(run, data, one)) for one in distinct),
            key=lambda pair: cost(run.task, run.validate(pair[1])),
        )
        environments.export(run, data, rounds, chosen)
        return net

    def _learn_within(self, run: Run, data: Rows, one: Round) -> Network:
        within = cast("Run", _Prefixed(run, f"round-{one.number}-"))
        return self.learn(within, data.assign(env=one.minority))


class EIIL(_Inferring):
    """Infer two environments from an ERM model, and train on them (Creager et al., 2021)."""

    adjusts: ClassVar = IRM.adjusts

    final: Algorithm = IRM()
    """The algorithm that trains afresh on the inferred environments."""

    @field_validator("final")
    @classmethod
    def _reads_environments(cls, final: Algorithm) -> Algorithm:
        if isinstance(final, _Inferring):
            raise ValueError('final must use the environments, as "irm" does, not infer its own')
        return final

    def check(self, task: Task) -> None:
        super().check(task)
        self.final.check(task)

    def validation_share(self) -> float:
        return self.final.validation_share()

    def learn(self, run: Run, sides: Rows) -> Network:
        return self.final.fit(run, sides)


class REIIL(_Repeating, EIIL):
    """EIIL whose reference is retrained on the majority, round by round (Mishra and Liu, 2022)."""


class REIWERM(_Repeating):
    """REIIL's split, then the mean of its two sides' risks, no penalty (Mishra and Liu, 2022)."""

    def learn(self, run: Run, sides: Rows) -> Network:
        return run.train("final", sides, Phase(BalancedRisk(run.task)))


class BalancedRisk(Objective):
    """The mean of environments' risks, whatever their sizes."""

    def forward(self, net: Network, batch: Batch) -> Tensor:
        return batch.env_means(self.task.losses(net(batch.x), batch.y)).mean()


@dataclass(frozen=True)
class _Prefixed:
    """A run whose stages and tables get a prefix, so that one algorithm can be fitted again."""

    run: Run
    prefix: str

    def __getattr__(self, name: str) -> Any:
        return getattr(self.run, name)

    def train(self, name: str, rows: Rows, phase: Phase) -> Network:
        return self.run.train(self.prefix + name, rows, phase)

    def record(self, stage: str, split: str, values: Mapping[str, float], step: int = 0) -> None:
        self.run.record(self.prefix + stage, split, values, step)

    def save(self, name: str, columns: Mapping[str, Any]) -> None:
        self.run.save(self.prefix + name, columns)
