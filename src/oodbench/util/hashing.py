"""Hashes that are the same in every process and on every machine."""

import hashlib
import json
from pathlib import Path
from typing import Any


def digest(*parts: Any) -> str:
    """Return 16 hex digits that identify JSON-like values and arrays, by content."""
    text = json.dumps(parts, sort_keys=True, default=_encode)
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def file_digest(path: Path) -> str:
    """Return a file's SHA-256, as `sha256sum` prints it."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def derive_seed(*parts: Any) -> int:
    """Return a 63-bit seed for the random stream that `parts` name."""
    return int(digest(*parts), 16) >> 1


def _encode(value: Any) -> Any:
    if not hasattr(value, "dtype"):
        return str(value)
    if value.dtype.hasobject or value.ndim == 0:
        return value.tolist()
    return [str(value.dtype), value.shape, hashlib.sha256(value.ravel().data).hexdigest()]
