"""Trials on Dask workers, and the private scheduler that oodbench starts for them."""

import logging
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError, Future
from contextlib import contextmanager, suppress
from typing import Any

import dask
from distributed import Client, KilledWorker, Scheduler, Security, SpecCluster, get_worker

from oodbench.cluster.forking import START_METHOD
from oodbench.cluster.pool import WorkerLostError, WorkerUnfitError
from oodbench.util.errors import UserError

PRELOAD = "oodbench.cluster.preload"
CONFIG = {
    # Until the preload closes Dask's HTTP port, there is nothing behind it.
    "distributed.scheduler.http.routes": [],
    "distributed.worker.http.routes": [],
    "distributed.scheduler.allowed-failures": 0,  # the driver counts attempts
    "distributed.scheduler.worker-ttl": "15 minutes",
    "distributed.worker.multiprocessing-method": START_METHOD,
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
    def __init__(self, client: Client, slots: Callable[[], int]) -> None:
        self._client, self._slots = client, slots
        logging.getLogger("distributed").setLevel(logging.CRITICAL)

    def slots(self) -> int:
        if self._client.status != "running":
            raise UserError("The scheduler has gone away. The same command continues the study.")
        return self._slots()

    def submit(self, function: Callable[..., Any], job: Any) -> Future[Any]:
        result: Future[Any] = Future()

        def relay(task: Any) -> None:
            try:
                result.set_result(task.result())
            except (KilledWorker, CancelledError) as error:
                result.set_exception(WorkerLostError(str(error)))
            except BaseException as error:
                if isinstance(error, WorkerUnfitError):
                    with suppress(Exception):  # it may have left already
                        self._client.retire_workers([error.worker], close_workers=True)
                result.set_exception(error)

        self._client.submit(_on_worker, function, job, pure=False).add_done_callback(relay)
        return result


def _on_worker(function: Callable[..., Any], job: Any) -> Any:
    try:
        return function(job)
    except WorkerUnfitError as error:
        error.worker = get_worker().address
        raise


def listening(host: str, security: Security) -> dict[str, Any]:
    """Return the options of a server that only holders of this run's key can reach."""
    return {
        "host": host,
        "protocol": "tls",
        "security": security,
        "dashboard": False,
        "dashboard_address": "127.0.0.1:0",
        "preload": [PRELOAD],
    }


@contextmanager
def private_cluster(
    host: str, security: Security, workers: dict[int, Any] | None = None
) -> Iterator[Client]:
    """Start a scheduler in this process, so that workers end when it does."""
    scheduler = {"cls": Scheduler, "options": listening(host, security)}
    with (
        dask.config.set(CONFIG),
        SpecCluster(
            workers, scheduler, security=security, silence_logs=logging.CRITICAL
        ) as cluster,
        Client(cluster, security=security, set_as_default=False) as client,
    ):
        yield client
