"""Workers on this machine, reachable only over loopback and with this run's own key."""

import logging
import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from tempfile import TemporaryDirectory

import psutil
from dask.system import CPU_COUNT
from distributed import Nanny, Security
from distributed.core import Status
from distributed.system import MEMORY_LIMIT

from oodbench.cluster.dask_pool import DaskPool, listening, private_cluster
from oodbench.cluster.pool import Demand, fixed_threads

_BYTES_PER_WORKER = 4 * 2**30
_SMALL_PER_GPU = 4
THREAD_VARIABLES = (
    "OMP_NUM_THREADS",
    "MKL_NUM_THREADS",
    "OPENBLAS_NUM_THREADS",
    "TORCHINDUCTOR_COMPILE_THREADS",
)


def default_workers(gpus: int, demand: Demand) -> int:
    """Return as many as cores, memory and the study allow, and at least one for each GPU."""
    workers = min(CPU_COUNT // (fixed_threads(os.environ) or 1), MEMORY_LIMIT // _BYTES_PER_WORKER)
    if gpus:
        workers = gpus * (max(1, min(workers // gpus, _SMALL_PER_GPU)) if demand.small else 1)
    return max(1, min(workers, demand.runnable))


def threads_per_worker(workers: int, environ: Mapping[str, str]) -> int:
    return fixed_threads(environ) or max(1, CPU_COUNT // workers)


def worker_environments(
    workers: int, gpus: int, environ: Mapping[str, str]
) -> list[dict[str, str]]:
    """Share out the cores and the `gpus` that `CUDA_VISIBLE_DEVICES` leaves visible."""
    threads = threads_per_worker(workers, environ)
    visible = environ.get("CUDA_VISIBLE_DEVICES")
    names = [str(i) for i in range(gpus)] if visible is None else visible.split(",")[:gpus]
    return [
        dict.fromkeys(THREAD_VARIABLES, str(threads))
        | {"CUDA_VISIBLE_DEVICES": names[i % len(names)].strip() if names else ""}
        for i in range(workers)
    ]


@contextmanager
def local_pool(workers: int, gpus: int) -> Iterator[DaskPool]:
    """Start workers, and stop them on the way out. They also exit if this process is killed."""
    security = Security.temporary()
    with TemporaryDirectory(prefix="oodbench-") as scratch:
        options = listening("127.0.0.1", security) | {
            "nthreads": 1,
            "memory_limit": 0,
            "local_directory": scratch,
            "silence_logs": logging.CRITICAL,
        }
        nannies = {
            i: {"cls": Nanny, "options": options | {"env": env}}
            for i, env in enumerate(worker_environments(workers, gpus, os.environ))
        }
        with private_cluster("127.0.0.1", security, nannies) as client:
            try:
                yield DaskPool(client)
            finally:
                _kill(client.cluster.workers.values())


def _kill(nannies: Iterable[Nanny]) -> None:
    """End the workers now. Dask would wait for their trials, which resume anyway."""
    for nanny in nannies:
        nanny.status = Status.closing_gracefully  # or it would start another
        with suppress(psutil.Error):
            if nanny.pid:
                psutil.Process(nanny.pid).kill()
