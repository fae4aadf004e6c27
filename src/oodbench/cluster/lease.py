"""A lock on work in a shared folder, which a stopped process cannot keep for ever.

The system frees a dead process's lock, but not that of one which is suspended, or whose host is.
So the holder also keeps rewriting a file. A process that sees it stand still takes the lock over,
and the old holder, should it wake, ends itself.
"""

import os
import secrets
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import BaseFileLock, FileLock, Timeout

BEAT_SECONDS = 10.0
PATIENCE_SECONDS = 300.0


@contextmanager
def leased(path: Path) -> Iterator[None]:
    """Hold the lock at `path`, after waiting for any holder that shows signs of life."""
    pulse, token, done = path.with_suffix(".pulse"), secrets.token_hex(8), threading.Event()
    lock = _acquire(path, pulse)
    beating = threading.Thread(target=_beat, args=(pulse, token, done), daemon=True)
    beating.start()
    try:
        pulse.write_text(token)
        yield
    finally:
        done.set()
        beating.join()
        pulse.unlink(missing_ok=True)
        lock.release()


def _acquire(path: Path, pulse: Path) -> BaseFileLock:
    seen, since = None, time.monotonic()
    while True:
        lock = FileLock(path)
        with suppress(Timeout):
            lock.acquire(timeout=BEAT_SECONDS)
            return lock
        # Contents are compared, as two hosts' clocks need not agree.
        if (now := _read(pulse)) != seen:
            seen, since = now, time.monotonic()
        elif time.monotonic() - since > PATIENCE_SECONDS:
            path.unlink(missing_ok=True)  # the old lock stays with the old file
            since = time.monotonic()


def _beat(pulse: Path, token: str, done: threading.Event) -> None:
    beaten = time.monotonic()
    while not done.wait(BEAT_SECONDS):
        # Whoever took over may have finished since, and left no file.
        holder, absent = _read(pulse), time.monotonic() - beaten > PATIENCE_SECONDS
        beaten = time.monotonic()
        if (holder or absent) and not holder.startswith(token):
            os._exit(1)  # at once: the work is another's now, and must not be written twice
        with suppress(OSError):  # the work itself will meet a full disk or a lost mount
            pulse.write_text(f"{token} {beaten}")


def _read(pulse: Path) -> str:
    try:
        return pulse.read_text()
    except OSError:
        return ""
