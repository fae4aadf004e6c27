"""Checking that each setting changes something."""

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from enum import EnumMeta
from typing import Any, Literal, get_args, get_origin

from pydantic.fields import FieldInfo

from oodbench.engine.trainer.evaluation import DivergedError
from oodbench.plugin import registry
from oodbench.plugin.settings import NoEffect, OnlyWith, Search, Steps
from oodbench.testing.findings import Verdict, explain
from oodbench.testing.subject import Changes, Subject
from oodbench.util.errors import UserError

Observe = Callable[[Changes], str]
"""From changed settings to a hash of what comes of them."""


def check_effects(subject: Subject, observers: Sequence[Observe], steps: int | None) -> Verdict:
    """Try other values of each setting, until one of them changes what an observer sees."""
    settings, seen = subject.settings(steps=steps), [_remembering(subject, o) for o in observers]
    effective, notes = [], []
    faults: list[str] = []
    for key, field in registry.load(subject.kind, settings["name"]).model_fields.items():
        if marks := [mark for mark in field.metadata if isinstance(mark, NoEffect)]:
            notes.append(f"{key} is not meant to: {marks[0].reason}")
            continue
        status, detail = _try(list(_pairs(subject.kind, settings, key)), seen)
        if status == "pass":
            effective.append(key)
        else:
            (faults if status == "fail" else notes).append(f"{key} {detail}")
    if faults:
        return "fail", "\n".join(faults)
    return "pass", "\n".join(filter(None, [", ".join(effective), *notes]))


def _try(pairs: list[tuple[Changes, Changes]], observers: Sequence[Observe]) -> Verdict:
    same, errors, refused_by_name = [], [], False
    for observe, (base, changed) in itertools.product(observers, pairs):
        before = None
        try:
            before = observe(base)
            if observe(changed) != before:
                return "pass", ""
            same.append(_words(changed))
        except UserError:
            # Beside "auto", all other choices may be either the same or wrong for this data.
            differing = (value for key, value in changed.items() if base.get(key) != value)
            refused_by_name |= before is not None and any(isinstance(v, str) for v in differing)
        except Exception as error:
            errors.append(f"fails at {_words(changed)}, with {explain(error)}")
    if errors:
        return "fail", errors[0]
    if same and not refused_by_name:
        return "fail", (
            f"changes nothing (tried {'; '.join(dict.fromkeys(same))}). "
            "If it matters only beside another setting's value, mark it with OnlyWith."
        )
    return "skip", "is untested: no other value is known to apply here"


def _remembering(subject: Subject, observe: Observe) -> Observe:
    known: dict[str, str] = {}

    def observe_once(changes: Changes) -> str:
        if (key := _words(changes)) not in known:
            subject.build(changes)
            try:
                known[key] = observe(changes)
            except DivergedError:
                known[key] = "diverged"
        return known[key]

    return observe_once


def _pairs(kind: str, settings: Mapping[str, Any], key: str) -> Iterator[tuple[Changes, Changes]]:
    """Yield two sets of changes that differ only in `key`, or within it if it holds a plugin."""
    cls = registry.load(kind, settings["name"])
    field = cls.model_fields[key]
    beside = {k: v for m in field.metadata if isinstance(m, OnlyWith) for k, v in m.values.items()}
    for other in beside.keys() - cls.model_fields.keys():
        raise UserError(f'{key} is marked OnlyWith "{other}", which is not a setting.')
    if any(value is ... and settings[other] is None for other, value in beside.items()):
        return
    beside = {k: v for k, v in beside.items() if v is not ... and v != settings[k]}
    if nested := registry.nested_kind(cls, key):
        for inner in registry.load(nested, settings[key]["name"]).model_fields:
            for pair in _pairs(nested, settings[key], inner):
                base, changed = ({f"{key}.{k}": v for k, v in side.items()} for side in pair)
                yield beside | base, beside | changed
        return
    values = {repr(value): value for value in _other_values(field, settings[key])}
    yield from ((beside, beside | {key: v}) for v in values.values() if v != settings[key])


def _other_values(field: FieldInfo, now: Any) -> Iterator[Any]:
    """Yield guesses, the cheaper ones first. Invalid ones are weeded out later."""
    yield from field.examples or ()
    for search in (mark for mark in field.metadata if isinstance(mark, Search)):
        if search.choices is not None:
            yield from search.choices
        else:
            yield from [search.low] if isinstance(search.high, Steps) else [search.low, search.high]
    yield from _by_type(field.annotation, now)
    yield from (bound.ge for bound in field.metadata if hasattr(bound, "ge"))
    if isinstance(now, list):
        yield now[:-1]
        yield [value / 2 if isinstance(value, float) else value for value in now[::-1]]


def _by_type(annotation: Any, now: Any) -> Iterator[Any]:
    number = now if isinstance(now, int | float) and now else 2
    if get_origin(annotation) is Literal:
        yield from get_args(annotation)
    elif isinstance(annotation, EnumMeta):
        yield from (member.value for member in annotation)  # type: ignore[var-annotated]
    elif annotation is bool:
        yield from (False, True)
    elif annotation is int:
        yield from (int(number) // 2, 1, 2, 0, int(number) + 1, 2 * int(number))
    elif annotation is float:
        yield from (number / 2, number / 1000, number * 10, 0.1, 0.0)
    elif get_origin(annotation) not in (list, tuple, dict):
        for member in get_args(annotation):  # of a union, or of an Annotated
            yield from _by_type(member, now)


def _words(changes: Changes) -> str:
    return ", ".join(f"{key} = {value!r}" for key, value in changes.items())
