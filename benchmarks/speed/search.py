"""Training steps that each search needs to reach the best validation score of 40 random trials.

    python benchmarks/speed/search.py --data DIR

It tunes Adam over its default ranges. A search is stopped once it has spent as many steps as the
40 random trials, and then counts as 1×. The searches were tuned on PACS and the two kinds of
digits, under seeds from 100, and never on the other tasks.
"""

import argparse
import io
import math
from contextlib import nullcontext, suppress
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

import numpy as np
import pandas as pd
from rich.console import Console
from sklearn.datasets import make_classification, make_friedman1

from oodbench.cli.options import data_folder
from oodbench.cluster.pool import InlinePool
from oodbench.spec import load_study
from oodbench.study.display import Display
from oodbench.study.driver import run_study
from oodbench.util.errors import UserError

STEPS, RANDOM_TRIALS = 271, 40
TABLE = """
model = {{ name = "mlp", width = 64 }}
path = "../{name}.csv"
target = "target"
domain = "site"
test = "0"
"""
TASKS = {
    "rotated-digits": 'model = { name = "mlp" }',
    "rotated-mnist": 'model = { name = "mlp", width = 64 }',
    "pacs": 'model = { name = "timm", frozen = true }',
    "colored-digits": 'model = { name = "mlp", width = 64 }\nlabel_noise = 0.1',
    "table": TABLE.format(name="table"),
    "regression": TABLE.format(name="regression"),
}
SEARCHES = {
    "smac": '{ name = "smac", trials = 40 }',
    "hyperband": '{ name = "hyperband", trials = 200 }',
}
SPEC = """
seeds = [{seed}]
keep = "none"
search = {search}
[[datasets]]
name = "{dataset}"
train = {{ steps = {steps}, eval_every = 30 }}
{settings}
"""


class EnoughError(Exception):
    pass


class Meter(InlinePool):
    """Counts steps, and ends the study at the target or at the random search's budget."""

    def __init__(self, target, sign):
        super().__init__()
        self.target, self.sign, self.best, self.steps = target, sign, -math.inf, {}

    def submit(self, function, job):
        future = super().submit(function, job)
        result = future.result().result
        self.steps[job.folder] = result.updates or STEPS * job.share + 1  # if it paused
        if result.status == "done":
            self.best = max(self.best, self.sign * result.val_score)
        if self.best >= self.target or self.spent() >= 1:
            raise EnoughError
        return future

    def spent(self):
        return sum(self.steps.values()) / (STEPS * RANDOM_TRIALS)

    def gain(self):
        return max(1, 1 / self.spent()) if self.best >= self.target else 1


def write_tables(folder):
    inputs, classes = make_classification(4000, 16, n_informative=8, n_classes=5, random_state=1)
    tables = {
        "table": (inputs, np.array(list("abcde"))[classes]),
        "regression": make_friedman1(4000, noise=1.0, random_state=1),
    }
    for name, (inputs, target) in tables.items():
        table = pd.DataFrame(inputs).add_prefix("x").assign(target=target, site=np.arange(4000) % 4)
        table.to_csv(Path(folder, f"{name}.csv"), index=False)


def measure(task, search, seed, raw, scratch, target):
    meter = Meter(target, sign=-1 if task == "regression" else 1)  # its score is an error
    with TemporaryDirectory(dir=scratch) as folder, suppress(EnoughError):
        spec = Path(folder, "spec.toml")
        dataset = {"dataset": "table" if task == "regression" else task, "settings": TASKS[task]}
        spec.write_text(SPEC.format(seed=seed, search=search, steps=STEPS, **dataset))
        quiet = Display(Console(file=io.StringIO()))
        run_study(load_study(spec), Path(folder, "study"), raw, lambda _: nullcontext(meter), quiet)
    return meter


def report(task, searches, seeds, raw, scratch):
    random = f'{{ name = "random", trials = {RANDOM_TRIALS} }}'
    targets = [measure(task, random, seed, raw, scratch, target=math.inf).best for seed in seeds]
    print(f"{task}: the random search's best is {abs(median(targets)):.3f} (median)", flush=True)
    for name in searches:
        meters = [measure(task, SEARCHES[name], s, raw, scratch, targets[s]) for s in seeds]
        gains = [meter.gain() for meter in meters]
        reached = sum(meter.best >= meter.target for meter in meters)
        each = " ".join(f"{gain:.1f}" for gain in gains)
        print(
            f"  {name:12}{median(gains):4.1f}× fewer steps ({each}); reached in {reached}",
            flush=True,
        )


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--data", type=Path)
    parser.add_argument("--seeds", type=int, default=10)
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=list(TASKS))
    parser.add_argument("--searches", nargs="+", choices=SEARCHES, default=list(SEARCHES))
    options = parser.parse_args()
    raw, seeds = data_folder(options.data), range(options.seeds)
    with TemporaryDirectory() as scratch:
        write_tables(scratch)
        for task in options.tasks:
            try:
                report(task, options.searches, seeds, raw, scratch)
            except UserError as error:
                print(f"{task}: skipped. {str(error).splitlines()[0]}")


if __name__ == "__main__":
    main()
