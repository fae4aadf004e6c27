"""One process at a time writes a study. The system drops the lock when that process ends."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from oodbench.util.errors import UserError

_LOCK = "driver.lock"


@contextmanager
def owning(folder: Path) -> Iterator[None]:
    folder.mkdir(parents=True, exist_ok=True)
    try:
        lock = FileLock(folder / _LOCK).acquire(timeout=1)  # `is_running` holds it for a moment
    except Timeout:
        raise _taken(folder) from None
    with lock:
        yield


def is_running(folder: Path) -> bool:
    if not (folder / _LOCK).exists():
        return False
    try:
        with FileLock(folder / _LOCK, timeout=0):
            return False
    except Timeout:
        return True
    except OSError:  # someone else's study, which this user cannot lock
        return False


def refuse_if_running(folder: Path) -> None:
    if is_running(folder):
        raise _taken(folder)


def _taken(folder: Path) -> UserError:
    return UserError(
        f"Another oodbench is running the study in {folder}. "
        "Stop it, or name another folder with --out."
    )
