"""From a validated study to its lanes."""

from collections.abc import Callable, Sequence
from pathlib import Path

from oodbench.cluster.pool import Demand
from oodbench.spec import Cell, Study
from oodbench.study.facts import Facts, gather_facts
from oodbench.study.lanes import Lane
from oodbench.study.pruning import HyperbandLane


def prepare_lanes(study: Study, raw: Path, say: Callable[[str], None]) -> list[Lane]:
    facts = gather_facts(study, raw, say)
    seeds = study.spec.seeds
    return [_lane(cell, seed, facts[cell.id, seed]) for cell in study.cells for seed in seeds]


def _lane(cell: Cell, seed: int, facts: Facts) -> Lane:
    if cell.search.prunes and facts.space(cell):
        return HyperbandLane(cell, seed, facts)
    return Lane(cell, seed, facts)


def demand(lanes: Sequence[Lane]) -> Demand:
    small = all(lane.facts.is_small(lane.cell) for lane in lanes)
    return Demand(sum(lane.runnable() for lane in lanes), small)
