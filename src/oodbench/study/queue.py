"""The order in which trials start."""

import heapq
from collections import deque
from collections.abc import Sequence

from oodbench.study.lanes import Lane, Trial


class Queue:
    """Lowest trial number first, so that a study stopped early has spent equally on every cell.

    Within a number, neighbours use the same data. A trial that might wait for a running one's
    stages lets others go first.
    """

    def __init__(self, lanes: Sequence[Lane]) -> None:
        first: dict[str, int] = {}
        self._order = {
            lane: (first.setdefault(lane.cell.data_id, i), lane.seed, i)
            for i, lane in enumerate(lanes)
        }
        self._lanes = lanes
        self._heap: list[tuple[int, tuple[int, int, int]]] = []
        self._queued: set[Lane] = set()
        self._proposed: deque[Trial] = deque()
        self._unsettled: set[Trial] = set()
        for lane in lanes:
            self._wake(lane)

    def release(self, trial: Trial) -> None:
        """Note that a trial has ended, which may let its lane go on."""
        self._unsettled.remove(trial)
        self._wake(trial.lane)

    def retry(self, trial: Trial) -> None:
        self._proposed.appendleft(trial)

    def ready(self) -> bool:
        """Tell whether a trial can start, proposing it now so that no worker waits for that."""
        while self._heap and not self._proposed:
            lane = self._take()
            self._queued.remove(lane)
            if lane.next_number() is not None and (trial := lane.propose()):
                self._proposed.append(trial)
                self._unsettled.add(trial)
                self._wake(lane)
        return bool(self._proposed)

    def pop(self) -> Trial:
        return self._proposed.popleft()

    def _wake(self, lane: Lane) -> None:
        if lane not in self._queued and (number := lane.next_number()) is not None:
            heapq.heappush(self._heap, (number, self._order[lane]))
            self._queued.add(lane)

    def _take(self) -> Lane:
        """Remove the first lane that shares no running trial's stages, or else the first of all."""
        busy = {trial.lane.stage_group(trial.number) for trial in self._unsettled}
        passed = []
        while self._heap:
            number, order = self._heap[0]
            if self._lanes[order[-1]].stage_group(number) not in busy:
                break
            passed.append(heapq.heappop(self._heap))
        _, order = heapq.heappop(self._heap) if self._heap else passed.pop(0)
        for entry in passed:
            heapq.heappush(self._heap, entry)
        return self._lanes[order[-1]]
