"""A pool of processes that write down each training that they start."""

import multiprocessing
import os
import time
from concurrent.futures import ProcessPoolExecutor

from oodbench.engine.trainer.stage import Stage


def logging_run(log, pause=0.0):
    """Return `Stage.run`, made to append its process id to `log`."""
    original = Stage.run

    def run(self, *arguments, **options):
        with log.open("a") as file:
            file.write(f"{os.getpid()}\n")
        time.sleep(pause)
        return original(self, *arguments, **options)

    return run


class TogetherPool(ProcessPoolExecutor):
    """No trial begins until every worker has one, and each training lasts long enough to meet."""

    def __init__(self, workers, log):
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(["oodbench.engine.worker.trial", "torch._dynamo"])
        super().__init__(workers, context, _start, (log, context.Barrier(workers)))
        self.workers = workers

    def slots(self):
        return self.workers


def _start(log, barrier):
    Stage.run = logging_run(log, pause=0.2)
    barrier.wait(timeout=120)
