"""Runs in each local worker as it starts."""

import signal
from typing import Any


def dask_setup(worker: Any) -> None:
    # Ctrl-C reaches the whole process group. The driver decides what happens to workers.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
