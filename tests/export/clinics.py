"""A small study of a table, with plugins of its own."""

import shutil
from pathlib import Path

import numpy as np
import pandas as pd
from harness import run_spec

SPEC = """
plugins = ["mine.py"]
search.name = "none"
optimizers = [{ name = "adam", lr = 0.02 }]
algorithms = [{ name = "erm" }]

[[datasets]]
name = "table"
path = "rows.csv"
target = "y"
inputs = ["a", "b", "ward"]
domain = "site"
test = "east"
model = { name = "own" }
train = { steps = 31, eval_every = 10, batch_size = 32 }
"""


def visits(rows=300, seed=0, classes=("low", "mid", "high")):
    rng = np.random.default_rng(seed)
    a, b = rng.normal(size=(2, rows)).round(5)
    risk = a + 0.4 * rng.normal(size=rows)
    return pd.DataFrame(
        {
            "a": a,
            "b": b,
            "ward": rng.choice(["day", "night"], rows),
            "site": rng.choice(["north", "south", "east"], rows),
            "y": np.array(classes)[np.digitize(risk, [-0.5, 0.5])] if classes else 100 + risk,
        }
    )


def study_of(folder, *overrides, rows=None):
    """Return the options that name the study and its plugin file."""
    folder.mkdir(exist_ok=True)
    (visits() if rows is None else rows).to_csv(folder / "rows.csv", index=False)
    shutil.copy(Path(__file__).with_name("own_networks.py"), folder / "mine.py")
    return ["--study", run_spec(folder, SPEC, *overrides), "--plugin", folder / "mine.py"]
