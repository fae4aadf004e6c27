"""Workers on this machine, reachable only over loopback and with this run's own key."""

import logging
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from tempfile import TemporaryDirectory
from typing import Any

import dask
import psutil
from distributed import Client, Nanny, Scheduler, Security, SpecCluster
from distributed.system import MEMORY_LIMIT

from oodbench.cluster.dask_pool import CONFIG, DaskPool

_BYTES_PER_WORKER = 4 * 2**30
_THREAD_VARIABLES = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS")


def default_workers(gpus: int, runnable: int) -> int:
    """Return one worker per GPU, or else as many as cores, memory and the study allow."""
    by_cores = _cores() // (fixed_threads(os.environ) or 1)
    return max(1, min(runnable, gpus or min(by_cores, MEMORY_LIMIT // _BYTES_PER_WORKER)))


def fixed_threads(environ: Mapping[str, str]) -> int | None:
    first = environ.get("OMP_NUM_THREADS", "").split(",")[0]
    return int(first) if first.isdecimal() and int(first) > 0 else None


def worker_environments(
    workers: int, gpus: int, environ: Mapping[str, str]
) -> list[dict[str, str]]:
    """Share out the cores and the `gpus` that `CUDA_VISIBLE_DEVICES` leaves visible."""
    threads = fixed_threads(environ) or max(1, _cores() // workers)
    visible = environ.get("CUDA_VISIBLE_DEVICES")
    names = [str(i) for i in range(gpus)] if visible is None else visible.split(",")[:gpus]
    return [
        dict.fromkeys(_THREAD_VARIABLES, str(threads))
        | {"CUDA_VISIBLE_DEVICES": names[i % len(names)].strip() if names else ""}
        for i in range(workers)
    ]


@contextmanager
def local_cluster(workers: int, gpus: int) -> Iterator[Client]:
    """Start workers, and stop them on the way out. They also exit if this process is killed."""
    security = Security.temporary()
    private: dict[str, Any] = {
        "host": "127.0.0.1",
        "protocol": "tls",
        "security": security,
        "dashboard": False,
        "dashboard_address": "127.0.0.1:0",
    }
    environ = dict(os.environ)
    with dask.config.set(CONFIG), TemporaryDirectory(prefix="oodbench-") as scratch:
        options = private | {
            "nthreads": 1,
            "memory_limit": 0,
            "local_directory": scratch,
            "silence_logs": logging.CRITICAL,
            "preload": ["oodbench.cluster.preload"],
        }
        nannies = {
            i: {"cls": Nanny, "options": options | {"env": env}}
            for i, env in enumerate(worker_environments(workers, gpus, environ))
        }
        with (
            SpecCluster(
                nannies,
                {"cls": Scheduler, "options": private},
                security=security,
                silence_logs=logging.CRITICAL,
            ) as cluster,
            Client(cluster, security=security, set_as_default=False) as client,
        ):
            try:
                yield client
            except BaseException:
                _kill(cluster)
                raise


@contextmanager
def local_pool(workers: int, gpus: int) -> Iterator[DaskPool]:
    with local_cluster(workers, gpus) as client:
        yield DaskPool(client, workers)


def _kill(cluster: SpecCluster) -> None:
    """End the workers now. Dask would wait for their trials, which resume anyway."""
    from distributed.core import Status

    for nanny in cluster.workers.values():
        nanny.status = Status.closing_gracefully  # or it would start another
        with suppress(psutil.Error):
            if nanny.pid:
                psutil.Process(nanny.pid).kill()


def _cores() -> int:
    from dask.system import CPU_COUNT

    return CPU_COUNT
