"""One process at a time writes a study. The system drops the lock when that process ends."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from oodbench.store.database import DATABASE
from oodbench.util.errors import UserError
from oodbench.util.signals import signals_deferred, termination_as_interrupt

_LOCK = "driver.lock"
_DRAFT = ".oodbench-draft"


@contextmanager
def owning(folder: Path) -> Iterator[None]:
    folder.mkdir(parents=True, exist_ok=True)
    try:
        lock = FileLock(folder / _LOCK).acquire(timeout=1)  # `is_running` holds it for a moment
    except Timeout:
        raise _taken(folder) from None
    with lock:
        yield


@contextmanager
def drafting(folder: Path) -> Iterator[Path]:
    """Yield a folder in which to write a study, which moves into `folder` once it is whole.

    Otherwise nothing stays. What a killed process leaves, the next one removes.
    """
    made = [one for one in (folder, *folder.parents) if not one.exists()]
    draft = folder / _DRAFT
    refuse_if_running(folder)
    refuse_if_running(draft)
    shutil.rmtree(draft, ignore_errors=True)
    try:
        with termination_as_interrupt(), owning(draft):
            yield draft
            with signals_deferred():
                for path in filter(Path.exists, (draft / "trials", draft / DATABASE)):
                    path.replace(folder / path.name)
    finally:
        shutil.rmtree(draft, ignore_errors=True)
        for one in made:
            with suppress(OSError):
                one.rmdir()


def is_unused(folder: Path) -> bool:
    return not folder.exists() or all(path.name == _DRAFT for path in folder.iterdir())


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
