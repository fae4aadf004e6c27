"""Keeping workers busy with the trials of some lanes, and storing what comes back."""

import time
from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from duckdb import DuckDBPyConnection

from oodbench.cluster.pool import InlinePool, Pool, WorkerLostError, WorkerUnfitError
from oodbench.engine.worker.trial import Job
from oodbench.plugin.versions import editable
from oodbench.store import StoreBusyError, writing
from oodbench.store.database import keep_spare
from oodbench.store.journal import Delivery, Journal, Position, parse, trial_folder
from oodbench.store.records import Attempt, Event, TrialResult
from oodbench.study.context import Context
from oodbench.study.errands import choose_precision, run_and_deliver
from oodbench.study.lanes import Lane, Trial
from oodbench.study.queue import Queue
from oodbench.study.recorder import Recorder
from oodbench.study.tidying import Tidier
from oodbench.util.signals import signals_deferred

MAX_DEATHS = 3
_FOLLOW_SECONDS = 0.5
_FLUSH_SECONDS = 4.0
_SPARE_SECONDS = 60.0
_LEISURE = 20  # times as long as a chore took, until it is done again
_DIED = (
    f"Its worker died {MAX_DEATHS} times. The usual causes are too little memory and a crash in "
    "compiled code. Run with --workers 0 to watch it happen."
)

Registration = Callable[[DuckDBPyConnection], None]


@dataclass
class _Flight:
    """A trial that a worker has."""

    job: Job
    saved_at_start: set[tuple[Path, int]]
    read: Position = field(default_factory=Position)


class Dispatcher:
    def __init__(self, context: Context, lanes: Sequence[Lane], register: Registration) -> None:
        """`register` writes the lanes' cells. Trials need not wait for it if a reader is in."""
        self._register: Registration | None = register
        self._context, self._lanes, self._display = context, lanes, context.display
        self._queue, self._recorder = Queue(lanes), Recorder()
        self._tidier = Tidier(context.folder, context.study.spec.keep, lanes)
        self._futures: dict[Future[Any], Trial] = {}
        self._flights: dict[Trial, _Flight] = {}
        self._follow_at, self._flush_at = 0.0, 0.0
        self._spare_at = time.monotonic() + _SPARE_SECONDS

    def run(self, start_pool: Callable[[], Pool]) -> None:
        self._tick()
        try:
            if self._queue.ready():
                pool = start_pool()
                with self._display.following(self._lanes):
                    self._loop(pool)
        except BaseException:
            with suppress(Exception):  # what is not copied now is in the journals
                self._follow()
                self._flush(patience=1)
            raise
        self._context.patiently(lambda: self._flush(patience=2))

    def _loop(self, pool: Pool) -> None:
        if isinstance(pool, InlinePool):
            pool.on_write = self._tick
        while self._queue.ready() or self._futures:
            slots = pool.slots()
            while len(self._futures) < slots and self._queue.ready():
                self._start(self._queue.pop(), pool)
            if self._queue.ready() and not self._futures:
                time.sleep(0.2)  # a cluster has sent no worker yet
            for future in wait(self._futures, _FOLLOW_SECONDS, FIRST_COMPLETED).done:
                self._collect(self._futures.pop(future), future, pool)
            self._tick()

    def _start(self, trial: Trial, pool: Pool) -> None:
        job = self._context.job(trial)
        # Workers may be unlike, so the first one to be asked settles it for the whole cell.
        unsettled = job.spec.train.precision == "auto" and job.precision is None
        if unsettled and isinstance(pool, InlinePool):
            self._settle_precision(trial, choose_precision(job))
            return
        self._flights[trial] = _Flight(job, _saved(job.stages))
        errand = partial(run_and_deliver, str(trial), editable(job.spec.plugins))
        self._futures[pool.submit(choose_precision if unsettled else errand, job)] = trial

    def _collect(self, trial: Trial, future: Future[Any], pool: Pool) -> None:
        flight = self._flights.pop(trial)
        try:
            answer = future.result()
        except WorkerUnfitError as error:
            if not pool.slots() and not pool.expects_workers():
                raise
            self._display.say(f"Going on without a worker. {error}")
            self._queue.retry(trial)
        except WorkerLostError:
            self._mourn(trial, flight)
        else:
            if isinstance(answer, Delivery):
                self._take(trial, flight, _rest(answer, flight.read))
                self._end(trial, answer)
            else:
                self._settle_precision(trial, answer)

    def _settle_precision(self, trial: Trial, precision: str) -> None:
        self._context.precisions.setdefault(trial.lane.cell.id, precision)
        self._queue.retry(trial)

    def _mourn(self, trial: Trial, flight: _Flight) -> None:
        # A long trial may outlast any number of jobs, so only deaths without progress count.
        trial.deaths = 0 if _saved(flight.job.stages) - flight.saved_at_start else trial.deaths + 1
        if trial.deaths < MAX_DEATHS:
            self._display.say(f"A worker died. Retrying trial {trial.id} of {trial.lane.cell}.")
            self._queue.retry(trial)
        else:
            self._take(trial, flight, [Attempt({})])
            self._end(trial, Delivery(TrialResult("failed", error=_DIED)))

    def _take(self, trial: Trial, flight: _Flight, events: Sequence[Event]) -> None:
        self._recorder.take(trial, events, flight.job.precision)
        for watcher in self._context.watchers:
            watcher.heard(trial, events)

    def _end(self, trial: Trial, delivery: Delivery) -> None:
        trial.lane.settle(trial, delivery.result.status, delivery.result.val_score)
        self._recorder.end(trial, delivery)
        for watcher in self._context.watchers:
            watcher.ended(trial, delivery.result)
        self._queue.release(trial)
        self._tidier.ended(trial)

    def _tick(self) -> None:
        if (now := time.monotonic()) >= self._follow_at:
            self._follow_at = now + _FOLLOW_SECONDS
            self._follow()
            self._display.refresh()
        with suppress(StoreBusyError):  # a reader has it, and the journals can wait
            if now >= self._flush_at:
                self._flush_at = now + _FLUSH_SECONDS
                self._flush(patience=0)
                self._flush_at = _next_time(now, _FLUSH_SECONDS)
                if now >= self._spare_at:
                    keep_spare(self._context.folder, patience=0)
                    self._spare_at = _next_time(now, _SPARE_SECONDS)

    def _follow(self) -> None:
        for trial, flight in self._flights.items():
            folder = trial_folder(self._context.folder, trial.id)
            events, flight.read = Journal(folder).read(flight.read)
            self._take(trial, flight, events)

    def _flush(self, patience: float) -> None:
        if self._recorder.idle and not self._register:
            return
        with signals_deferred():
            with writing(self._context.folder, patience) as connection:
                if self._register:
                    self._register(connection)
                self._recorder.copy(connection)
            self._register = None
            for trial in self._recorder.committed():
                self._tidier.stored(trial)


def _rest(delivery: Delivery, read: Position) -> list[Event]:
    """Return the events that are still unread, or all if what was read has been replaced."""
    events, end = parse(delivery.journal[read.offset :], read)
    return events if end == delivery.end else parse(delivery.journal, Position())[0]


def _saved(stages: Path) -> set[tuple[Path, int]]:
    saved = set()
    for path in stages.glob("*/res*.pt"):
        with suppress(FileNotFoundError):
            saved.add((path, path.stat().st_mtime_ns))
    return saved


def _next_time(began: float, least: float) -> float:
    return began + max(least, _LEISURE * (time.monotonic() - began))
