"""`oodbench run`."""

import shlex
import signal
import sys
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from oodbench.cli.options import DataOption, SetOption, SpecArgument, WorkersOption, data_folder
from oodbench.util.errors import UserError

if TYPE_CHECKING:
    from oodbench.study.driver import PoolFactory

app = typer.Typer()


@app.command()
def run(
    spec: SpecArgument,
    out: Annotated[
        Path | None, typer.Option(metavar="DIR", help="The study's folder. Default: runs/<name>.")
    ] = None,
    data: DataOption = None,
    workers: WorkersOption = None,
    cluster: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Describes SLURM jobs or a Dask scheduler.")
    ] = None,
    overrides: SetOption = None,
    accept_edits: Annotated[
        bool,
        typer.Option("--accept-edits", help="Keep finished trials of plugins edited since."),
    ] = False,
) -> None:
    """Run a study, or continue it."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        from oodbench.cluster.forking import warming_up

        with warming_up() if workers != 0 and not cluster else nullcontext():
            from oodbench.spec import load_study

            study = replace(load_study(spec, overrides or ()), accept_edits=accept_edits)
            folder = out or Path("runs") / study.spec.name
            start_pool = _pool_factory(workers, cluster, folder)

            from oodbench.study.display import Display
            from oodbench.study.driver import run_study

            lanes = run_study(study, folder, data_folder(data), start_pool, Display())
    except KeyboardInterrupt:
        print("Stopped. The same command continues the study.", file=sys.stderr)
        raise typer.Exit(130) from None
    statuses = [trial.status for lane in lanes for trial in lane.trials.values()]
    counts = ", ".join(
        f"{statuses.count(s)} {s}" for s in ("done", "pruned", "diverged") if s in statuses
    )
    option = f"--study {shlex.quote(str(folder))}"
    if failed := statuses.count("failed"):
        stopped = len({lane.cell.id for lane in lanes if lane.stopped})
        raise UserError(
            f"{failed} trials failed, and {stopped} cells stopped for it ({counts or 'none done'})."
            f"\n  For the causes: oodbench status {option}\n  The same command tries them again."
        )
    print(f"{folder}: {counts}. For the results: oodbench report {option}")


def _pool_factory(workers: int | None, cluster: Path | None, folder: Path) -> "PoolFactory":
    import torch

    from oodbench.cluster.description import Slurm, read_cluster
    from oodbench.cluster.pool import InlinePool

    if cluster and workers is not None:
        raise UserError("--workers is for this machine. With --cluster, the file sets the workers.")
    if workers == 0:
        return lambda demand: nullcontext(InlinePool())
    if not cluster:
        from oodbench.cluster.local import default_workers, local_pool

        gpus = torch.cuda.device_count()
        return lambda demand: local_pool(workers or default_workers(gpus, demand), gpus)

    from oodbench.cluster.remote import remote_pool
    from oodbench.cluster.slurm import slurm_pool

    if isinstance(described := read_cluster(cluster), Slurm):
        return lambda demand: slurm_pool(described, demand.runnable, folder)
    return lambda demand: remote_pool(described)
