"""Checking a model, an optimizer or an algorithm, on the probe tasks."""

import itertools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from oodbench.engine.trainer.evaluation import DivergedError
from oodbench.plugin import registry
from oodbench.testing.effects import check_effects
from oodbench.testing.findings import (
    EFFECTIVE,
    LEARNS,
    SCHEDULED,
    Finding,
    Verdict,
    explain,
    judge,
)
from oodbench.testing.probes import Probe, probes
from oodbench.testing.subject import Changes, Subject
from oodbench.testing.trials import PROBE_MODEL, Trial, check_repeats, unrepeatable
from oodbench.util.errors import UserError

_BRIEF, _LONG, _DRAWS = 40, 400, 6


@dataclass(frozen=True)
class _Pairing:
    """The subject, on one probe."""

    subject: Subject
    probe: Probe

    @property
    def steps(self) -> int:
        """Of the trials that are only compared with each other. A model may be slow."""
        return 4 if self.subject.kind == "model" else 24

    def trial(self, steps: int, changes: Changes, **others: Mapping[str, Any]) -> Trial:
        parts = {**others, self.subject.kind: self.subject.settings(changes, steps)}
        model = registry.build("model", parts.get("model", PROBE_MODEL))
        return Trial(self.probe.workload(model), steps, parts)

    def short(self, changes: Changes) -> Trial:
        if self.subject.kind != "optimizer":
            return self.trial(self.steps, changes)
        # IRM rebuilds the optimizer on the way, and the schedule changes its rate at every step.
        irm = {"name": "irm", "weight": 1.0, "anneal": 3}
        return self.trial(self.steps, changes, algorithm=irm, train={"schedule": "cosine"})

    def identity(self, changes: Changes) -> str:
        return self.short(changes).run().identity

    def refusal(self) -> str | None:
        try:
            if self.subject.kind == "algorithm":
                self.subject.build().check(self.probe.task)
            elif self.subject.kind == "model":
                self.subject.build().build(self.probe.task)
        except UserError as error:
            return explain(error)
        return None

    def attempts(self) -> Iterator[Trial]:
        """Yield ever more generous chances to learn. Defaults may be meant for other tasks."""
        if self.subject.kind == "model":
            for steps, rate in itertools.product((_BRIEF, _LONG), (1e-3, 1e-4, 1e-2)):
                yield self.trial(steps, {}, optimizer={"name": "adam", "lr": rate})
            return
        yield from (self.trial(steps, {}) for steps in (_BRIEF, 3 * _BRIEF, _LONG))
        for changes in self.subject.draws(_DRAWS, _LONG):
            yield self.trial(_LONG, changes)

    def learn(self) -> tuple[bool, str]:
        task, scores = self.probe.task, []
        for trial in self.attempts():
            try:
                score = trial.run().final.history.val_score
            except DivergedError:
                continue
            if score is not None and self.probe.is_learnt(score):
                return True, f"{task.metric} {score:.2f} in {trial.steps} steps"
            scores += [] if score is None else [score]
        if not scores:
            return False, "the loss is not finite"
        best = max(scores) if task.higher_is_better else min(scores)
        return False, f"not learnt, with {task.metric} {best:.2f} at best"


def check_method(subject: Subject) -> Iterator[Finding]:
    learning, working = _check_learning([_Pairing(subject, probe) for probe in probes()])
    yield learning
    if not working:
        return
    repeats = []
    for finding in check_repeats(working[0].short({})):
        repeats.append(finding)
        yield finding
    observers = [pairing.identity for pairing in working]
    tests = {EFFECTIVE: partial(check_effects, subject, observers, working[0].steps)}
    if subject.kind == "optimizer":
        tests = {SCHEDULED: partial(_check_schedule, working[0].short({})), **tests}
    for check, test in tests.items():
        yield judge(check, test) if repeats[0].status == "pass" else unrepeatable(check)


def _check_learning(pairings: list[_Pairing]) -> tuple[Finding, list[_Pairing]]:
    """Also return the pairings that train at all. A plugin need not suit every kind of task."""
    notes: dict[str, list[str]] = {}
    working, learnt, accepted = [], 0, 0
    for pairing in pairings:
        try:
            if refusal := pairing.refusal():
                notes.setdefault(f"refused: {refusal}", []).append(pairing.probe.name)
                continue
            success, note = pairing.learn()
            working.append(pairing)
            learnt += success
        except Exception as error:
            note = explain(error)
        accepted += 1
        notes.setdefault(note, []).append(pairing.probe.name)
    detail = "\n".join(f"{', '.join(names)}: {note}" for note, names in notes.items())
    if not learnt or learnt < len(working) / 2:
        return Finding(LEARNS, "fail", detail), working
    if learnt < accepted:
        advice = "Refuse a task that it cannot do, with UserError in a model's `build` or an "
        return Finding(LEARNS, "warn", f"{detail}\n{advice}algorithm's `check`."), working
    return Finding(LEARNS, "pass", detail), working


def _check_schedule(trial: Trial) -> Verdict:
    constant = replace(trial, parts={**trial.parts, "train": {"schedule": "constant"}})
    if trial.run().identity != constant.run().identity:
        return "pass", ""
    return "fail", 'a cosine schedule changes nothing. Read group["lr"] afresh at every step.'
