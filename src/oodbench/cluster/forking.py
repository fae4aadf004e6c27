"""Starting workers quickly. One process imports torch, and each worker is a fork of it."""

import multiprocessing.forkserver
import signal
import sys

START_METHOD = "forkserver" if sys.platform == "linux" else "spawn"


def warm_up() -> None:
    """Begin a worker's imports now, beside the driver's own. They start no CUDA context."""
    if START_METHOD == "forkserver":
        # torch.optim imports torch._dynamo on first use.
        multiprocessing.set_forkserver_preload(["distributed", "oodbench.trial", "torch._dynamo"])
        # Ctrl-C reaches the whole process group, and a signal ignored now stays so in the child.
        handler = signal.signal(signal.SIGINT, signal.SIG_IGN)
        multiprocessing.forkserver.ensure_running()
        signal.signal(signal.SIGINT, handler)
