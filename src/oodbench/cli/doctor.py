"""`oodbench doctor`."""

import typer

from oodbench.util.errors import UserError

app = typer.Typer()


@app.command()
def doctor() -> None:
    """Say what this machine can train on, proved by a few steps on each device."""
    import platform

    import torch

    from oodbench import __version__
    from oodbench.engine.worker.examination import examine_cpu, examine_gpus
    from oodbench.engine.worker.gpus import USE_THE_CPU, usable_gpus

    print(f"oodbench {__version__}, torch {torch.__version__}, Python {platform.python_version()}")
    print(cpu := examine_cpu(), flush=True)
    faulty = [] if cpu.sound else ["the CPU"]
    gpus = usable_gpus("auto")
    for gpu in examine_gpus(gpus):
        print(gpu, flush=True)
        faulty += [] if gpu.sound else [gpu.label]
    if faulty:
        way_out = f" CUDA_VISIBLE_DEVICES can leave a GPU out. {USE_THE_CPU}" if cpu.sound else ""
        raise UserError(f"The check failed on {', '.join(faulty)}.{way_out}")
    where = f"{gpus} GPU{'s' * (gpus > 1)}" if gpus else "the CPU, as there is no GPU"
    print(f"Trials will run on {where}.")
