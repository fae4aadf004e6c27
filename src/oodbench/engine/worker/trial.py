"""What a worker does: one trial, from its settings to the end of its journal."""

import os
import platform
import threading
import time
import traceback
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from filelock import FileLock

from oodbench.cluster.pool import WorkerUnfitError
from oodbench.engine.hardware import tune_process
from oodbench.engine.trainer.evaluation import DivergedError
from oodbench.engine.trainer.run import Trainer
from oodbench.engine.trainer.stage import PausedError
from oodbench.engine.workload import Workload, load_workload
from oodbench.plugin import registry
from oodbench.plugin.versions import versions
from oodbench.spec.cells import Params
from oodbench.store.journal import FINISHED, WEIGHTS, Journal
from oodbench.util.errors import UserError
from oodbench.util.files import is_disk_full, replacing

_ONE_AT_A_TIME = threading.Lock()  # torch's random state belongs to the whole process


@dataclass(frozen=True)
class Job:
    params: Params
    held_out: tuple[str, ...]
    seed: int
    raw: Path
    """The data folder."""
    folder: Path
    """The trial's own folder."""
    stages: Path
    """Where stages are stored, with those of trials that may share them."""
    fingerprint: str
    """Of the data that the driver saw."""
    save_every: float = 60.0
    plugins: Mapping[Path, bytes] = field(default_factory=dict)
    """The source of each file that the spec takes plugins from."""
    share: float = 1.0
    """Pause at the final stage's first checkpoint after this share of its steps."""


def run_trial(job: Job, on_write: Callable[[], None] | None = None) -> dict[str, Any]:
    """Run or resume a trial, and return how it ended.

    A fault of the machine, such as a full disk, raises and ends nothing.
    """
    _leave_if_gpu_is_broken()
    tune_process()
    for file, source in job.plugins.items():
        registry.add_file(file, source)
    job.folder.mkdir(parents=True, exist_ok=True)
    journal = Journal(job.folder, on_write)
    # A worker that has lost its driver may still be on this trial.
    with _ONE_AT_A_TIME, FileLock(job.folder / "lock"):
        events, _ = journal.read()
        last = events[-1] if events else {}
        outcome: dict[str, Any] = {"fingerprint": job.fingerprint, "share": job.share}
        if last.get("status") in FINISHED and outcome.items() <= last.items():
            return last  # it ended, but no driver lived to store it
        journal.write("begin", versions=versions(job.params))
        started = time.perf_counter()
        try:
            _train(job, journal, outcome)
        except PausedError as paused:
            outcome |= {"status": "pruned", "val_score": paused.val_score}
        except DivergedError:
            outcome["status"] = "diverged"
        except Exception as error:
            if is_disk_full(error) or isinstance(error, WorkerUnfitError):
                raise
            cause = str(error) if isinstance(error, UserError) else traceback.format_exc()
            outcome |= {"status": "failed", "error": cause}
        outcome["seconds"] = time.perf_counter() - started
        journal.write("end", **outcome)
    return outcome


def _train(job: Job, journal: Journal, outcome: dict[str, Any]) -> None:
    trainer = Trainer(
        job.params, _workload(job), job.seed, journal, job.stages, job.save_every, job.share
    )
    outcome |= {"device": trainer.hardware.name, "precision": trainer.hardware.precision}
    final = trainer.fit()
    weights = {key: value.contiguous() for key, value in final.history.selected.items()}
    with replacing(job.folder / WEIGHTS) as draft:
        draft.write_bytes(safetensors.torch.save(weights))
    outcome |= {
        "status": "done",
        "final_stage": final.name,
        "penalty_from": final.penalty_from,
        "val_score": final.history.val_score,
    }


def _workload(job: Job) -> Workload:
    """Load the data. The driver could, so a failure here is this machine's."""
    try:
        workload = load_workload(job.params, job.held_out, job.raw, job.seed)
    except (OSError, UserError) as error:
        raise WorkerUnfitError(f"{platform.node()} cannot read the data: {error}") from error
    if workload.fingerprint != job.fingerprint:
        raise WorkerUnfitError(
            f"The data on {platform.node()} differs from the driver's. Either the files changed "
            "during the run, or the dataset's `prepare` is random beyond its seed."
        )
    return workload


def _leave_if_gpu_is_broken() -> None:
    """After an illegal access or a failed assertion on the GPU, only a new process can use it."""
    try:
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
    except RuntimeError as error:
        if threading.current_thread() is threading.main_thread():
            raise WorkerUnfitError(f"An earlier trial left the GPU unusable: {error}") from None
        os._exit(1)  # the worker is replaced, and this trial retried
