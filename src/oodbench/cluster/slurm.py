"""Workers as SLURM jobs. A job that ends, for its wall time or any other reason, is replaced."""

import itertools
import os
import re
import shlex
import shutil
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import datetime
from pathlib import Path
from tempfile import TemporaryDirectory

from dask_jobqueue.slurm import SLURMJob
from distributed import Client, Security

from oodbench.cluster.dask_pool import CONFIG, PRELOAD, DaskPool, private_cluster
from oodbench.cluster.description import Slurm
from oodbench.cluster.local import THREAD_VARIABLES
from oodbench.cluster.pool import Whereabouts, WorkerUnfitError, fixed_threads
from oodbench.util.errors import UserError

_POLL_SECONDS = 15.0
_MAX_STILLBORN = 3
_MAX_UNFIT_NODES = 3
"""With so many, and no worker left, the fault is taken to be the whole cluster's."""
_EXCLUDE = re.compile(r"(?:^|\s)(?:--exclude[=\s]|-x)\s*(\S+)")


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
        private_cluster(slurm.host or socket.gethostname(), security, port=slurm.port) as client,
    ):
        pool = _SlurmPool(
            client, slurm, min(slurm.jobs, runnable), logs, _offer_key(security, keys)
        )
        try:
            yield pool
        finally:
            pool.cancel()


class _SlurmPool(DaskPool):
    def __init__(
        self, client: Client, slurm: Slurm, wanted: int, logs: Path, key_lines: list[str]
    ) -> None:
        super().__init__(client)
        self._slurm, self._wanted, self._logs, self._key_lines = slurm, wanted, logs, key_lines
        started = datetime.now()
        self._names = (f"{started:%Y%m%d-%H%M%S}-{i}" for i in itertools.count())
        self._queued: dict[str, str] = {}  # worker name by job id
        self._arrived: set[str] = set()
        self._unfit_nodes: list[str] = []
        self._stillborn = 0
        self._poll_at = 0.0

    def slots(self) -> int:
        """Also top up the queue."""
        connected = super().slots()
        self._arrived |= {w.name for w in list(self._client.cluster.scheduler.workers.values())}
        if time.monotonic() >= self._poll_at:
            self._poll_at = time.monotonic() + _POLL_SECONDS
            self._forget_ended()
            while len(self._queued) < self._wanted and self._submit():
                pass
        return connected

    def expects_workers(self) -> bool:
        return len(set(self._unfit_nodes)) < _MAX_UNFIT_NODES

    def cancel(self) -> None:
        if self._queued:
            subprocess.run(["scancel", *self._queued], capture_output=True, check=False)

    def _set_aside(self, worker: Whereabouts, error: WorkerUnfitError) -> None:
        # A job cannot ask to be spared one GPU, and the one just freed is the likeliest.
        if worker.node:
            self._unfit_nodes.append(worker.node)
        super()._set_aside(worker, error)

    def _forget_ended(self) -> None:
        command = ["squeue", "--all", "--noheader", "--format=%i", f"--user={os.getuid()}"]
        listing = subprocess.run(command, capture_output=True, text=True, check=False)
        if listing.returncode:
            return  # a busy controller; nothing is known to have ended
        for job_id in self._queued.keys() - set(listing.stdout.split()):
            name = self._queued.pop(job_id)
            self._stillborn = 0 if name in self._arrived else self._stillborn + 1
            if self._stillborn >= _MAX_STILLBORN * self._wanted:
                raise UserError(
                    f"{self._stillborn} SLURM jobs in a row ended before their worker connected. "
                    f"For the cause, read {self._logs / name}.log"
                )

    def _submit(self) -> bool:
        name = next(self._names)
        job = self._describe(name)
        try:
            self._client.sync(job.start)
        except RuntimeError as error:
            if self._queued or (self._arrived and not self._unfit_nodes):
                return False  # a quota or a busy controller; the next poll tries again
            cause = str(error).partition("stderr:")[2].strip()
            unfit = ", ".join(sorted(set(self._unfit_nodes)))
            note = f", which leaves out the unfit {unfit}" if unfit else ""
            raise UserError(f"SLURM refused the job{note}: {cause}") from None
        self._queued[job.job_id] = name
        return True

    def _describe(self, name: str) -> SLURMJob:
        slurm = self._slurm
        variables = dict.fromkeys(THREAD_VARIABLES, str(fixed_threads(os.environ) or slurm.cpus))
        variables |= {_variable(key): repr(value) for key, value in CONFIG.items()}
        if not slurm.gpus:
            variables["CUDA_VISIBLE_DEVICES"] = ""  # the node's GPUs are other jobs'
        job = SLURMJob(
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
            job_extra_directives=[*(["--gres=gpu:1"] if slurm.gpus else []), *slurm.directives],
            job_script_prologue=[
                *(f"export {key}={shlex.quote(value)}" for key, value in variables.items()),
                *slurm.setup,
                *self._key_lines,
            ],
            worker_extra_args=[
                *("--protocol", "tls", "--preload", PRELOAD),
                *("--no-dashboard", "--dashboard-address", "127.0.0.1:0"),
            ],
        )
        job.submit_command = shlex.join(["sbatch", *self._options(name)])
        return job

    def _options(self, name: str) -> Iterator[str]:
        """Yield sbatch's own arguments. A directive in the script could not hold a line break."""
        directives = self._slurm.directives
        if not any(directive.startswith(("--output", "-o")) for directive in directives):
            log = f"{self._logs / name}.log"
            # One backslash turns off SLURM's patterns, and with them the need to escape %.
            yield "--output=" + (
                log.replace("\\", "\\\\") if "\\" in log else log.replace("%", "%%")
            )
        if self._unfit_nodes:
            own = _EXCLUDE.findall(" ".join(directives))
            yield "--exclude=" + ",".join(dict.fromkeys([*own, *self._unfit_nodes]))


def _variable(setting: str) -> str:
    return "DASK_" + setting.upper().replace(".", "__").replace("-", "_")


def _offer_key(security: Security, folder: str) -> list[str]:
    """Write the workers' key, and return the shell lines that give it to a worker.

    They open the files, as Dask would take a path with a line break for the key itself.
    """
    lines = []
    config = security.get_tls_config_for_role("worker")
    settings = {"ca_file": "ca-file", "cert": "worker.cert", "key": "worker.key"}
    for part, setting in settings.items():
        path = Path(folder, f"{part}.pem")
        path.touch(0o600)
        path.write_text(config[part])
        variable = _variable(f"distributed.comm.tls.{setting}")
        lines += [f"exec {{key}}< {shlex.quote(str(path))}", f"export {variable}=/dev/fd/$key"]
    return lines
