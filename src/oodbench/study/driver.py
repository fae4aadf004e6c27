"""Running a study to its end, or continuing it."""

import itertools
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from duckdb import DuckDBPyConnection

from oodbench.cluster.pool import Demand, Pool
from oodbench.engine.worker.gpus import DeviceChoice
from oodbench.plugin.versions import editable
from oodbench.spec import Cell, Compare, Study
from oodbench.store import reading, writing
from oodbench.store.database import holds_study, keep_spare
from oodbench.store.definitions import accept_edits
from oodbench.store.ownership import owning, refuse_if_running
from oodbench.study.context import Context, Watcher
from oodbench.study.dispatch import Dispatcher
from oodbench.study.display import Display
from oodbench.study.lanes import Lane, demand
from oodbench.study.ledger import conflicts, registering, restoring
from oodbench.study.preparing import Preparer, in_batches
from oodbench.study.tidying import remove_all_stages
from oodbench.util.errors import UserError
from oodbench.util.files import is_disk_full

PoolFactory = Callable[[Demand], AbstractContextManager[Pool]]


@dataclass
class Tally:
    """How the trials of a run's cells stand."""

    statuses: Counter[str] = field(default_factory=Counter)
    stopped_cells: set[str] = field(default_factory=set)
    complete: bool = True

    def add(self, lanes: Sequence[Lane]) -> None:
        self.statuses.update(trial.status for lane in lanes for trial in lane.trials.values())
        self.stopped_cells |= {lane.cell.id for lane in lanes if lane.stopped}
        self.complete &= all(lane.finished == lane.budget for lane in lanes)


def run_study(
    study: Study,
    folder: Path,
    raw: Path,
    start_pool: PoolFactory,
    display: Display,
    *,
    device: DeviceChoice = "auto",
    accept_edits: bool = False,
    watchers: Sequence[Watcher] = (),
) -> Tally:
    """Run every trial that the folder does not hold yet.

    With `accept_edits`, finished trials stand although their code has been edited since.
    """
    context = Context(study, folder.resolve(), raw, device, display, (display, *watchers))
    with _stopping_on_full_disk(folder), ExitStack() as held:
        refuse_if_running(folder)
        return _Driver(context, start_pool, accept_edits, held).run()


class _Driver:
    def __init__(
        self, context: Context, start_pool: PoolFactory, accepts_edits: bool, held: ExitStack
    ) -> None:
        self._context, self._study, self._folder = context, context.study, context.folder
        self._start_pool, self._accepts_edits, self._held = start_pool, accepts_edits, held
        self._preparer, self._tally = Preparer(context.raw, context.display.say), Tally()
        self._cells, self._seeds = self._study.cells, list(self._study.spec.seeds)
        self._owns = False
        self._pool: Pool | None = None

    def run(self) -> Tally:
        editable(self._cells[0].trial().plugins)  # while the files are what has been imported
        if holds_study(self._folder):
            self._own()
            self._context.patiently(self._take_stock)
        if not self._cells:
            self._context.patiently(self._leave_as_it_is)
            return self._tally
        self._run_seeds(self._seeds)
        while self._tally.complete and (more := self._more_seeds()):
            self._seeds += more
            self._context.display.say(f"Undecided so far. Going on to {len(self._seeds)} seeds.")
            self._run_seeds(more)
        if self._tally.complete:
            remove_all_stages(self._folder)
        self._context.patiently(lambda: keep_spare(self._folder))
        return self._tally

    def _own(self) -> None:
        """A new study's folder is made only once there is something to run."""
        if not self._owns:
            self._held.enter_context(owning(self._folder))
            self._owns = True

    def _take_stock(self) -> None:
        folder, most = self._folder, self._study.spec.compare.max_seeds or 0
        with reading(folder, patience=2) as connection:
            cells = conflicts.cells_to_continue(connection, self._cells, self._seeds, folder)
            conflicts.refuse_changed_cells(connection, cells, folder)
            if not self._accepts_edits:
                conflicts.refuse_edited_code(connection, cells, folder)
            self._context.precisions.update(restoring.settled_precisions(connection))
            # Seeds that an earlier run added are finished before the question is looked at again.
            added = [s for s in restoring.stored_seeds(connection, cells) if s not in self._seeds]
        if cells:
            keep_spare(folder, patience=2)  # which finds any damage before hours go into training
        self._cells = cells
        self._seeds += added[: max(0, most - len(self._seeds))]

    def _leave_as_it_is(self) -> None:
        self._context.display.say(
            "oodbench 0.1 finished these cells, under its own defaults, so nothing runs. "
            "To run the spec as it is read today, name another folder with --out."
        )
        if self._study.spec.compare != Compare():  # a migration would lock 0.1 out
            with writing(self._folder, patience=2) as connection:
                registering.register_study(connection, self._study)

    def _run_seeds(self, seeds: Sequence[int]) -> None:
        waiting = len(self._cells)
        for cells in in_batches(self._cells):
            waiting -= len(cells)
            lanes = self._preparer.lanes(cells, seeds)
            self._preparer.refuse_if_none_applies()
            self._own()
            if holds_study(self._folder):
                self._context.patiently(partial(self._restore, lanes))
            register = partial(self._register, cells, lanes, waiting)
            Dispatcher(self._context, lanes, register).run(partial(self._pool_for, lanes))
            self._tally.add(lanes)

    def _restore(self, lanes: Sequence[Lane]) -> None:
        with reading(self._folder, patience=2) as connection:
            conflicts.refuse_changed_data(connection, lanes, self._folder)
            restoring.restore_trials(connection, lanes)

    def _register(
        self,
        cells: Sequence[Cell],
        lanes: Sequence[Lane],
        waiting: int,
        connection: DuckDBPyConnection,
    ) -> None:
        positions = {cell.id: position for position, cell in enumerate(self._study.cells)}
        registering.register_study(connection, self._study)
        registering.set_facts(connection, waiting_cells=str(waiting))
        registering.register_left_out(connection, self._preparer.left_out)
        registering.register_lanes(connection, lanes, positions, self._preparer.notes)
        if self._accepts_edits:
            code = (editable(cell.trial().plugins).values() for cell in cells)
            accept_edits(connection, itertools.chain.from_iterable(code))

    def _pool_for(self, lanes: Sequence[Lane]) -> Pool:
        self._pool = self._pool or self._held.enter_context(self._start_pool(demand(lanes)))
        return self._pool

    def _more_seeds(self) -> list[int]:
        if (self._study.spec.compare.max_seeds or 0) <= len(self._seeds):
            return []
        from oodbench.analysis.verdict.planning import seeds_to_run  # scipy takes a second

        wanted, first = seeds_to_run(self._folder), max(self._seeds) + 1
        return list(range(first, first + wanted - len(self._seeds)))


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
