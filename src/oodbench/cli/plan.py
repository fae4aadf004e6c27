"""`oodbench plan`."""

import os
import sys
from dataclasses import replace
from datetime import timedelta
from typing import TYPE_CHECKING, Any

import typer

from oodbench.cli.options import (
    DataOption,
    Format,
    FormatOption,
    SetOption,
    SpecArgument,
    WorkersOption,
    data_folder,
)
from oodbench.cli.run import Device, DeviceOption, hide_unwanted_gpus, read_study

if TYPE_CHECKING:
    from oodbench.study.estimate import Estimate

app = typer.Typer()


@app.command()
def plan(
    spec: SpecArgument,
    data: DataOption = None,
    workers: WorkersOption = None,
    device: DeviceOption = Device.AUTO,
    overrides: SetOption = None,
    format: FormatOption = Format.TEXT,
) -> None:
    """List a study's cells and missing data, and measure what it will cost on this machine."""
    hide_unwanted_gpus(device)
    study, raw = read_study(spec, overrides), data_folder(data)

    import pandas as pd
    import torch
    from dask.system import CPU_COUNT

    from oodbench.analysis.verdict.planning import detectable_gap
    from oodbench.cluster.local import default_workers, threads_per_worker
    from oodbench.engine.worker.gpus import usable_gpus
    from oodbench.report.formats import render
    from oodbench.search import count_points
    from oodbench.study.estimate import Machine, estimate, kind_of, missing_data
    from oodbench.study.lanes import demand
    from oodbench.study.preparing import Preparer, in_batches

    def say(line: str) -> None:
        print(line, file=sys.stderr)

    gpus, seeds = usable_gpus(device.value), study.spec.seeds
    missing, preparer = missing_data(study, raw), Preparer(raw, say)
    first, *_ = in_batches(study.cells)
    lanes = preparer.lanes([c for c in first if c.labels["dataset"] not in missing], seeds)
    if not missing:
        preparer.refuse_if_none_applies()
    study = replace(study, cells=[cell for cell in study.cells if not preparer.leaves_out(cell)])
    budgets = {lane.cell.id: lane.budget for lane in lanes}
    rows: list[dict[str, Any]] = []
    for cell in study.cells:
        budget = budgets.get(cell.id) or min(cell.search.trials, count_points(cell.space(10**9)))
        rows.append({**cell.labels, "trials": int(budget) * len(seeds)})
    notes = [f"{len(rows):,} cells, {sum(row['trials'] for row in rows):,} trials."]
    if lanes:
        count = default_workers(gpus, demand(lanes)) if workers is None else max(workers, 1)
        torch.set_num_threads(threads_per_worker(count, os.environ))
        cost = estimate(study, lanes, raw, Machine(count, gpus, CPU_COUNT), say)
        for row, cell in zip(rows, study.cells, strict=True):
            seconds = cost.seconds_per_trial.get(kind_of(cell))
            row["seconds_per_trial"] = seconds and float(f"{seconds:.3g}")
        notes += _summary(cost, count, partial=bool(missing))
    if (most := study.spec.compare.max_seeds or 0) > len(seeds):
        notes.append(
            f"Added seeds can raise the trials and the time {round(most / len(seeds), 1):g}-fold."
        )
    contenders = [cell for cell in study.cells if not cell.auxiliary]
    notes += detectable_gap(contenders, len(seeds), study.spec.compare)
    notes += missing.values()
    frame = pd.DataFrame(rows)
    print(render(frame if frame.variant.any() else frame.drop(columns="variant"), format))
    print("", *notes, sep="\n", file=sys.stdout if format == Format.TEXT else sys.stderr)


def _summary(cost: "Estimate", workers: int, partial: bool) -> list[str]:
    from rich.filesize import decimal

    scope = ", for the datasets that are here" if partial else ""
    gpu = f", and {decimal(cost.gpu_memory)} of each GPU" if cost.gpu_memory else ""
    return [
        f"Time: {timedelta(seconds=round(cost.wall_seconds))} with --workers {workers}{scope}.",
        f"Memory: {decimal(cost.memory)} a worker{gpu}.",
        f"Disk: {decimal(cost.disk)}, besides the data and its cache.",
    ]
