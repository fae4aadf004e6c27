"""Time what the comparison with peers leaves out, on small and large inputs, in CPU seconds.

OMP_NUM_THREADS=1 python benchmarks/speed/extras.py [commands] [choices] [preparing]
"""

import json
import math
import os
import random
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory, mkdtemp

from watching import OODBENCH, study_command, watch

from oodbench.plugin.registry import catalogue

MODELS = {
    "small MLP": ({"name": "mlp", "width": 128}, 300),
    "2,048 features": ({"name": "mlp", "width": 2048, "depth": 1}, 40),
    "ConvNet": ({"name": "convnet"}, 10),
}


def choices(folder):
    """Every algorithm with SGD, and ERM with every optimizer, against ERM with SGD."""
    from oodbench.api import InapplicableError
    from oodbench.engine.hardware import CPU, tune_process
    from oodbench.engine.trainer.run import Trainer, Workspace
    from oodbench.engine.workload import load_workload
    from oodbench.spec import load_study

    def seconds(algorithm, optimizer, model, steps):
        place = Path(mkdtemp(dir=folder))
        dataset = {"name": "colored-digits", "model": model, "train": {"steps": steps}}
        dataset["train"] |= {"eval_every": steps, "train_sample": 128}
        methods = {"algorithms": [{"name": algorithm}], "optimizers": [{"name": optimizer}]}
        study_command(place, {"datasets": [dataset], **methods})
        [cell] = load_study(place / "spec.toml").cells
        spec = cell.trial(steps=steps)
        workload = load_workload(spec, place)
        began = time.process_time()
        try:
            Trainer(spec, workload, CPU, Workspace(place, place)).fit()
        except InapplicableError:
            return math.nan
        return time.process_time() - began

    tune_process()
    algorithms, optimizers = (
        [name for name in catalogue().entries[kind] if not name.startswith("example-")]
        for kind in ("algorithm", "optimizer")
    )
    pairs = [(name, "sgd") for name in algorithms] + [("erm", name) for name in optimizers]
    print(f"{'':24}" + "".join(f"{title:>16}" for title in MODELS))
    base = []
    for pair in dict.fromkeys(pairs):
        seconds(*pair, {"name": "linear"}, 2)  # for its imports
        times = [seconds(*pair, *size) for size in MODELS.values()]
        if not base:
            base = times
            print(f"{'erm with sgd, seconds':24}" + "".join(f"{t:16.2f}" for t in times))
        else:
            ratios = "".join(f"{t / b:15.1f}×" for t, b in zip(times, base, strict=True))
            print(f"{' with '.join(pair):24}{ratios}", flush=True)


def commands(folder):
    """Starting, resuming after SIGKILL, and importing."""

    def show(title, seconds, timing):
        print(f"{title:56}{seconds:6.2f} s{timing.memory:7.0f} MB", flush=True)

    def whole(title, *arguments):
        timing = watch([*OODBENCH, *arguments], folder)
        show(title, timing.total.cpu, timing)

    whole("oodbench --help", "--help")
    for width in (128, 4096):
        place = Path(mkdtemp(dir=folder))
        dataset = {"name": "colored-digits", "model": {"name": "mlp", "width": width}}
        dataset["train"] = {"steps": 100_000, "eval_every": 1}
        command = study_command(place, {"datasets": [dataset], "save_every": 0.01})
        fresh = watch(command, place, kill_at=4)
        show(f"MLP of width {width}: first checkpoint", fresh.marks[0].cpu, fresh)
        resumed = watch(command, place, kill_at=len(fresh.marks) + 1)
        show(f"MLP of width {width}: restored after SIGKILL", resumed.marks[-1].cpu, resumed)
    for runs in (40, 2000):
        write_sweep(folder / f"sweep-{runs}", runs)
        arguments = ["domainbed", f"sweep-{runs}", f"--out=from-sweep-{runs}"]
        whole(f"import domainbed, {runs:,} runs × 18 checkpoints", "import", *arguments)
    for rows in (1000, 100_000):
        lines = (f"{random.random()},{random.random()}\n" for _ in range(rows))
        (folder / "table.csv").write_text("id,ood\n" + "".join(lines))
        arguments = ["table", "table.csv", "--id=id", "--ood=ood", f"--out=from-table-{rows}"]
        whole(f"import table, {rows:,} rows", "import", *arguments)


def write_sweep(folder, runs):
    splits = [f"env{domain}_{part}_acc" for domain in range(4) for part in ("in", "out")]
    for run in range(runs):
        args = {"algorithm": "ERM", "dataset": "PACS", "test_envs": [run % 4], "seed": run}
        args |= {"trial_seed": run // 4 % 2, "hparams_seed": run // 8}
        fixed = {"args": args, "hparams": {"lr": random.random() / 100, "batch_size": 32}}
        records = (
            fixed | {"step": 300 * i} | {split: random.random() for split in splits}
            for i in range(18)
        )
        (place := folder / str(run)).mkdir(parents=True)
        (place / "results.jsonl").write_text("".join(json.dumps(r) + "\n" for r in records))
        (place / "done").touch()


def preparing(folder):
    """From a dataset's files to rows that a model can train on."""
    import samples
    from inside import workload_of

    from oodbench.engine.hardware import tune_process
    from oodbench.engine.workload import forget_workloads

    tune_process()
    linear, text = {"name": "linear"}, {"name": "transformers", "max_tokens": 300}
    for name, sample, share, model in (
        ("colored-mnist", "mnist", 1, linear),
        ("rotated-mnist", "mnist", 1, linear),
        ("pacs", "pacs", 0.1, linear),
        ("civilcomments", "civilcomments", 0.05, text),
    ):
        for part in (share / 10, share):
            data = Path(mkdtemp(dir=folder))
            samples.WRITERS[sample][1](part, data, None)
            os.environ["OODBENCH_CACHE"] = str(data / "cache")
            arch = {"arch": str(data / "distilbert-base-uncased")} if model is text else {}
            seconds = []
            for _ in range(2):
                forget_workloads()
                began = time.process_time()
                work = workload_of(name, model | arch, data)
                seconds.append(time.process_time() - began)
            rows = sum(len(split.rows) for split in work.splits)
            print(f"{name:16}{rows:8,} rows {seconds[0]:6.2f} s, and again {seconds[1]:.2f} s")


if __name__ == "__main__":
    # `commands` is first: the others import torch, which would count in its children's memory.
    parts = {part.__name__: part for part in (commands, choices, preparing)}
    if set(sys.argv[1:]) - set(parts):
        sys.exit(__doc__)
    for name in (name for name in parts if name in (sys.argv[1:] or parts)):
        with TemporaryDirectory() as scratch:
            parts[name](Path(scratch))
