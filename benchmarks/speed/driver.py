"""What the driver costs per trial, over a study of trials that do next to nothing.

    python benchmarks/speed/driver.py [--cells 100] [--trials 200] [--search smac]

This file is also the study's plugin.
"""

import argparse
import subprocess
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import psutil

from oodbench import hookimpl
from oodbench.api import Classification, Dataset, Protocol, Rows, Split

SPEC = """
plugins = [{file!r}]
search = {{ name = "{search}", trials = {trials} }}
datasets = [{{ name = "trivial", copy_number = {{ grid = {cells} }} }}]
"""


class Trivial(Dataset):
    copy_number: int = 0

    def protocol(self):
        return Protocol(model={"name": "linear"}, train={"steps": 1})

    def task(self):
        return Classification(shape=(2,), outputs=2)

    def prepare(self, raw, seed):
        x = np.random.default_rng(self.copy_number).normal(size=(600, 2)).astype(np.float32)
        rows = Rows.of(x, x[:, 0] > 0)
        return [Split(role, role, rows[i::3]) for i, role in enumerate(("train", "val", "test"))]


@hookimpl
def oodbench_datasets():
    return {"trivial": f"{__name__}:Trivial"}


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--cells", type=int, default=100)
    parser.add_argument("--trials", type=int, default=200)
    parser.add_argument("--search", default="smac")
    options = parser.parse_args()
    tenth = options.cells * options.trials // 10
    with TemporaryDirectory() as folder:
        spec = Path(folder, "spec.toml")
        spec.write_text(
            SPEC.format(**vars(options) | {"cells": list(range(options.cells))}, file=__file__)
        )
        run = [sys.executable, "-m", "oodbench", "run", spec, "--out", spec.with_name("study")]
        print("trials  driver CPU ms/trial  driver MB")
        with psutil.Popen([*run, "--workers=1"], stderr=subprocess.PIPE, text=True) as driver:
            for count, _ in enumerate((line for line in driver.stderr if line[0] == "["), 1):
                if count == 1:
                    before = sum(driver.cpu_times()[:2])
                if count % tenth == 0:
                    now, memory = sum(driver.cpu_times()[:2]), driver.memory_info().rss
                    print(
                        f"{count:6}  {(now - before) / tenth * 1e3:19.1f}  {memory / 1e6:9.0f}",
                        flush=True,
                    )
                    before = now
        started = time.perf_counter()
        subprocess.run(run, check=True, capture_output=True)
        print(f"Running the finished study again: {time.perf_counter() - started:.1f} s")


if __name__ == "__main__":
    main()
