"""Starting workers quickly. One process imports torch, and each worker is a fork of it."""

import multiprocessing.forkserver
import multiprocessing.resource_tracker
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import psutil

START_METHOD = "forkserver" if sys.platform == "linux" else "spawn"


@contextmanager
def warming_up() -> Iterator[None]:
    """Begin a worker's imports now, beside the driver's own. They start no CUDA context."""
    if START_METHOD != "forkserver":
        yield
        return
    multiprocessing.set_forkserver_preload(["oodbench.cluster.template"])
    multiprocessing.resource_tracker.ensure_running()
    others = set(psutil.Process().children())
    # Ctrl-C reaches the whole process group, and a signal ignored now stays so in the child.
    handler = signal.signal(signal.SIGINT, signal.SIG_IGN)
    multiprocessing.forkserver.ensure_running()
    signal.signal(signal.SIGINT, handler)
    started = set(psutil.Process().children()) - others
    try:
        yield
    finally:
        for server in started:  # it may still be importing, for a study that needed no worker
            with suppress(psutil.NoSuchProcess):
                server.kill()
