"""A trial's journal: the worker appends events, and the driver copies them into the database.

Every attempt at a trial repeats the checkpoints that it keeps, so `Attempt` voids all before it.
"""

import json
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from oodbench.store.records import Attempt, Checkpoint, Event, Progress, Scores, TrialResult

JOURNAL = "journal.jsonl"
WEIGHTS = "weights.safetensors"
FINISHED = ("done", "diverged", "pruned")
"""Statuses that are results, and use up budget. A trial with another runs again."""

_KINDS: dict[str, type[Event]] = {
    "begin": Attempt,
    "progress": Progress,
    "checkpoint": Checkpoint,
    "end": TrialResult,
}
_NAMES = {kind: name for name, kind in _KINDS.items()}


def trial_folder(study: Path, trial_id: str) -> Path:
    return study / "trials" / trial_id


class Journal:
    def __init__(self, folder: Path, on_write: Callable[[], None] | None = None) -> None:
        self.path = folder / JOURNAL
        self._on_write = on_write

    def write(self, event: Event) -> None:
        line = json.dumps({"event": _NAMES[type(event)], **vars(event)}, default=vars)
        # The line break comes first too, to cut off a line that a killed attempt left open.
        with self.path.open("a", encoding="utf-8") as file:
            file.write("\n" + line + "\n")
        if self._on_write:
            self._on_write()

    def read(self, offset: int = 0) -> tuple[list[Event], int]:
        """Return the whole events after a byte offset, and the offset to go on from."""
        try:
            with self.path.open("rb") as file:
                file.seek(offset)
                data = file.read()
        except FileNotFoundError:
            return [], offset
        whole = data[: data.rfind(b"\n") + 1]
        events = []
        for line in filter(None, whole.splitlines()):
            with suppress(ValueError, TypeError, KeyError):
                events.append(_event(json.loads(line)))
        return events, offset + len(whole)


def _event(fields: dict[str, Any]) -> Event:
    if fields.get("scores"):
        fields["scores"] = Scores(**fields["scores"])
    return _KINDS[fields.pop("event")](**fields)
