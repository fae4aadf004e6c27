"""Writing files so that a crash or a full disk leaves the old content or the new, never half."""

import errno
import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a draft to write, which takes the place of `path` if the block succeeds."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{uuid.uuid4().hex[:8]}.{path.name}")
    try:
        yield draft
        with draft.open("rb+") as file:
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def file_stamp(path: Path) -> tuple[str, int, int]:
    """Return what changes when a file is rewritten or replaced, without reading it."""
    status = path.stat()
    return str(path.resolve()), status.st_size, status.st_mtime_ns


def is_disk_full(error: BaseException | None) -> bool:
    """Tell whether a full disk or quota is behind an error, however a library wrapped it."""
    if error is None:
        return False
    reasons = (os.strerror(errno.ENOSPC), os.strerror(errno.EDQUOT))
    return any(reason in str(error) for reason in reasons) or is_disk_full(error.__context__)
