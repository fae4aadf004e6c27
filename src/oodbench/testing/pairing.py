"""The plugin under test, on one exercise."""

import itertools
import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

from oodbench.engine.trainer.evaluation import DivergedError
from oodbench.plugin import registry
from oodbench.testing.exercises import Exercise
from oodbench.testing.subject import Changes, Subject
from oodbench.testing.trials import TINY_MODEL, ShortTrial
from oodbench.util.errors import UserError

_BRIEF, _LONG, _DRAWS = 40, 400, 6


class Pairing:
    def __init__(self, subject: Subject, exercise: Exercise) -> None:
        self.subject, self.exercise = subject, exercise
        self.steps = 4 if subject.kind == "model" else 20
        """Of the trials that are only compared with each other. A model may be slow."""
        self.learnt: ShortTrial | None = None
        """The last trial that `learn` ran to its end."""
        self._trials: dict[str, ShortTrial] = {}

    def short(self, changes: Changes) -> ShortTrial:
        if self.subject.kind != "optimizer":
            return self.trial(self.steps, changes)
        # IRM rebuilds the optimizer on the way, and the schedule changes its rate at every step.
        irm = {"name": "irm", "weight": 1.0, "anneal": 3}
        return self.trial(self.steps, changes, algorithm=irm, train={"schedule": "cosine"})

    def identity(self, changes: Changes, hastened: bool = False) -> str:
        trial = self.short({**self.hastening(), **changes} if hastened else changes)
        return (trial.run() if changes else trial.trained).identity

    def learn(self) -> tuple[bool, str]:
        """Raise `UserError` if the plugin refuses the exercise."""
        task, scores = self.exercise.task, []
        if self.subject.kind == "algorithm":
            self.subject.build().check(task)
        elif self.subject.kind == "model":
            self.subject.build().build(task)
        for trial in self._attempts():
            try:
                score = trial.trained.final.history.val_score
            except DivergedError:
                continue
            self.learnt = trial
            if score is not None and self.exercise.is_learnt(score):
                return True, f"{task.metric} {score:.2f} in {trial.steps} steps"
            scores += [] if score is None else [score]
        if not scores:
            return False, "the loss is not finite"
        best = max(scores) if task.higher_is_better else min(scores)
        return False, f"not learnt, with {task.metric} {best:.2f} at best"

    def _attempts(self) -> Iterator[ShortTrial]:
        """Yield ever more generous chances to learn. Defaults may be meant for other tasks."""
        if self.subject.kind == "model":
            for steps, rate in itertools.product((_BRIEF, _LONG), (1e-3, 1e-4, 1e-2)):
                yield self.trial(steps, {}, optimizer={"name": "adam", "lr": rate})
            return
        yield self.trial(self.steps, {})
        for steps in (2 * _BRIEF, _LONG):
            yield self.trial(steps, {})
            if self.subject.kind == "algorithm":
                yield self.trial(steps, self.subject.mildest(steps))
        yield from (self.trial(_LONG, changes) for changes in self.subject.draws(_DRAWS, _LONG))

    def hastening(self) -> Changes:
        """Bring what may be a number of steps, such as a warm-up, inside a short trial."""
        changes: dict[str, Any] = {}
        for key, value in self.subject.settings(steps=self.steps).items():
            if self.subject.kind != "model" and isinstance(value, int) and value >= self.steps:
                with suppress(UserError):
                    self.subject.build(sooner := changes | {key: self.steps // 3})
                    changes = sooner
        return changes

    def trial(self, steps: int, changes: Changes, **others: Mapping[str, Any]) -> ShortTrial:
        """The same settings give the same trial, which trains once for all the checks."""
        parts = {**others, self.subject.kind: self.subject.settings(changes, steps)}
        if (key := json.dumps([steps, parts], default=repr)) not in self._trials:
            model = registry.build("model", parts.get("model", TINY_MODEL))
            self._trials[key] = ShortTrial(self.exercise.workload(model), steps, parts)
        return self._trials[key]


def variants(pairings: Sequence[Pairing]) -> Iterator[ShortTrial]:
    """Yield trials for what may not show at once, or at the defaults."""
    for pairing in pairings:
        yield pairing.short(pairing.hastening())
    first = pairings[0]
    yield from map(first.short, first.subject.draws(_DRAWS, first.steps))
    if first.subject.kind != "model":
        yield first.trial(_LONG, {})
