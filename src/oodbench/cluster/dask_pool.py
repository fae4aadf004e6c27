"""Trials on Dask workers."""

import logging
from collections.abc import Callable
from concurrent.futures import CancelledError, Future
from typing import Any

from distributed import Client, KilledWorker

from oodbench.cluster.pool import WorkerLostError

CONFIG = {
    # Dask serves plain HTTP even beside TLS. With no routes there is nothing behind it.
    "distributed.scheduler.http.routes": [],
    "distributed.worker.http.routes": [],
    "distributed.scheduler.allowed-failures": 0,  # the driver counts attempts
    "distributed.scheduler.worker-ttl": "30 minutes",
    "distributed.worker.daemon": False,  # or a trial could start no process of its own
    "distributed.worker.profile.enabled": False,
    "distributed.admin.tick.limit": "1 day",
    "distributed.admin.tick.interval": "1s",
    "distributed.admin.system-monitor.interval": "30s",
    "distributed.admin.system-monitor.gil.enabled": False,
    "distributed.diagnostics.nvml": False,
    "distributed.diagnostics.computations.max-history": 0,
    "distributed.nanny.pre-spawn-environ": {},  # Dask's would pin one thread and trim memory
}


class DaskPool:
    def __init__(self, client: Client, expected: int = 0) -> None:
        self._client, self._expected = client, expected
        logging.getLogger("distributed").setLevel(logging.CRITICAL)

    def slots(self) -> int:
        return self._expected or len(self._client.nthreads())

    def submit(self, function: Callable[..., Any], job: Any) -> Future[Any]:
        result: Future[Any] = Future()

        def relay(task: Any) -> None:
            try:
                result.set_result(task.result())
            except (KilledWorker, CancelledError) as error:
                result.set_exception(WorkerLostError(str(error)))
            except BaseException as error:
                result.set_exception(error)

        self._client.submit(function, job, pure=False).add_done_callback(relay)
        return result
