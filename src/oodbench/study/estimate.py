"""What a study will cost, from a few measured steps of each kind of trial."""

import math
import resource
import sys
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from tempfile import TemporaryDirectory

import psutil
import torch

from oodbench.engine.hardware import tune_process
from oodbench.engine.trainer.timing import Cost, Timing
from oodbench.engine.worker.gpus import DeviceChoice
from oodbench.engine.worker.trial import Job, hardware_for
from oodbench.engine.workload import load_workload
from oodbench.search import RandomSearch
from oodbench.spec import Cell, Study, TrialSpec
from oodbench.study.lanes import Lane, Trial, demand

_BYTES_PER_METRIC = 15  # as DuckDB compresses the table
_BYTES_PER_PREDICTION = 12
_EMPTY_DATABASE = 6_000_000
_UNSTORED_SECONDS = 6.0
_SIZE_SAMPLES = 4

Kind = tuple[str, ...]


@dataclass(frozen=True)
class Machine:
    workers: int
    gpus: int
    cores: int

    def at_full_speed(self, small: bool) -> int:
        """Return how many trials run side by side. Large ones on one GPU take turns."""
        return min(self.workers, self.gpus if self.gpus and not small else self.cores)


@dataclass(frozen=True)
class Estimate:
    seconds_per_trial: dict[Kind, float]
    wall_seconds: float
    memory: int
    """Peak bytes of one worker."""
    gpu_memory: int
    """Peak bytes of all the workers on one GPU."""
    disk: int


def missing_data(study: Study, raw: Path) -> dict[str, str]:
    """Return how to get each dataset that is not in the data folder, by label."""
    cells = {(cell.labels["dataset"], cell.labels["variant"]): cell for cell in study.cells}
    return {
        label: source.instructions(raw)
        for (label, _), cell in cells.items()
        for source in cell.trial().dataset.build().sources()
        if source.missing(raw)
    }


def estimate(
    study: Study, lanes: Sequence[Lane], raw: Path, machine: Machine, say: Callable[[str], None]
) -> Estimate:
    """Measure in this process, which must already use a worker's share of the threads.

    `lanes` need only have one of each kind among the study's cells.
    """
    tune_process()
    # Importing and preparing happen in the driver, and then again in the workers.
    start_up = 2 * (time.time() - psutil.Process().create_time())
    costs = _measure_kinds(lanes, raw, machine, say)
    share = max(lanes, key=lambda lane: lane.budget).mean_share()
    examples = {kind_of(lane.cell): lane for lane in lanes}
    searches = [
        (examples[kind], costs[kind])
        for cell in study.cells
        if (kind := kind_of(cell)) in costs
        for _ in study.spec.seeds
    ]
    trials = sum(lane.budget for lane, _ in searches)
    work = sum(share * cost.seconds * lane.budget for lane, cost in searches)
    longest = max(
        (share * cost.seconds + cost.shared_seconds) * math.ceil(lane.budget / lane.runnable())
        for lane, cost in searches
    )
    at_once = machine.at_full_speed(demand(lanes).small)
    training = max((work + trials * _seconds_per_proposal(lanes)) / at_once, longest)
    # Every worker meets every kind of trial, and compiles it.
    warm_up = sum(cost.warm_up_seconds for cost in costs.values())
    gpu_memory = torch.cuda.max_memory_reserved() if machine.gpus else 0
    return Estimate(
        {kind: share * cost.seconds for kind, cost in costs.items()},
        start_up + warm_up + training,
        _peak_memory(),
        gpu_memory * math.ceil(machine.workers / max(machine.gpus, 1)),
        _peak_disk(searches, study.spec.keep, machine.workers, share),
    )


def _peak_disk(searches: Sequence[tuple[Lane, Cost]], keep: str, workers: int, share: float) -> int:
    database = _EMPTY_DATABASE + sum(
        cost.metric_rows * _BYTES_PER_METRIC * lane.budget
        + _BYTES_PER_PREDICTION * sum(s.size for s in lane.facts.splits if s.role == "test")
        for lane, cost in searches
    )
    kept = sum(
        cost.weight_bytes * {"best": 1, "all": lane.budget, "none": 0}[keep]
        for lane, cost in searches
    )
    # A trial in flight holds two sets of weights for each stage, and five to resume from, twice
    # while it saves. Once it has ended, its own stay until the database has its results.
    in_flight = workers * max(
        cost.weight_bytes * (2 * cost.stages + 10 + math.ceil(_UNSTORED_SECONDS / cost.seconds))
        for _, cost in searches
    )
    # Its stages also stay until every algorithm that may share them has run that trial.
    sharing = max(Counter(lane.stage_group(0) for lane in dict(searches)).values())
    waiting = workers * sharing * max(2 * cost.weight_bytes * cost.stages for _, cost in searches)
    # Under Hyperband each search keeps a bracket of trials paused.
    paused = (share < 1) * sum(5 * c.weight_bytes * min(lane.budget, 9) for lane, c in searches)
    return 3 * database + kept + in_flight + waiting + paused  # with its spare copy and a new one


def kind_of(cell: Cell) -> Kind:
    """Cells that differ only in the held-out domain are measured once."""
    return tuple(label for key, label in cell.labels.items() if key != "test_domain")


def _measure_kinds(
    lanes: Sequence[Lane], raw: Path, machine: Machine, say: Callable[[str], None]
) -> dict[Kind, Cost]:
    kinds: dict[Kind, list[Lane]] = defaultdict(list)
    for lane in lanes:
        if lane.seed == lanes[0].seed:
            kinds[kind_of(lane.cell)].append(lane)
    costs = {}
    seen: dict[Path, float] = {}
    device: DeviceChoice = "cuda" if machine.gpus else "cpu"
    with TemporaryDirectory() as scratch:
        for kind, members in kinds.items():
            lane = sorted(members, key=lambda member: member.facts.train_rows)[len(members) // 2]
            say(f"Measuring {lane.cell}")
            probes, heavy = [], lane.facts.is_heavy(lane.cell)
            for sample, spec in enumerate(_samples(lane)):
                workload = load_workload(spec, raw)
                stages = Path(scratch, lane.stage_group(sample))
                stages.mkdir(exist_ok=True)
                job = Job(spec, raw, stages, stages, "", device=device, heavy=heavy)
                hardware = hardware_for(job)
                probes.append(Timing(spec, workload, hardware, stages, seen).measure())
            costs[kind] = max(probes, key=lambda cost: cost.weight_bytes)
            costs[kind].seconds = fmean([cost.seconds for cost in probes])
    return costs


def _samples(lane: Lane) -> list[TrialSpec]:
    """Return the default settings or, if the search varies a trial's size, a few draws of it."""
    sizes = {key: d for key, d in lane.space.items() if key.startswith(("model.", "train."))}
    draws = RandomSearch(lane.space, lane.seed)
    count = min(_SIZE_SAMPLES, lane.budget) if sizes else 1
    return [
        Trial(lane, 0, {key: value for key, value in draws.ask().items() if key in sizes}).spec()
        for _ in range(count)
    ]


def _seconds_per_proposal(lanes: Sequence[Lane]) -> float:
    """Time the driver's proposals on the largest space, with made-up costs."""
    lane = max(lanes, key=lambda lane: len(lane.space))
    search, asks = lane.cell.search.start(lane.space, lane.seed), min(lane.budget, 12)
    started = time.perf_counter()
    for number in range(asks):
        search.tell(search.ask(), 1 / (2 + number * 7 % 5))
    return (time.perf_counter() - started) / asks


def _peak_memory() -> int:
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak if sys.platform == "darwin" else peak * 1024
