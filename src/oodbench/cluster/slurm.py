"""Workers as SLURM jobs. A job that ends, for its wall time or any other reason, is replaced."""

import itertools
import os
import shlex
import shutil
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from dask_jobqueue.slurm import SLURMJob
from distributed import Client, Security

from oodbench.cluster.dask_pool import CONFIG, PRELOAD, DaskPool, private_cluster
from oodbench.cluster.description import Slurm
from oodbench.cluster.local import THREAD_VARIABLES
from oodbench.cluster.pool import fixed_threads
from oodbench.util.errors import UserError

_POLL_SECONDS = 15.0
_MAX_STILLBORN = 3


@contextmanager
def slurm_pool(slurm: Slurm, runnable: int, folder: Path) -> Iterator[DaskPool]:
    """Submit jobs, and cancel them on the way out. `folder` is shared with the nodes."""
    if not shutil.which("sbatch"):
        raise UserError("There is no sbatch here. Run this on one of the cluster's login nodes.")
    security = Security.temporary()
    logs = folder.resolve() / "slurm"
    logs.mkdir(parents=True, exist_ok=True)
    for stale in logs.glob("keys-*"):
        shutil.rmtree(stale)
    with (
        TemporaryDirectory(prefix="keys-", dir=logs) as keys,  # only its owner can enter it
        private_cluster(slurm.host or socket.gethostname(), security) as client,
    ):
        jobs = _Jobs(client, slurm, min(slurm.jobs, runnable), logs, _key_options(security, keys))
        try:
            yield DaskPool(client, jobs.maintain)
        finally:
            jobs.cancel()


class _Jobs:
    def __init__(
        self, client: Client, slurm: Slurm, wanted: int, logs: Path, key_options: list[str]
    ) -> None:
        self._client, self._slurm, self._wanted = client, slurm, wanted
        self._logs, self._key_options = logs, key_options
        self._names = (f"oodbench-{i}" for i in itertools.count())
        self._queued: dict[str, str] = {}  # worker name by job id
        self._arrived: set[str] = set()
        self._stillborn = 0
        self._poll_at = 0.0

    def maintain(self) -> int:
        """Top up the queue, and return how many workers are connected."""
        workers = list(self._client.cluster.scheduler.workers.values())
        self._arrived |= {worker.name for worker in workers}
        if time.monotonic() >= self._poll_at:
            self._poll_at = time.monotonic() + _POLL_SECONDS
            self._forget_ended()
            while len(self._queued) < self._wanted and self._submit():
                pass
        return len(workers)

    def cancel(self) -> None:
        if self._queued:
            subprocess.run(["scancel", *self._queued], capture_output=True, check=False)

    def _forget_ended(self) -> None:
        command = ["squeue", "--noheader", "--format=%i", f"--user={os.getuid()}"]
        listing = subprocess.run(command, capture_output=True, text=True, check=False)
        if listing.returncode:
            return  # a busy controller; nothing is known to have ended
        for job_id in self._queued.keys() - set(listing.stdout.split()):
            name = self._queued.pop(job_id)
            self._stillborn = 0 if name in self._arrived else self._stillborn + 1
            if self._stillborn >= _MAX_STILLBORN * self._wanted:
                raise UserError(
                    f"{self._stillborn} SLURM jobs in a row ended before their worker connected. "
                    f"For the cause, read {self._logs / job_id}.log"
                )

    def _submit(self) -> bool:
        name = next(self._names)
        job = self._describe(name)
        try:
            self._client.sync(job.start)
        except RuntimeError as error:
            if self._queued or self._arrived:
                return False  # a quota or a busy controller; the next poll tries again
            cause = str(error).partition("stderr:")[2].strip()
            raise UserError(f"SLURM refused the job: {cause}") from None
        self._queued[job.job_id] = name
        return True

    def _describe(self, name: str) -> SLURMJob:
        slurm = self._slurm
        variables = dict.fromkeys(THREAD_VARIABLES, str(fixed_threads(os.environ) or slurm.cpus))
        for key, value in CONFIG.items():
            variables["DASK_" + key.upper().replace(".", "__").replace("-", "_")] = repr(value)
        log = str(self._logs).replace("%", "%%") + "/%j.log"
        return SLURMJob(
            shlex.quote(self._client.scheduler.address),
            name=name,
            job_name="oodbench",
            queue=slurm.partition,
            account=slurm.account,
            walltime=slurm.walltime,
            cores=1,
            processes=1,
            job_cpu=slurm.cpus,
            memory="0",  # Dask's limit; SLURM enforces `job_mem`
            job_mem=slurm.memory.removesuffix("B"),
            nanny=False,
            death_timeout=120,
            # As the script's child, the worker could outlive a cancelled job.
            python=f"exec {shlex.quote(sys.executable)}",
            job_extra_directives=[
                f"--output={shlex.quote(log)}",
                *(["--gres=gpu:1"] if slurm.gpus else []),
                *slurm.directives,
            ],
            job_script_prologue=[
                *(f"export {key}={shlex.quote(value)}" for key, value in variables.items()),
                *slurm.setup,
            ],
            worker_extra_args=[
                *("--protocol", "tls", "--preload", PRELOAD),
                *("--no-dashboard", "--dashboard-address", "127.0.0.1:0"),
                *self._key_options,
            ],
        )


def _key_options(security: Security, folder: str) -> list[str]:
    """Write the workers' key, and return the options that name it, quoted for a shell."""
    options = []
    config = security.get_tls_config_for_role("worker")
    for part in ("ca_file", "cert", "key"):
        path = Path(folder, f"{part}.pem")
        path.touch(0o600)
        path.write_text(config[part])
        options += [f"--tls-{part.replace('_', '-')}", shlex.quote(str(path))]
    return options
