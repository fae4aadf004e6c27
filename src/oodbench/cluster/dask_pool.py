"""Trials on Dask workers, and the private scheduler that oodbench starts for them."""

import logging
import os
import platform
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import CancelledError, Future
from contextlib import contextmanager, suppress
from typing import Any

import dask
from distributed import Client, KilledWorker, Scheduler, Security, SpecCluster, get_worker
from distributed.comm import get_address_host

from oodbench.cluster.forking import START_METHOD
from oodbench.cluster.pool import DeviceFaultError, Whereabouts, WorkerLostError, WorkerUnfitError
from oodbench.util.errors import UserError

PRELOAD = "oodbench.cluster.preload"
CONFIG = {
    # Until the preload closes Dask's HTTP port, there is nothing behind it.
    "distributed.scheduler.http.routes": [],
    "distributed.worker.http.routes": [],
    "distributed.scheduler.allowed-failures": 0,  # the driver counts attempts
    "distributed.comm.timeouts.tcp": "30s",  # until a host that is cut off is noticed
    "distributed.scheduler.worker-ttl": "5 minutes",  # and a process that has stopped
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
    def __init__(self, client: Client) -> None:
        self._client = client
        self._faults: dict[tuple[str | None, ...], str] = {}  # by GPU
        logging.getLogger("distributed").setLevel(logging.CRITICAL)

    def slots(self) -> int:
        if self._client.status != "running":
            raise UserError("The scheduler has gone away. The same command continues the study.")
        return len(self._addresses())

    def expects_workers(self) -> bool:
        return False

    def submit(self, function: Callable[..., Any], job: Any) -> Future[Any]:
        result: Future[Any] = Future()

        def relay(task: Any) -> None:
            try:
                result.set_result(task.result())
            except (KilledWorker, CancelledError) as error:
                result.set_exception(WorkerLostError(str(error)))
            except BaseException as error:
                if isinstance(error, WorkerUnfitError) and error.worker:
                    with suppress(Exception):  # it may have left already
                        self._set_aside(error.worker, error)
                result.set_exception(error)

        task = self._client.submit(_on_worker, function, job, dict(self._faults), pure=False)
        task.add_done_callback(relay)
        return result

    def _addresses(self) -> list[str]:
        own = self._client.cluster
        return list(own.scheduler.workers if own else self._client.nthreads())

    def _set_aside(self, worker: Whereabouts, error: WorkerUnfitError) -> None:
        leaving = {worker.address}
        if isinstance(error, DeviceFaultError):
            self._faults[worker.gpu] = str(error)
            host = get_address_host(worker.address)
            near = [a for a in self._addresses() if get_address_host(a) == host]
            gpus = self._client.run(_gpu, workers=near, on_error="ignore")
            leaving |= {address for address, gpu in gpus.items() if tuple(gpu) == worker.gpu}
        self._client.retire_workers(list(leaving), close_workers=True)


def _on_worker(
    function: Callable[..., Any], job: Any, faults: Mapping[tuple[str | None, ...], str]
) -> Any:
    try:
        if fault := faults.get(_gpu()):  # this worker was started onto it since
            raise DeviceFaultError(fault)
        return function(job)
    except WorkerUnfitError as error:
        node = os.environ.get("SLURMD_NODENAME")
        error.worker = Whereabouts(get_worker().address, _gpu(), node)
        raise


def _gpu() -> tuple[str | None, ...]:
    """SLURM may number each job's GPUs from 0."""
    return platform.node(), *map(os.environ.get, ("SLURM_JOB_ID", "CUDA_VISIBLE_DEVICES"))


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
    host: str, security: Security, workers: dict[int, Any] | None = None, port: int = 0
) -> Iterator[Client]:
    """Start a scheduler in this process, so that workers end when it does."""
    scheduler = {"cls": Scheduler, "options": listening(host, security) | {"port": port}}
    with dask.config.set(CONFIG):
        try:
            cluster = SpecCluster(
                workers, scheduler, security=security, silence_logs=logging.CRITICAL
            )
        except RuntimeError as error:
            cause: BaseException = error
            while cause.__cause__:
                cause = cause.__cause__
            if not isinstance(cause, OSError):
                raise
            raise UserError(
                f"The scheduler cannot listen at {host}, port {port}: {cause}"
            ) from None
        with cluster, Client(cluster, security=security, set_as_default=False) as client:
            yield client
