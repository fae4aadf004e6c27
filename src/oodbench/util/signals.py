"""Ctrl-C and SIGTERM."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any


@contextmanager
def signals_deferred() -> Iterator[None]:
    """Hold them back until the block ends, as DuckDB would turn them into errors of its own."""
    received: list[int] = []
    try:
        with _handling(lambda number, _: received.append(number), signal.SIGINT, signal.SIGTERM):
            yield
    finally:
        if received:
            signal.raise_signal(received[0])


@contextmanager
def termination_as_interrupt() -> Iterator[None]:
    """Let SIGTERM, which schedulers and `kill` send, tidy up as Ctrl-C does."""
    with _handling(signal.default_int_handler, signal.SIGTERM):
        yield


@contextmanager
def _handling(handler: Any, *numbers: int) -> Iterator[None]:
    in_main = threading.current_thread() is threading.main_thread()
    before = {number: signal.signal(number, handler) for number in numbers if in_main}
    try:
        yield
    finally:
        for number, earlier in before.items():
            signal.signal(number, earlier)
