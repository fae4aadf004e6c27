"""What a study will cost, from a few measured steps of each kind of trial."""

import math
import resource
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from tempfile import TemporaryDirectory

import psutil
import torch

from oodbench.engine.hardware import Hardware, tune_process
from oodbench.engine.trainer.timing import Cost, Timing
from oodbench.engine.workload import load_workload
from oodbench.search import RandomSearch
from oodbench.spec import Cell, Study, TrialSpec
from oodbench.study.lanes import Lane, Trial

_BYTES_PER_METRIC = 6  # as DuckDB compresses the table
_SIZE_SAMPLES = 4


@dataclass(frozen=True)
class Estimate:
    seconds_per_trial: dict[str, float]
    """By cell id."""
    wall_seconds: float
    memory: int
    """Peak bytes of one worker."""
    gpu_memory: int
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
    study: Study, lanes: Sequence[Lane], raw: Path, workers: int, say: Callable[[str], None]
) -> Estimate:
    """Measure in this process, which must already use a worker's share of the threads."""
    tune_process()
    # Importing and preparing happen in the driver, and then again in the workers.
    start_up = 2 * (time.time() - psutil.Process().create_time())
    costs = _measure_kinds(lanes, raw, say)
    share = max(lanes, key=lambda lane: lane.budget).mean_share()
    seconds = {lane.cell.id: share * costs[_kind(lane.cell)].seconds for lane in lanes}
    work = sum(seconds[lane.cell.id] * lane.budget for lane in lanes) + _search_seconds(lanes)
    longest = max(
        (seconds[lane.cell.id] + costs[_kind(lane.cell)].shared_seconds)
        * math.ceil(lane.budget / lane.runnable())
        for lane in lanes
    )
    kept = {"best": lambda lane: 1, "all": lambda lane: lane.budget, "none": lambda lane: 0}
    disk = sum(
        cost.metric_rows * _BYTES_PER_METRIC * lane.budget
        + cost.weight_bytes * kept[study.spec.keep](lane)
        for lane in lanes
        for cost in [costs[_kind(lane.cell)]]
    )
    # A trial in flight holds two sets of weights for each stage, and about five to resume from.
    disk += workers * max(cost.weight_bytes * (2 * cost.stages + 5) for cost in costs.values())
    if share < 1:  # each search keeps a bracket of trials paused
        disk += sum(
            5 * costs[_kind(lane.cell)].weight_bytes * min(lane.budget, 9) for lane in lanes
        )
    return Estimate(
        seconds,
        start_up + max(work / workers, longest),
        _peak_memory(),
        torch.cuda.max_memory_reserved() if torch.cuda.is_available() else 0,
        disk,
    )


def _kind(cell: Cell) -> tuple[str, ...]:
    """Cells that differ only in the held-out domain are measured once."""
    return tuple(label for key, label in cell.labels.items() if key != "test_domain")


def _measure_kinds(
    lanes: Sequence[Lane], raw: Path, say: Callable[[str], None]
) -> dict[tuple[str, ...], Cost]:
    kinds: dict[tuple[str, ...], list[Lane]] = defaultdict(list)
    for lane in lanes:
        if lane.seed == lanes[0].seed:
            kinds[_kind(lane.cell)].append(lane)
    costs = {}
    seen: dict[Path, float] = {}
    with TemporaryDirectory() as scratch:
        for kind, members in kinds.items():
            lane = sorted(members, key=lambda member: member.facts.train_rows)[len(members) // 2]
            say(f"Measuring {lane.cell}")
            probes = []
            for sample, spec in enumerate(_samples(lane)):
                workload = load_workload(spec, raw)
                hardware = Hardware.choose(
                    spec.train.precision, spec.optimizer.load().needs_closure
                )
                stages = Path(scratch, f"{lane.cell.family}-{sample}")
                stages.mkdir(exist_ok=True)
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


def _search_seconds(lanes: Sequence[Lane]) -> float:
    """Time the driver's proposals on the largest space, with made-up costs."""
    lane = max(lanes, key=lambda lane: len(lane.space))
    search, asks = lane.cell.search.start(lane.space, lane.seed), min(lane.budget, 12)
    started = time.perf_counter()
    for number in range(asks):
        search.tell(search.ask(), 1 / (2 + number * 7 % 5))
    return (time.perf_counter() - started) / asks * sum(lane.budget for lane in lanes)


def _peak_memory() -> int:
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak if sys.platform == "darwin" else peak * 1024
