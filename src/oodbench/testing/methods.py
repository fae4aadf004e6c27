"""Checking a model, an optimizer or an algorithm, on the exercises."""

import tempfile
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from unittest.mock import patch

import torch
from torch import Tensor, nn

from oodbench.analysis.labels import some
from oodbench.api import Risk
from oodbench.engine.trainer.evaluation import DivergedError
from oodbench.export.portable import write_program
from oodbench.export.restoring import Restored, WrongModelError
from oodbench.plugin import registry
from oodbench.testing.effects import check_effects
from oodbench.testing.exercises import exercises
from oodbench.testing.findings import (
    DIFFERS,
    EFFECTIVE,
    EXPORTS,
    LEARNS,
    OPTIMIZED,
    SCHEDULED,
    TRAINS,
    Finding,
    Verdict,
    explain,
    judge,
)
from oodbench.testing.pairing import Pairing, variants
from oodbench.testing.subject import Subject
from oodbench.testing.trials import ShortTrial, check_repeats, unrepeatable
from oodbench.util.errors import UserError

_ROUNDING = 1e-4  # of outputs, as a share of their spread


def check_method(subject: Subject) -> Iterator[Finding]:
    learning, working = _check_learning([Pairing(subject, one) for one in exercises()])
    yield learning
    if not working:
        return
    first = working[0]
    yield judge(TRAINS, partial(_check_parameters, working))
    repeats = []
    for finding in check_repeats(first.short({})):
        repeats.append(finding)
        yield finding
    tests: dict[str, Callable[[], Verdict]] = {}
    if subject.kind == "optimizer":
        tests[SCHEDULED] = partial(_check_schedule, first.short({}))
    if subject.kind == "algorithm":
        tests[OPTIMIZED] = partial(_check_optimizer, first.short({}))
        tests[DIFFERS] = partial(_check_against_erm, working)
    observers = [pairing.identity for pairing in working]
    if subject.kind == "algorithm":
        observers += [partial(pairing.identity, hastened=True) for pairing in working]
    tests[EFFECTIVE] = partial(check_effects, subject, observers, first.steps)
    for check, test in tests.items():
        yield judge(check, test) if repeats[0].status == "pass" else unrepeatable(check)
    if subject.kind != "optimizer":
        yield judge(EXPORTS, partial(_check_exports, working))


def _check_learning(pairings: list[Pairing]) -> tuple[Finding, list[Pairing]]:
    """Also return the pairings that train at all. A plugin need not suit every kind of task."""
    notes: dict[str, list[str]] = {}
    working, learnt, accepted = [], 0, 0
    for pairing in pairings:
        try:
            success, note = pairing.learn()
            working.append(pairing)
            learnt += success
        except UserError as error:
            notes.setdefault(f"refused: {explain(error)}", []).append(pairing.exercise.name)
            continue
        except Exception as error:
            note = explain(error)
        accepted += 1
        notes.setdefault(note, []).append(pairing.exercise.name)
    detail = "\n".join(f"{', '.join(names)}: {note}" for note, names in notes.items())
    if not learnt or learnt < len(working) / 2:
        return Finding(LEARNS, "fail", detail), working
    if learnt < accepted:
        advice = "Refuse a task that it cannot do, with UserError in a model's `build` or an "
        return Finding(LEARNS, "warn", f"{detail}\n{advice}algorithm's `check`."), working
    return Finding(LEARNS, "pass", detail), working


def _check_parameters(pairings: list[Pairing]) -> Verdict:
    moved: dict[str, bool] = {}

    def watch(trial: ShortTrial) -> None:
        with suppress(DivergedError):
            for name, changed in trial.trained.trainer.moved.items():
                moved[name] = moved.get(name, False) or changed

    for trial in filter(None, (pairing.learnt for pairing in pairings)):
        watch(trial)
    others = variants(pairings)
    while not all(moved.values()) and (variant := next(others, None)):
        watch(variant)
    if idle := [name for name, changed in moved.items() if not changed]:
        return "fail", (
            f"these never change: {some(idle, 6)}.\nA parameter must reach the loss, and belong to "
            "the network or the objective from the stage's start. Keep several in an "
            "nn.ModuleList. If one is meant to stay fixed, call requires_grad_(False) on it."
        )
    return "pass", ""


