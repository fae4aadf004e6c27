"""What a worker does: one trial, from its settings to the end of its journal."""

import os
import platform
import threading
import time
import traceback
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

import safetensors.torch
import torch

from oodbench.cluster.lease import leased
from oodbench.cluster.pool import WorkerUnfitError
from oodbench.engine.hardware import Hardware, tune_process
from oodbench.engine.trainer.evaluation import DivergedError
from oodbench.engine.trainer.run import Trainer, Workspace
from oodbench.engine.trainer.stage import PausedError
from oodbench.engine.worker.gpus import DeviceChoice
from oodbench.engine.worker.selfcheck import ensure_fit, raise_if_hardware_failed
from oodbench.engine.workload import Workload, load_workload
from oodbench.plugin import registry
from oodbench.plugin.versions import versions
from oodbench.spec import TrialSpec
from oodbench.store.journal import FINISHED, WEIGHTS, Journal
from oodbench.store.records import Attempt, TrialResult
from oodbench.util.errors import UserError
from oodbench.util.files import is_disk_full, replacing

_ONE_AT_A_TIME = threading.Lock()  # torch's random state belongs to the whole process
_OUT_OF_MEMORY = (
    "Out of GPU memory, where smaller passes cannot help by themselves. Set train.micro_batch, "
    "lower train.batch_size, choose a smaller model or optimizer, or run fewer --workers."
)


@dataclass(frozen=True)
class Job:
    spec: TrialSpec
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
    """Pause at the final stage's first eligible checkpoint after this share of its steps."""
    device: DeviceChoice = "auto"
    precision: str | None = None
    """What `precision = "auto"` has come to mean in this trial's cell."""
    heavy: bool = False
    """Until that is settled: whether a step has enough arithmetic to gain from bf16 on a CPU."""


def run_trial(job: Job, on_write: Callable[[], None] | None = None) -> TrialResult:
    """Run or resume a trial, and return how it ended.

    A fault of the machine, such as a full disk, raises and ends nothing.
    """
    _leave_if_gpu_is_broken()
    tune_process()
    registry.use_files(job.plugins)
    job.folder.mkdir(parents=True, exist_ok=True)
    journal = Journal(job.folder, on_write)
    # A worker that has lost its driver may still be on this trial.
    with _ONE_AT_A_TIME, leased(job.folder / "lock"):
        attempt = Attempt(versions(job.spec.plugins))
        if ended := _ended_unstored(job, journal, attempt):
            return ended
        hardware, started = hardware_for(job), time.perf_counter()
        journal.write(attempt)
        result = replace(
            _outcome(job, hardware, journal),
            fingerprint=job.fingerprint,
            share=job.share,
            seconds=time.perf_counter() - started,
            device=hardware.name,
            precision=hardware.precision,
        )
        journal.write(result)
    return result


def _ended_unstored(job: Job, journal: Journal, attempt: Attempt) -> TrialResult | None:
    """Return the result of the same job under the same code, if no driver lived to store it."""
    events, _ = journal.read()
    if not events or not isinstance(last := events[-1], TrialResult):
        return None
    attempts = [event for event in events if isinstance(event, Attempt)]
    same = attempts[-1:] == [attempt] and (last.fingerprint, last.share) == (
        job.fingerprint,
        job.share,
    )
    return last if same and last.status in FINISHED else None


def hardware_for(job: Job) -> Hardware:
    """Return what this worker would train the trial on, once it has proved that."""
    precision, needs_closure = job.spec.train.precision, job.spec.optimizer.load().needs_closure
    settled = job.precision if precision == "auto" else None
    hardware = Hardware.choose(settled or precision, needs_closure, job.device == "cpu", job.heavy)
    if settled and not hardware.is_native:
        raise WorkerUnfitError(
            f"This cell's trials train in {settled}, which {platform.node()} cannot. Continue on "
            "hardware that can, or start a new study with --out."
        )
    ensure_fit(hardware, job.device)
    return hardware


def _outcome(job: Job, hardware: Hardware, journal: Journal) -> TrialResult:
    try:
        return _train(job, hardware, journal)
    except PausedError as paused:
        return TrialResult("pruned", val_score=paused.val_score)
    except DivergedError:
        return TrialResult("diverged")
    except torch.OutOfMemoryError:
        return TrialResult("failed", error=_OUT_OF_MEMORY)
    except SystemExit as error:
        stop = f"A plugin called sys.exit({error.code!r}). Raise UserError to stop with a message."
        return TrialResult("failed", error=f"{traceback.format_exc()}{stop}")
    except Exception as error:
        if is_disk_full(error) or isinstance(error, WorkerUnfitError):
            raise
        raise_if_hardware_failed(error)
        cause = str(error) if isinstance(error, UserError) else traceback.format_exc()
        return TrialResult("failed", error=cause)


def _train(job: Job, hardware: Hardware, journal: Journal) -> TrialResult:
    code = {plugin.kind: versions([plugin]) for plugin in job.spec.plugins}
    workspace = Workspace(job.folder, job.stages, journal.write, job.save_every, job.share, code)
    fitted = Trainer(job.spec, _workload(job, hardware), hardware, workspace).fit()
    history = fitted.final.history
    weights = {key: value.contiguous() for key, value in history.selected.items()}
    with replacing(job.folder / WEIGHTS) as draft:
        draft.write_bytes(safetensors.torch.save(weights))
    assert history.predictions
    history.predictions.write(job.folder)
    return TrialResult(
        "done",
        val_score=history.val_score,
        final_stage=fitted.final.name,
        penalty_from=fitted.final.penalty_from,
        updates=fitted.updates,
        gradients=fitted.gradients,
        micro_batch=fitted.micro_batch,
    )


def _workload(job: Job, hardware: Hardware) -> Workload:
    """Load the data. The driver could, so a failure here is this machine's."""
    try:
        workload = load_workload(job.spec, job.raw)
        workload.preload(hardware.device)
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
