"""Prepared data on disk, built once and shared by every worker and study."""

import os
import shutil
from collections.abc import Callable
from pathlib import Path

from filelock import FileLock
from platformdirs import user_cache_path


def cache_root() -> Path:
    """Return `$OODBENCH_CACHE`, or else the user's cache folder. Data folders may be read-only."""
    return Path(os.environ.get("OODBENCH_CACHE") or user_cache_path("oodbench") / "prepared")


def cached(key: str, build: Callable[[Path], None]) -> Path:
    """Return the folder for `key`, which `build` fills first if there is none.

    `key` must cover all that decides the content. A folder appears only once it is whole, and
    a second process that wants it waits for the first.
    """
    folder = cache_root() / key
    if folder.is_dir():
        return folder
    folder.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(folder.with_name(f"{folder.name}.lock")):
        if not folder.is_dir():
            draft = folder.with_name(f"{folder.name}.draft")
            shutil.rmtree(draft, ignore_errors=True)
            draft.mkdir()
            try:
                build(draft)
                for path in filter(Path.is_file, draft.rglob("*")):
                    with path.open("rb+") as file:
                        os.fsync(file.fileno())
                draft.rename(folder)
            finally:
                shutil.rmtree(draft, ignore_errors=True)
    return folder
