"""Prepared data on disk, built once, shared by every worker and study, and checked when read."""

import inspect
import json
import os
import shutil
import sys
import time
import uuid
import zlib
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import cache, partial
from pathlib import Path
from typing import Any, TypeVar

from filelock import FileLock, Timeout
from platformdirs import user_cache_path

from oodbench.cluster.lease import leased
from oodbench.util.errors import UserError
from oodbench.util.hashing import digest

T = TypeVar("T")
Build = Callable[[Path], None]
_Stamps = dict[str, tuple[int, int, int] | None]

_CHECKSUMS = ".checksums.json"
_ATTEMPTS = 3

_checked: dict[Path, _Stamps] = {}
"""How each entry's files stood when this process found their checksums right."""


def cache_root() -> Path:
    """Return `$OODBENCH_CACHE`, or else the user's cache folder. Data folders may be read-only."""
    return Path(os.environ.get("OODBENCH_CACHE") or user_cache_path("oodbench") / "prepared")


def cached(key: str, build: Build) -> Path:
    """Return the folder for `key`, which `build` fills first if it is absent or damaged.

    `key` must cover all that decides the content, apart from `build`'s own code. A folder appears
    only once it is whole, and a second process that wants it waits for the first.
    """
    return read_cached(key, build, lambda folder: folder)


def read_cached(key: str, build: Build, read: Callable[[Path], T]) -> T:
    """Return what `read` makes of `cached`'s folder, again if the folder changed meanwhile.

    After the first call this only looks at the files' sizes and times, so it suits every batch.
    """
    folder = _folder(key, build)
    for _ in range(_ATTEMPTS):
        if not (before := _sound(folder) or _fill(folder, build)):
            continue
        try:
            result = read(folder)
        except Exception:
            if _stamps(folder, before) == before:
                raise
        else:
            if _stamps(folder, before) == before:
                return result
    raise UserError(
        f"{folder} keeps being changed or deleted while it is in use. "
        "Set OODBENCH_CACHE to a folder that is left alone."
    )


def is_cached(key: str, build: Build) -> bool:
    return _folder(key, build).is_dir()


def fill_unless_busy(key: str, build: Build) -> None:
    """Do as `cached` does, unless another process is at it. Several can so share out some work."""
    if not is_cached(key, build):
        with suppress(Timeout):
            with FileLock(_lock(folder := _folder(key, build)), timeout=0):
                pass  # it is free
            _fill(folder, build)


def discard(key: str, build: Build) -> None:
    folder = _folder(key, build)
    shutil.rmtree(folder, ignore_errors=True)
    _lock(folder).unlink(missing_ok=True)


def code_stamp(code: Any) -> str:
    """Identify the source of a function or class: its file, and its neighbours in a package."""
    while isinstance(code, partial):
        code = code.func
    try:
        return _source_stamp(inspect.getfile(code))
    except (OSError, TypeError):  # it was typed at a prompt, or is not Python
        return digest()


@cache
def _source_stamp(name: str) -> str:
    file = Path(name)
    files = sorted(file.parent.glob("*.py")) if file.with_name("__init__.py").exists() else [file]
    return digest([path.read_bytes() for path in files])


def _folder(key: str, build: Build) -> Path:
    return cache_root() / f"{key}-{code_stamp(build)[:8]}"


def _lock(folder: Path) -> Path:
    return folder.with_name(f"{folder.name}.lock")


def _sound(folder: Path) -> _Stamps | None:
    """Return the stamps of a folder's files if they are as they were written."""
    if (known := _checked.get(folder)) and _stamps(folder, known) == known:
        return known
    try:
        written = json.loads((folder / _CHECKSUMS).read_bytes())
        stamps = _stamps(folder, [_CHECKSUMS, *written])
        if any(_checksum(folder / name) != checksum for name, checksum in written.items()):
            return None
    except (OSError, ValueError):
        return None
    _checked[folder] = stamps
    return stamps


def _fill(folder: Path, build: Build) -> _Stamps | None:
    """Build a folder and return its stamps, or None if the cache was purged meanwhile."""
    folder.parent.mkdir(parents=True, exist_ok=True)
    with leased(_lock(folder)):
        if stamps := _sound(folder):
            return stamps
        if folder.exists():
            print(f"{folder} is damaged, and is being made again.", file=sys.stderr)
        for stale in folder.parent.iterdir():
            if stale == folder or stale.name.startswith(f"{folder.name}.draft"):
                shutil.rmtree(stale, ignore_errors=True)
        # A purge takes the lock too, after which two processes could build at once.
        draft = folder.with_name(f"{folder.name}.draft-{uuid.uuid4().hex[:8]}")
        draft.mkdir()
        (draft / _CHECKSUMS).touch()
        try:
            build(draft)
            stamps = _seal(draft)
            draft.rename(folder)
        except OSError:
            if (draft / _CHECKSUMS).exists() and not folder.exists():
                raise
            return None
        finally:
            shutil.rmtree(draft, ignore_errors=True)
    _checked[folder] = stamps
    return stamps


def _seal(draft: Path) -> _Stamps:
    """Record the checksums of a draft's files, and see them onto the disk."""
    files = {str(path.relative_to(draft)): path for path in draft.rglob("*") if path.is_file()}
    written = {name: _checksum(path) for name, path in files.items() if name != _CHECKSUMS}
    with (draft / _CHECKSUMS).open("r+") as listing:  # which fails if a purge took it
        json.dump(written, listing)
    earlier = time.time() - 2  # so that a write within the same tick of the clock shows
    for path in files.values():
        with path.open("rb+") as file:
            os.fsync(file.fileno())
        os.utime(path, (earlier, earlier))
    return _stamps(draft, files)


def _stamps(folder: Path, names: Iterable[str]) -> _Stamps:
    stamps: _Stamps = dict.fromkeys(names)
    for name in stamps:
        with suppress(OSError):
            status = (folder / name).stat()
            stamps[name] = status.st_ino, status.st_size, status.st_mtime_ns
    return stamps


def _checksum(path: Path) -> list[int]:
    with path.open("rb") as file:
        checksum = 0
        while block := file.read(2**20):
            checksum = zlib.crc32(block, checksum)
        return [file.tell(), checksum]
