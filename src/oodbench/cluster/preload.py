"""Runs in each scheduler and worker that oodbench starts."""

import signal
from typing import Any

from distributed import Worker


def dask_setup(server: Any) -> None:
    # Dask always opens a plain HTTP port, even beside TLS and without a dashboard.
    server.http_server.stop()
    if isinstance(server, Worker):
        # Ctrl-C reaches the whole process group. The driver decides what happens to workers.
        signal.signal(signal.SIGINT, signal.SIG_IGN)
