"""Progress on stderr: a live view on a terminal, plain lines anywhere else."""

import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from datetime import timedelta

from rich.console import Console, Group
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from oodbench.api.run import FINAL
from oodbench.store.records import Event, Progress, TrialResult
from oodbench.study.lanes import Lane, Trial

_PLAIN_SECONDS = 30.0
_PACE_SECONDS = 2.0
_SHOWN_TRIALS = 4


class Display:
    def __init__(self, console: Console | None = None) -> None:
        self._console = console or Console(stderr=True, highlight=False, markup=False, emoji=False)
        self._lanes: Sequence[Lane] = ()
        self._watched: dict[Trial, Progress | None] = {}
        self._counted: set[Trial] = set()
        self._live: Live | None = None
        self._total = self._before = self._ended = 0
        self._speak_at = 0.0
        self._first: tuple[float, float] | None = None

    def say(self, line: str) -> None:
        self._console.print(Text(line), soft_wrap=True)

    @contextmanager
    def following(self, lanes: Sequence[Lane]) -> Iterator[None]:
        self._lanes, self._ended, self._first = lanes, 0, None
        self._total = sum(lane.budget for lane in lanes)
        self._before = sum(lane.finished for lane in lanes)
        self._counted = {t for lane in lanes for t in lane.trials.values() if t.status == "pruned"}
        if self._console.is_terminal:
            # Output stays where it was sent, and a debugger's prompt stays readable.
            self._live = Live(
                console=self._console, auto_refresh=False, redirect_stdout=False, transient=True
            )
        with self._live or nullcontext():
            yield
        self._live, self._lanes = None, ()

    def heard(self, trial: Trial, events: Sequence[Event]) -> None:
        steps = [event for event in events if isinstance(event, Progress)]
        self._watched[trial] = steps[-1] if steps else self._watched.get(trial)

    def ended(self, trial: Trial, result: TrialResult) -> None:
        self._watched.pop(trial, None)
        self._ended += trial not in self._counted
        if trial.status == "pruned":
            self._counted.add(trial)  # once, however often it is promoted
        self._speak_at = time.monotonic() + _PLAIN_SECONDS
        count = f"[{self._before + self._ended}/{self._total}]"
        if trial.status == "failed":
            cause = str(result.error).strip().splitlines()[-1]
            self.say(f"{count} {trial}: failed: {cause}")
        elif not self._live:
            said = trial.status if trial.val_score is None else f"validation {_score(trial)}"
            said += " when pruned" * (trial.status == "pruned")
            self.say(f"{count} {trial}: {said}; {self._time_left()}")

    def refresh(self) -> None:
        now = time.monotonic()
        if self._live:
            self._live.update(self._view(), refresh=True)
        elif now >= self._speak_at and (lines := self._running()):
            self.say(f"Running: {'; '.join(lines)}; {self._time_left()}")
            self._speak_at = now + _PLAIN_SECONDS

    def _view(self) -> Group:
        done = self._before + self._ended
        header = Table.grid(padding=(0, 2))
        bar = ProgressBar(self._total, done, width=30)
        header.add_row(bar, Text(f"{done}/{self._total} trials"), Text(self._time_left()))
        cells: dict[str, list[Lane]] = {}
        for lane in self._lanes:
            cells.setdefault(lane.cell.id, []).append(lane)
        table = Table("cell", "trials", "best validation", box=None, pad_edge=False)
        room = max(1, self._console.height - _SHOWN_TRIALS - 4)
        busy = {trial.lane.cell.id for trial in self._watched}
        shown = set(sorted(cells, key=lambda cell_id: cell_id not in busy)[:room])
        for lanes in (lanes for cell_id, lanes in cells.items() if cell_id in shown):
            count = f"{sum(lane.finished for lane in lanes)}/{sum(lane.budget for lane in lanes)}"
            best = " ".join(_score(lane.best) for lane in lanes[:5])
            table.add_row(Text(str(lanes[0].cell), no_wrap=True), count, best)
        if len(cells) > room:
            table.add_row(f"and {len(cells) - room} more", style="dim")
        running = (Text(line, style="dim", no_wrap=True) for line in self._running())
        return Group(header, table, *running)

    def _running(self) -> list[str]:
        return [
            f"{trial}: step {at.step}/{at.total} of stage {at.stage}"
            for trial, at in self._watched.items()
            if at
        ][:_SHOWN_TRIALS]

    def _time_left(self) -> str:
        partial = filter(None, self._watched.values())
        done = self._ended + sum(at.step / at.total for at in partial if at.stage == FINAL)
        # The pace counts from the first sign of work, as starting workers happens only once.
        now = time.monotonic()
        if done and not self._first:
            self._first = (now, done)
        since, done_then = self._first or (now, 0)
        if now - since < _PACE_SECONDS or done <= done_then:
            return "time left unknown"
        left = (now - since) * (self._total - self._before - done) / (done - done_then)
        return f"{timedelta(seconds=round(max(left, 0)))} left"


def _score(trial: Trial | None) -> str:
    if trial is None or trial.val_score is None:
        return "-"
    return trial.lane.facts.val_metric.format(trial.val_score)
