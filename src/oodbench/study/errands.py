"""What the driver asks of a worker."""

import platform
from collections.abc import Callable, Mapping
from contextlib import suppress

from oodbench.cluster.pool import WorkerUnfitError
from oodbench.data.progress import progress_made
from oodbench.engine.worker.trial import Job, hardware_for, run_trial
from oodbench.plugin import registry
from oodbench.plugin.versions import editable, edits
from oodbench.store.journal import Delivery, Journal
from oodbench.util.stalls import watched

_ATTEMPTS = 2


def choose_precision(job: Job) -> str:
    """Return what `precision = "auto"` means for this trial on this worker."""
    registry.use_files(job.plugins)
    return hardware_for(job).precision


def run_and_deliver(
    name: str, code: Mapping[str, str], job: Job, on_write: Callable[[], None] | None = None
) -> Delivery:
    """Run a trial under the driver's `code`, and again if its files turn out to be damaged."""
    registry.use_files(job.plugins)
    if changed := edits(code, editable(job.spec.plugins)):
        raise WorkerUnfitError(
            f"{changed[0]} on {platform.node()} differs from the code that this run began with. "
            "It has been edited since, or that machine has another copy."
        )
    journal = Journal(job.folder)

    def sign_of_life() -> tuple[float, int]:
        with suppress(OSError):
            return progress_made(), journal.path.stat().st_size
        return progress_made(), 0

    for _ in range(_ATTEMPTS):
        with watched(name, sign_of_life):
            result = run_trial(job, on_write)
        if delivery := journal.deliver(result):
            return delivery
        journal.path.unlink(missing_ok=True)
    raise WorkerUnfitError(f"{platform.node()} does not read back what it wrote in {job.folder}.")
