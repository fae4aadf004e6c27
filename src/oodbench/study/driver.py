"""Running a study to its end, or continuing it."""

import shutil
import signal
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from typing import Any

from oodbench.cluster.pool import Demand, InlinePool, Pool, WorkerLostError, WorkerUnfitError
from oodbench.engine.worker.trial import Job, run_trial
from oodbench.spec import Study
from oodbench.store import DATABASE, StoreBusyError, reading, writing
from oodbench.store.journal import FINISHED, Journal, trial_folder
from oodbench.store.ownership import owning, refuse_if_running
from oodbench.store.records import Attempt, TrialResult
from oodbench.study import ledger
from oodbench.study.display import Display
from oodbench.study.lanes import Lane, Trial
from oodbench.study.preparing import demand, prepare_lanes
from oodbench.study.queue import Queue
from oodbench.study.recorder import Recorder
from oodbench.util.errors import UserError
from oodbench.util.files import is_disk_full

MAX_DEATHS = 3
_FLUSH_SECONDS = 2.0

PoolFactory = Callable[[Demand], AbstractContextManager[Pool]]


def run_study(
    study: Study, folder: Path, raw: Path, start_pool: PoolFactory, display: Display
) -> list[Lane]:
    """Run every trial that the folder does not hold yet."""
    with _stopping_on_full_disk(folder):
        refuse_if_running(folder)
        lanes = prepare_lanes(study, raw, display.say)
        with owning(folder):
            _Driver(study, lanes, folder.resolve(), raw, display).run(start_pool)
    return lanes


