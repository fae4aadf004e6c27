"""Reading the logs of a DomainBed sweep, as its forks and its interrupted runs leave them."""

import math
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from oodbench.importers.logs import IDENTITY, LoggedRun, read_log
from oodbench.util.errors import UserError, respelling


def read_sweep(folder: Path, notes: list[str], include_unfinished: bool) -> list[LoggedRun]:
    """Return every run under `folder`, in order. What is odd about them goes into `notes`."""
    if not folder.is_dir():
        raise UserError(f"{folder} is not a folder. Name the sweep's output folder.")
    runs = [run for path in sorted(folder.rglob("results.jsonl")) for run in read_log(path, notes)]
    if not runs:
        raise UserError(f"{folder} holds no results.jsonl with DomainBed records in it.")
    _spell_optimizers_alike(runs, notes)
    _mark_finished(runs, notes, include_unfinished)
    _tell_apart(runs, notes)
    runs.sort(key=lambda run: (*(run.args[key] for key in IDENTITY[:3]), not run.finished))
    return runs


def _spell_optimizers_alike(runs: Sequence[LoggedRun], notes: list[str]) -> None:
    while pair := respelling(run.optimizer for run in runs):
        notes.append(f'Took the optimizer "{pair[0]}" to be "{pair[1]}".')
        for run in runs:
            run.optimizer = pair[1] if run.optimizer == pair[0] else run.optimizer


def _mark_finished(runs: Sequence[LoggedRun], notes: list[str], include_unfinished: bool) -> None:
    """A run has finished if it is marked so, or if its log reaches the last step."""
    longest: dict[str, int] = defaultdict(int)
    # Where the markers were not copied, the longest logs stand for finished runs.
    for run in [run for run in runs if run.finished] or runs:
        longest[run.args["dataset"]] = max(longest[run.args["dataset"]], run.length)
    for run in runs:
        steps = run.args.get("steps") or longest.get(run.args["dataset"], math.inf)
        run.finished |= run.length >= steps
    if unfinished := [run for run in runs if not run.finished]:
        fate = "Kept them, as DomainBed's own tables do."
        if not include_unfinished:
            fate = "They are not selected from; --include-unfinished counts them as DomainBed does."
        notes.append(
            f"Unfinished runs: {len(unfinished)}, such as {unfinished[0].path.parent}. {fate}"
        )
    for run in unfinished:
        run.finished = include_unfinished


def _tell_apart(runs: Sequence[LoggedRun], notes: list[str]) -> None:
    """Give runs a variant where DomainBed would pool different experiments into one."""
    slots = defaultdict(list)
    for run in runs:
        slots[run.slot].append(run)
    keys: dict[str, set[str]] = defaultdict(set)
    for rivals in slots.values():
        choices = [run.choices for run in rivals] if len(rivals) > 1 else []
        for key in {key for given in choices for key in given}:
            values = [given.get(key) for given in choices]
            # Real numbers are a fork's own search; they make trials, not cells.
            if len(set(map(repr, values))) > 1 and not any(type(v) is float for v in values):
                keys[rivals[0].args["dataset"]].add(key)
    for run in runs:
        run.variant = {
            key: run.choices.get(key) for key in sorted(keys.get(run.args["dataset"], ()))
        }
    notes += [
        f"{name}: runs differ in {', '.join(sorted(k))}; each value has its own cell."
        for name, k in keys.items()
    ]
