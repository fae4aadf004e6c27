"""Small plugins for testing the harness itself."""

import os
import signal
import threading
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Literal

import numpy as np
from torch import nn

from oodbench import hookimpl
from oodbench.api import (
    Algorithm,
    Classification,
    Dataset,
    Model,
    Network,
    Phase,
    Protocol,
    Regression,
    Risk,
    Rows,
    Search,
    Split,
    domain_splits,
)


class Blobs(Dataset):
    """Three domains of points, labelled by the sign of their first coordinate."""

    scramble: str = ""
    """The domain whose labels are shuffled."""
    size_file: Path | None = None
    regression: bool = False

    def protocol(self):
        train = {"steps": 12, "eval_every": 4, "batch_size": 16}
        return Protocol(model={"name": "mlp", "width": 8, "depth": 1}, train=train, test="c")

    def domains(self):
        return ["a", "b", "c"]

    def task(self):
        return Regression(shape=(4,)) if self.regression else Classification(shape=(4,), outputs=2)

    def prepare(self, raw, seed):
        size = int(self.size_file.read_text()) if self.size_file else 300
        rng = np.random.default_rng(0)
        env = np.arange(size) % 3
        x = rng.normal(size=(size, 4)).astype(np.float32)
        y = x[:, 0].copy() if self.regression else x[:, 0] > 0
        x[:, 1] += env
        if self.scramble:
            inside = env == self.domains().index(self.scramble)
            y[inside] = rng.permutation(y[inside])
        return domain_splits(Rows.of(x, y, env), self.domains(), seed)


class Unvalidated(Blobs):
    def domains(self):
        return []

    def prepare(self, raw, seed):
        x = np.random.default_rng(0).normal(size=(80, 4)).astype(np.float32)
        rows = Rows.of(x, x[:, 0] > 0)
        return [Split("fit", "train", rows[:60]), Split("test", "test", rows[60:])]

    def protocol(self):
        return Protocol(model={"name": "linear"}, train={"steps": 12, "eval_every": 4})


class Noisy(Model):
    """Has all the state that a resume can lose: batch statistics and dropout's draws."""

    def build(self, task):
        features = nn.Sequential(nn.Linear(4, 16), nn.BatchNorm1d(16), nn.ReLU(), nn.Dropout(0.3))
        return Network(features, nn.Linear(16, task.outputs))


class TwoStage(Algorithm):
    """Trains again on rows drawn by the first stage's errors and by chance."""

    def fit(self, run, data):
        first = run.train("first", data, Phase(Risk(run.task)))
        wrong = run.predict(first, data).argmax(1).numpy() != data.targets
        keep = wrong | (run.rng.random(len(data)) < 0.7)
        run.record("choice", "train", {"kept": keep.sum()})
        return run.train("final", data[keep], Phase(Risk(run.task)))


class Faulty(Algorithm):
    """Goes wrong for as long as the file `while_exists` does."""

    how: Literal["raise", "die", "die-once"] = "raise"
    while_exists: Path
    unused: Annotated[float, Search(0, 1)] = 0.0

    def fit(self, run, data):
        net = run.train("final", data, Phase(Risk(run.task)))
        if self.while_exists.exists():
            if self.how == "raise":
                raise ZeroDivisionError("a bug in the plugin")
            if self.how == "die-once":
                self.while_exists.unlink()
            os.kill(os.getpid(), signal.SIGKILL)
        return net


class Negating(Algorithm):
    """Changes the network after its stage has ended."""

    def fit(self, run, data):
        net = run.train("final", data, Phase(Risk(run.task)))
        for parameter in net.head.parameters():
            parameter.data.neg_()
        return net


class Smoothed(Classification):
    def losses(self, outputs, targets):
        return nn.functional.cross_entropy(outputs, targets, reduction="none", label_smoothing=0.5)


class Smoothing(Algorithm):
    """Plain ERM but for the task that it is given."""

    def fit(self, run, data):
        return run.train("final", data, Phase(Risk(Smoothed(shape=(4,), outputs=2))))


class Patchy(Blobs):
    """The first worker to ask cannot read it."""

    def prepare(self, raw, seed):
        if threading.current_thread() is not threading.main_thread():
            with suppress(FileExistsError):
                (raw / "claimed").mkdir()
                raise FileNotFoundError("no such mount")
        return super().prepare(raw, seed)


@hookimpl
def oodbench_datasets():
    return {name.lower(): f"{__name__}:{name}" for name in ("Blobs", "Unvalidated", "Patchy")}


@hookimpl
def oodbench_models():
    return {"noisy": f"{__name__}:Noisy"}


@hookimpl
def oodbench_algorithms():
    classes = {
        "two-stage": "TwoStage",
        "faulty": "Faulty",
        "negating": "Negating",
        "smoothing": "Smoothing",
    }
    return {name: f"{__name__}:{cls}" for name, cls in classes.items()}
