"""Showing how far a long preparation has come."""

import sys
from collections.abc import Iterable
from typing import Any

from tqdm import tqdm


def progress(items: Iterable[Any] | None, doing: str, unit: str, total: int | None = None) -> Any:
    """Return a bar on stderr, which appears only if the work takes over two seconds."""
    seconds = 0.2 if sys.stderr.isatty() else 10
    return tqdm(
        items, doing, total, unit=unit, unit_scale=unit == "B", delay=2, mininterval=seconds
    )