class _Driver:
    def __init__(
        self, study: Study, lanes: list[Lane], folder: Path, raw: Path, display: Display
    ) -> None:
        self.study, self.lanes, self.folder, self.raw = study, lanes, folder, raw
        self.display = display
        self.recorder = Recorder(folder, study.spec.keep)
        self.running: dict[Future[Any], Trial] = {}
        self.families: dict[tuple[str, int], list[Lane]] = defaultdict(list)
        for lane in lanes:
            self.families[lane.cell.family, lane.seed].append(lane)
        self.saved_at_start: dict[Trial, set[tuple[Path, int]]] = {}
        self.staged: dict[tuple[str, int], set[int]] = defaultdict(set)
        self.registered = False
        self.flush_at = 0.0
        if (folder / DATABASE).exists():
            self._patiently(self._restore)
        self.queue = Queue(lanes)

    def run(self, start_pool: PoolFactory) -> None:
        self._tick()
        try:
            if self.queue.ready():
                with start_pool(demand(self.lanes)) as pool, self.display.following(self.lanes):
                    self._loop(pool)
        except BaseException:
            with suppress(Exception):  # what is not copied now is in the journals
                self._flush(patience=1)
            raise
        self._patiently(lambda: self._flush(patience=2))
        if all(lane.finished == lane.budget for lane in self.lanes):
            shutil.rmtree(self.folder / "stages", ignore_errors=True)

    def _restore(self) -> None:
        with reading(self.folder, patience=2) as connection:
            if not self.study.accept_edits:
                ledger.refuse_edited_plugins(connection, self.lanes, self.folder)
            ledger.restore(connection, self.lanes, self.folder)
        present = {path.name for path in self.folder.glob("trials/*")}
        for lane in self.lanes:
            stored = (trial for trial in lane.trials.values() if trial.status in FINISHED)
            self.recorder.adopt([trial for trial in stored if trial.id in present])

    def _loop(self, pool: Pool) -> None:
        if isinstance(pool, InlinePool):
            pool.on_write = self._tick
        while self.queue.ready() or self.running:
            slots = pool.slots()
            while len(self.running) < slots and self.queue.ready():
                self._start(self.queue.pop(), pool)
            if self.queue.ready() and not self.running:
                time.sleep(0.2)  # a cluster has sent no worker yet
            for future in wait(self.running, timeout=0.5, return_when=FIRST_COMPLETED).done:
                self._collect(self.running.pop(future), future, pool)
            self._tick()

    def _start(self, trial: Trial, pool: Pool) -> None:
        lane, journal = trial.lane, self._journal(trial)
        self.recorder.follow(trial, trial.restored or bool(trial.rungs) or journal.path.exists())
        job = Job(
            trial.spec(),
            self.raw,
            journal.path.parent,
            self._stages(trial),
            lane.facts.fingerprint,
            self.study.spec.save_every,
            self.study.plugins,
            trial.share,
        )
        self.saved_at_start[trial] = self._saved(trial)
        self.display.started(trial, journal)
        self.running[pool.submit(run_trial, job)] = trial

    def _collect(self, trial: Trial, future: Future[Any], pool: Pool) -> None:
        saved_at_start = self.saved_at_start.pop(trial)
        try:
            outcome = future.result()
        except WorkerUnfitError as error:
            if not pool.slots() and not pool.expects_workers():
                raise
            self.display.say(f"Going on without a worker. {error}")
            self.queue.retry(trial)
            return
        except WorkerLostError:
            # A long trial may outlast any number of jobs, so only deaths without progress count.
            trial.deaths = 0 if self._saved(trial) - saved_at_start else trial.deaths + 1
            if trial.deaths < MAX_DEATHS:
                self.display.say(f"A worker died. Retrying trial {trial.id} of {trial.lane.cell}.")
                self.queue.retry(trial)
            else:
                self._settle(trial, self._give_up(trial))
            return
        self._settle(trial, outcome)
        family = (trial.lane.cell.family, trial.lane.seed)
        self.staged[family].add(trial.number)
        for number in list(self.staged[family]):
            if not any(relative.may_run(number) for relative in self.families[family]):
                self.staged[family].remove(number)
                shutil.rmtree(self.folder / "stages" / trial.lane.kin(number), ignore_errors=True)

    def _give_up(self, trial: Trial) -> TrialResult:
        outcome = TrialResult(
            "failed",
            error=f"Its worker died {MAX_DEATHS} times. The usual causes are too little memory "
            "and a crash in compiled code. Run with --workers 0 to watch it happen.",
        )
        journal = self._journal(trial)
        journal.path.parent.mkdir(parents=True, exist_ok=True)
        journal.write(Attempt({}))
        journal.write(outcome)
        return outcome

    def _settle(self, trial: Trial, outcome: TrialResult) -> None:
        trial.lane.settle(trial, outcome.status, outcome.val_score)
        self.display.ended(trial, outcome)
        self.queue.release(trial)

    def _saved(self, trial: Trial) -> set[tuple[Path, int]]:
        saved = set()
        for path in self._stages(trial).glob("*/res*.pt"):
            with suppress(FileNotFoundError):
                saved.add((path, path.stat().st_mtime_ns))
        return saved

    def _tick(self) -> None:
        if (now := time.monotonic()) >= self.flush_at:
            with suppress(StoreBusyError):  # a reader has it, and the journals can wait
                self._flush(patience=0)
            spent = time.monotonic() - now
            self.flush_at = now + max(_FLUSH_SECONDS, 20 * spent)
        self.display.refresh()

    def _flush(self, patience: float) -> None:
        if self.registered and self.recorder.idle:
            return
        with _signals_deferred():
            with writing(self.folder, patience) as connection:
                if not self.registered:
                    ledger.register(connection, self.study, self.lanes)
                    if self.study.accept_edits:
                        ledger.accept_edits(connection, self.lanes)
                moved = self.recorder.copy(connection)
            self.registered = True
            self.recorder.advance(moved)

    def _patiently(self, action: Callable[[], None]) -> None:
        told = False
        while True:
            try:
                return action()
            except StoreBusyError:
                if not told:
                    self.display.say(
                        f"Waiting for another program to close {self.folder / DATABASE}. "
                        "Stopping now loses nothing: the same command stores the results later."
                    )
                told = True

    def _journal(self, trial: Trial) -> Journal:
        return Journal(trial_folder(self.folder, trial.id))

    def _stages(self, trial: Trial) -> Path:
        return self.folder / "stages" / trial.lane.kin(trial.number)


@contextmanager
def _stopping_on_full_disk(folder: Path) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if not is_disk_full(error):
            raise
        raise UserError(
            f"The disk of {folder} or of the cache is full, so the study has stopped. "
            "Nothing is lost: free some space and run the same command."
        ) from None


@contextmanager
def _signals_deferred() -> Iterator[None]:
    """Hold back Ctrl-C and SIGTERM, which DuckDB would turn into errors of its own."""
    received: list[int] = []
    in_main = threading.current_thread() is threading.main_thread()
    handlers = {
        number: signal.signal(number, lambda number, _: received.append(number))
        for number in ((signal.SIGINT, signal.SIGTERM) if in_main else ())
    }
    try:
        yield
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
        if received:
            signal.raise_signal(received[0])
