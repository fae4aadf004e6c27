"""The workers, as the driver sees them."""

from collections.abc import Callable, Mapping
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any, Protocol

from oodbench.util.errors import UserError


@dataclass(frozen=True)
class Whereabouts:
    address: str
    gpu: tuple[str | None, ...]
    """The same for all workers that share a GPU."""
    node: str | None
    """SLURM's name for its host."""


class WorkerLostError(Exception):
    """A worker died or left while it ran a trial."""


class WorkerUnfitError(UserError):
    """A worker can run no trial of this study. Its pool lets it go."""

    worker: Whereabouts | None = None


class DeviceFaultError(WorkerUnfitError):
    """A worker's GPU is at fault. Its pool lets go of every worker on that GPU."""


@dataclass(frozen=True)
class Demand:
    runnable: int
    """How many trials could run at once."""
    small: bool
    """Whether several of them fit on one GPU."""


class Pool(Protocol):
    def slots(self) -> int:
        """Return how many trials can run now."""

    def expects_workers(self) -> bool:
        """Tell whether others are on their way, to replace those that were unfit."""

    def submit(self, function: Callable[..., Any], job: Any) -> Future[Any]: ...


class InlinePool:
    """Runs each trial in the calling thread, where a debugger can reach it."""

    def __init__(self) -> None:
        self.on_write: Callable[[], None] | None = None
        """Lets the driver work while a trial has the thread."""

    def slots(self) -> int:
        return 1

    def expects_workers(self) -> bool:
        return False

    def submit(self, function: Callable[..., Any], job: Any) -> Future[Any]:
        future: Future[Any] = Future()
        future.set_result(function(job, self.on_write))
        return future


def fixed_threads(environ: Mapping[str, str]) -> int | None:
    """Return the threads per trial that `OMP_NUM_THREADS` asks for, if it does."""
    first = environ.get("OMP_NUM_THREADS", "").split(",")[0]
    return int(first) if first.isdecimal() and int(first) > 0 else None