def _check_schedule(trial: ShortTrial) -> Verdict:
    if trial.trained.identity != trial.with_parts(train={"schedule": "constant"}).run().identity:
        return "pass", ""
    return "fail", 'a cosine schedule changes nothing. Read group["lr"] afresh at every step.'


def _check_optimizer(trial: ShortTrial) -> Verdict:
    other = trial.with_parts(optimizer={**trial.spec.optimizer.entry, "name": "sgd"})
    with (
        patch("torch.autograd.backward", wraps=torch.autograd.backward) as backward,
        patch("torch.autograd.grad", wraps=torch.autograd.grad) as grad,
    ):
        try:
            trained = other.run()
        except DivergedError:
            return "pass", ""
    if trained.identity != trial.trained.identity:
        return "pass", ""
    inputs = (call.args[1] if call.args[1:] else call.kwargs["inputs"] for call in grad.mock_calls)
    if not backward.called and all(
        isinstance(one, Tensor) and not isinstance(one, nn.Parameter) for one in inputs
    ):
        return "pass", "it takes no gradient of a parameter, and so needs none"
    return "fail", (
        "Adam and SGD give the same weights. Train with `run.train`, and take steps of your own "
        "only through the `step` that `Objective.update` is given."
    )


def _check_against_erm(pairings: list[Pairing]) -> Verdict:
    algorithm = pairings[0].subject.build()
    if type(algorithm) is registry.load("algorithm", "erm"):
        return "pass", "it is ERM"
    defaults = [pairing.short({}) for pairing in pairings]
    if any(map(_differs_from_erm, defaults)) or any(map(_differs_from_erm, variants(pairings))):
        return "pass", ""
    planned = defaults[0].trained.final.planned
    if algorithm.adjusts and planned and type(planned.recipe.objective) is Risk:
        return "pass", f"only by its settings of {', '.join(algorithm.adjusts)}"
    return "fail", (
        "its predictions are ERM's, to rounding, on every task and at every setting tried. "
        "Does its term reach the loss, with a gradient?"
    )


def _differs_from_erm(trial: ShortTrial) -> bool:
    try:
        ours = trial.trained.outputs()
    except DivergedError:
        return True
    return not _are_close(ours, trial.with_parts(algorithm={"name": "erm"}).run().outputs())


def _check_exports(pairings: list[Pairing]) -> Verdict:
    """An algorithm's network is tried once, and a model's on each kind of input."""
    by_input = {pairing.exercise.task.modality: pairing for pairing in reversed(pairings)}
    chosen = list(by_input.values())[::-1]
    if pairings[0].subject.kind == "algorithm":
        chosen = [pairing for pairing in pairings if pairing.exercise.task.modality != "text"][:1]
    problems = []
    for pairing in chosen:
        try:
            if not _exports(pairing):
                return "fail", (
                    f"{pairing.exercise.name}: the exported model predicts otherwise. It is made "
                    "by running `fit` without training, and loading the state_dict. So keep all "
                    "that training decides in parameters and buffers."
                )
        except WrongModelError:
            raise
        except UserError as error:
            problems.append(f"{pairing.exercise.name}: {explain(error)}")
    return ("warn", "\n".join(problems)) if problems else ("pass" if chosen else "skip", "")


def _exports(pairing: Pairing) -> bool:
    trial, splits = pairing.short({}), pairing.exercise.splits
    trained = trial.trained
    restored = Restored.of(trial.spec, trial.workload, splits, trained.final.history.last, {})
    with tempfile.TemporaryDirectory(prefix="oodbench-check-") as folder:
        outputs = write_program(restored, Path(folder))(splits[0].rows)
    return _are_close(outputs, trained.outputs())


def _are_close(first: Tensor, second: Tensor) -> bool:
    return bool((first - second).abs().max() <= _ROUNDING * second.std() + 1e-6)
