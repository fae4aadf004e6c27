"""Runs in each scheduler and worker that oodbench starts."""

import logging
import os
import signal
import threading
from typing import Any

from distributed import Worker

_PARTING_SECONDS = 1.0


def dask_setup(server: Any) -> None:
    # Dask always opens a plain HTTP port, even beside TLS and without a dashboard.
    server.http_server.stop()
    if isinstance(server, Worker):
        # Ctrl-C reaches the whole process group. The driver decides what happens to workers.
        signal.signal(signal.SIGINT, signal.SIG_IGN)
    else:
        server.extensions["spans"] = _NoSpans()


def dask_teardown(server: Any) -> None:
    # Dask lifts `silence_logs` before a dismissed worker's last line.
    logging.getLogger("distributed.core").setLevel(logging.WARNING)
    # A worker that is cut off or dismissed would train on, and keep its trial from the next one.
    if isinstance(server, Worker) and server.active_threads:
        ending = threading.Timer(_PARTING_SECONDS, os._exit, [1])
        ending.daemon = True
        ending.start()


class _NoSpans:
    """Stands in for Dask's record of workflows, which keeps several kB of every task for ever."""

    def observe_tasks(self, *args: Any, **kwargs: Any) -> dict[str, Any]:
        return {}

    def heartbeat(self, *args: Any) -> None:
        pass
