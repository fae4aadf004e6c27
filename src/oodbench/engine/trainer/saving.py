"""A stage's state on disk, which is read back only if it is what was written."""

import hashlib
from pathlib import Path
from typing import Any, BinaryIO

import torch

from oodbench.util.files import replacing

_CHUNK = 2**20


def save(state: Any, path: Path) -> None:
    """Write torch's own format, followed by its SHA-256."""
    # Given a file, not a path, torch lets the system's own error through when the disk is full.
    with replacing(path) as draft, draft.open("w+b") as file:
        torch.save(state, file)
        file.write(_checksum(file, file.tell()))


def load(path: Path) -> Any:
    """Return what was saved, or None if the file is missing or damaged."""
    try:
        with path.open("rb") as file:
            length = path.stat().st_size - hashlib.sha256().digest_size
            if _checksum(file, length) != file.read():
                return None
    except FileNotFoundError:
        return None
    return torch.load(path, weights_only=True)


def _checksum(file: BinaryIO, length: int) -> bytes:
    file.seek(0)
    hashed = hashlib.sha256()
    for start in range(0, length, _CHUNK):
        hashed.update(file.read(min(_CHUNK, length - start)))
    return hashed.digest()
