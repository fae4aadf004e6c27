"""A trial's journal: the worker appends events, and the driver copies them into the database.

Every attempt at a trial repeats the checkpoints that it keeps, so `Attempt` voids all before it.
Each line has a checksum of its attempt so far. After a line that is lost or damaged, no other
counts, so a damaged attempt never ends.
"""

import json
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from oodbench.store.predictions import PREDICTIONS
from oodbench.store.records import Attempt, Checkpoint, Event, Progress, Scores, TrialResult
from oodbench.util.hashing import file_digest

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
_HEAD = b'{"check": "%08x", '
_HEAD_LENGTH = len(_HEAD % 0)


def trial_folder(study: Path, trial_id: str) -> Path:
    return study / "trials" / trial_id


@dataclass(frozen=True)
class Position:
    """How far a journal has been read."""

    offset: int = 0
    check: int = 0


@dataclass(frozen=True)
class Delivery:
    """An ended attempt, whole. A network's file system may show its files to others only later."""

    result: TrialResult
    journal: bytes = b""
    end: Position = Position()
    predictions: bytes | None = None
    weights_digest: str | None = None


class Journal:
    def __init__(self, folder: Path, on_write: Callable[[], None] | None = None) -> None:
        self.path = folder / JOURNAL
        self._on_write = on_write
        self._check = 0

    def write(self, event: Event) -> None:
        fields = {"event": _NAMES[type(event)], **vars(event)}
        if isinstance(event, TrialResult) and event.status == "done":
            fields["files"] = self._digests()
        body = json.dumps(fields, default=vars).encode()[1:]
        self._check = _chained(body, self._check)
        # The line break comes first too, to cut off a line that a killed attempt left open.
        with self.path.open("ab") as file:
            file.write(b"\n" + _HEAD % self._check + body + b"\n")
        if self._on_write:
            self._on_write()

    def read(self, since: Position | None = None) -> tuple[list[Event], Position]:
        """Return the sound events after a position, and the position to go on from."""
        since = since or Position()
        return parse(self._bytes(since.offset), since)

    def deliver(self, result: TrialResult) -> Delivery | None:
        """Return the attempt that ended so, or None if its files are not what was written."""
        data = self._bytes()
        lines, end = _sound_lines(data, Position())
        last = json.loads(lines[-1]) if lines else {}
        if (last.get("event"), last.get("status")) != ("end", result.status):
            return None
        if (files := last.get("files", {})) and files != self._digests():
            return None
        predictions = (
            self.path.with_name(PREDICTIONS).read_bytes() if PREDICTIONS in files else None
        )
        return Delivery(result, data, end, predictions, files.get(WEIGHTS))

    def _bytes(self, offset: int = 0) -> bytes:
        try:
            with self.path.open("rb") as file:
                file.seek(offset)
                return file.read()
        except FileNotFoundError:
            return b""

    def _digests(self) -> dict[str, str]:
        paths = map(self.path.with_name, (WEIGHTS, PREDICTIONS))
        return {path.name: file_digest(path) for path in paths if path.exists()}


def parse(data: bytes, since: Position) -> tuple[list[Event], Position]:
    """Read the bytes that follow a position in a journal."""
    lines, end = _sound_lines(data, since)
    return [_event(json.loads(line)) for line in lines], end


def _sound_lines(data: bytes, since: Position) -> tuple[list[bytes], Position]:
    whole, check, lines = data[: data.rfind(b"\n") + 1], since.check, []
    for line in whole.split(b"\n"):
        following = _chained(line[_HEAD_LENGTH:], check)
        if line.startswith(_HEAD % following):
            lines.append(line)
            check = following
    return lines, Position(since.offset + len(whole), check)


def _chained(body: bytes, check: int) -> int:
    return zlib.crc32(body, 0 if body.startswith(b'"event": "begin"') else check)


def _event(fields: dict[str, Any]) -> Event:
    own = {key: value for key, value in fields.items() if key not in ("check", "event", "files")}
    if own.get("scores"):
        own["scores"] = Scores(**own["scores"])
    return _KINDS[fields["event"]](**own)
