"""Showing how far a long preparation has come."""

import sys
import threading
from collections.abc import Iterable
from typing import Any
from weakref import WeakSet

from tqdm import tqdm

# Its own lock is a system semaphore, which Python reports as leaked when a worker is stopped.
tqdm.set_lock(threading.RLock())
_bars: WeakSet[Any] = WeakSet()


def progress(items: Iterable[Any] | None, doing: str, unit: str, total: int | None = None) -> Any:
    """Return a bar on stderr, which appears only if the work takes over two seconds."""
    bar = tqdm(items, doing, total, unit=unit, unit_scale=unit == "B", delay=2, miniters=1)
    if not sys.stderr.isatty():
        bar.mininterval = 10  # a log keeps every update
    _bars.add(bar)
    return bar


def progress_made() -> float:
    """Return a number that changes whenever one of this process's bars moves."""
    return sum(bar.n for bar in list(_bars))
