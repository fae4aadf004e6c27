"""`oodbench run`."""

import os
import shlex
import sys
from contextlib import nullcontext
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from oodbench.cli.options import DataOption, SetOption, SpecArgument, WorkersOption, data_folder
from oodbench.util.errors import UserError
from oodbench.util.signals import termination_as_interrupt

if TYPE_CHECKING:
    from oodbench.spec import Study
    from oodbench.study.driver import PoolFactory, Tally

app = typer.Typer()


class Device(StrEnum):
    AUTO = "auto"
    CPU = "cpu"
    CUDA = "cuda"


DeviceOption = Annotated[Device, typer.Option(help="Where trials run. auto takes any GPUs.")]


@app.command()
def run(
    spec: SpecArgument,
    out: Annotated[
        Path | None, typer.Option(metavar="DIR", help="The study's folder. Default: runs/<name>.")
    ] = None,
    data: DataOption = None,
    workers: WorkersOption = None,
    device: DeviceOption = Device.AUTO,
    cluster: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Describes SLURM jobs or a Dask scheduler.")
    ] = None,
    overrides: SetOption = None,
    accept_edits: Annotated[
        bool,
        typer.Option("--accept-edits", help="Keep finished trials of code edited since."),
    ] = False,
    tensorboard: Annotated[
        bool, typer.Option("--tensorboard", help="Write curves to tensorboard/ in the study.")
    ] = False,
    show_test: Annotated[
        bool, typer.Option("--show-test", help="Put test scores among those curves.")
    ] = False,
) -> None:
    """Run a study, or continue it."""
    from oodbench.cluster.forking import warming_up

    if show_test and not tensorboard:
        raise UserError("--show-test adds to the curves of --tensorboard. Give both.")
    hide_unwanted_gpus(device)
    try:
        with (
            termination_as_interrupt(),
            warming_up() if workers != 0 and not cluster else nullcontext(),
        ):
            study = read_study(spec, overrides)
            folder = out or Path("runs") / study.spec.name
            start_pool = _pool_factory(workers, cluster, device, folder)

            from oodbench.study.board import Board
            from oodbench.study.display import Display
            from oodbench.study.driver import run_study

            tally = run_study(
                study,
                folder,
                data_folder(data),
                start_pool,
                Display(),
                device=device.value,
                accept_edits=accept_edits,
                watchers=[Board(folder, show_test)] if tensorboard else [],
            )
    except KeyboardInterrupt:
        print("Stopped. The same command continues the study.", file=sys.stderr)
        raise typer.Exit(130) from None
    _conclude(folder, tally)


def read_study(spec: Path, overrides: list[str] | None) -> "Study":
    from oodbench.spec import load_study
    from oodbench.util.stalls import watched

    with watched(f"Reading {spec}"):  # which runs its plugins' code
        return load_study(spec, overrides or ())


def hide_unwanted_gpus(device: Device) -> None:
    """Keep frozen features and plugins' own code on the CPU too."""
    if device == Device.CPU:
        os.environ["CUDA_VISIBLE_DEVICES"] = ""


def _conclude(folder: Path, tally: "Tally") -> None:
    from oodbench.analysis.labels import count
    from oodbench.store.journal import FINISHED

    counts = ", ".join(f"{tally.statuses[s]} {s}" for s in FINISHED if tally.statuses[s])
    option = f"--study {shlex.quote(str(folder))}"
    if failed := tally.statuses["failed"]:
        raise UserError(
            f"{count(failed, 'trial')} failed, and {count(len(tally.stopped_cells), 'cell')} "
            f"stopped for it ({counts or 'none done'}).\n  For the causes: oodbench status {option}"
            "\n  The same command tries them again."
        )
    print(f"{folder}: {counts or 'nothing to run'}. For the results: oodbench report {option}")


def _pool_factory(
    workers: int | None, cluster: Path | None, device: Device, folder: Path
) -> "PoolFactory":
    if cluster and workers is not None:
        raise UserError("--workers is for this machine. With --cluster, the file sets the workers.")
    return _on_cluster(cluster, device, folder) if cluster else _on_this_machine(workers, device)


def _on_this_machine(workers: int | None, device: Device) -> "PoolFactory":
    from oodbench.cluster.pool import InlinePool
    from oodbench.engine.worker.gpus import usable_gpus

    gpus = usable_gpus(device.value)
    if workers == 0:
        return lambda demand: nullcontext(InlinePool())

    from oodbench.cluster.local import default_workers, local_pool

    return lambda demand: local_pool(workers or default_workers(gpus, demand), gpus)


def _on_cluster(file: Path, device: Device, folder: Path) -> "PoolFactory":
    from oodbench.cluster.description import Slurm, read_cluster
    from oodbench.cluster.remote import remote_pool
    from oodbench.cluster.slurm import slurm_pool

    if not isinstance(described := read_cluster(file), Slurm):
        return lambda demand: remote_pool(described)
    jobs = described.model_copy(update={"gpus": 0}) if device == Device.CPU else described
    return lambda demand: slurm_pool(jobs, demand.runnable, folder)
