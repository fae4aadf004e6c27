"""Training steps that each search needs to reach the best validation score of 40 random trials.

    python benchmarks/speed/search.py --data DIR

It tunes Adam over its declared ranges. A search is stopped once it has spent as many steps as the
40 random trials, and then counts as 1×.
"""

import argparse
import io
from contextlib import nullcontext, suppress
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

from rich.console import Console

from oodbench.cli.options import data_folder
from oodbench.cluster.pool import InlinePool
from oodbench.spec import load_study
from oodbench.store.journal import Journal
from oodbench.study.display import Display
from oodbench.study.driver import run_study
from oodbench.util.errors import UserError

STEPS, RANDOM_TRIALS = 271, 40
TASKS = {
    "rotated-digits": '{ name = "mlp" }',
    "rotated-mnist": '{ name = "mlp", width = 64 }',
    "pacs": '{ name = "timm", frozen = true }',
}
SEARCHES = {
    "forest, 6 initial": '{ name = "smac", surrogate = "forest", initial = 6, trials = 40 }',
    "forest, 16 initial": '{ name = "smac", surrogate = "forest", initial = 16, trials = 40 }',
    "gp, 6 initial": '{ name = "smac", surrogate = "gp", initial = 6, trials = 40 }',
    "hyperband, forest": '{ name = "hyperband", surrogate = "forest", trials = 200 }',
}
SPEC = """
seeds = [{seed}]
keep = "none"
search = {search}
[[datasets]]
name = "{task}"
model = {model}
train = {{ steps = {steps}, eval_every = 30 }}
"""


class EnoughError(Exception):
    pass


class Meter(InlinePool):
    """Counts steps, and ends the study at the target or at the random search's budget."""

    def __init__(self, target):
        super().__init__()
        self.target, self.best, self.steps = target, 0.0, {}

    def submit(self, function, job):
        future = super().submit(function, job)
        events, _ = Journal(job.folder).read()
        self.steps[job.folder] = max((event.get("step", 0) for event in events), default=0) + 1
        if future.result()["status"] == "done":
            self.best = max(self.best, future.result()["val_score"])
        if self.best >= self.target or self.spent() >= 1:
            raise EnoughError
        return future

    def spent(self):
        return sum(self.steps.values()) / (STEPS * RANDOM_TRIALS)


def measure(task, search, seed, raw, target):
    meter = Meter(target)
    with TemporaryDirectory() as folder, suppress(EnoughError):
        spec = Path(folder, "spec.toml")
        spec.write_text(
            SPEC.format(seed=seed, search=search, task=task, model=TASKS[task], steps=STEPS)
        )
        quiet = Display(Console(file=io.StringIO()))
        run_study(load_study(spec), Path(folder, "study"), raw, lambda _: nullcontext(meter), quiet)
    return meter


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--data", type=Path)
    parser.add_argument("--seeds", type=int, default=5)
    options = parser.parse_args()
    raw, seeds = data_folder(options.data), range(options.seeds)
    random = f'{{ name = "random", trials = {RANDOM_TRIALS} }}'
    for task in TASKS:
        try:
            targets = [measure(task, random, seed, raw, target=2).best for seed in seeds]
        except UserError as error:
            print(f"{task}: skipped. {str(error).splitlines()[0]}")
            continue
        print(f"{task}: the random search's best is {median(targets):.1%} (median)", flush=True)
        for name, search in SEARCHES.items():
            meters = [measure(task, search, seed, raw, targets[seed]) for seed in seeds]
            gains = [max(1, 1 / m.spent()) if m.best >= m.target else 1 for m in meters]
            reached = sum(meter.best >= meter.target for meter in meters)
            each = " ".join(f"{gain:.1f}" for gain in gains)
            print(
                f"  {name:20}{median(gains):4.1f}× fewer steps ({each}); reached in {reached}",
                flush=True,
            )


if __name__ == "__main__":
    main()
