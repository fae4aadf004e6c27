"""The order in which trials start."""

import heapq
from collections import deque
from collections.abc import Sequence

from oodbench.study.lanes import Lane, Trial


class Queue:
    """Lowest trial number first, so that a study stopped early has spent equally on every cell.

    Within a number, one algorithm goes at a time. Trials that could share a stage then seldom
    wait for each other, and neighbours use the same data.
    """

    def __init__(self, lanes: Sequence[Lane]) -> None:
        algorithms = _first_positions([lane.cell.labels["algorithm"] for lane in lanes])
        datasets = _first_positions([lane.cell.labels["dataset"] for lane in lanes])
        self._order = {
            lane: (algorithms[i], datasets[i], lane.seed, i) for i, lane in enumerate(lanes)
        }
        self._lanes = lanes
        self._heap: list[tuple[int, tuple[int, int, int, int]]] = []
        self._queued: set[Lane] = set()
        self._proposed: deque[Trial] = deque()
        for lane in lanes:
            self.wake(lane)

    def wake(self, lane: Lane) -> None:
        """Queue a lane if it has a trial that can start."""
        if lane not in self._queued and (number := lane.next_number()) is not None:
            heapq.heappush(self._heap, (number, self._order[lane]))
            self._queued.add(lane)

    def retry(self, trial: Trial) -> None:
        self._proposed.appendleft(trial)

    def ready(self) -> bool:
        """Tell whether a trial can start, proposing it now so that no worker waits for that."""
        while self._heap and not self._proposed:
            lane = self._lanes[heapq.heappop(self._heap)[1][-1]]
            self._queued.remove(lane)
            if lane.next_number() is not None:
                self._proposed.append(lane.propose())
                self.wake(lane)
        return bool(self._proposed)

    def pop(self) -> Trial:
        return self._proposed.popleft()


def _first_positions(labels: list[str]) -> list[int]:
    first: dict[str, int] = {}
    return [first.setdefault(label, len(first)) for label in labels]
