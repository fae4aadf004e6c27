"""Plugins that each lean on one part of the engine."""

from dataclasses import replace

import numpy as np
import torch
from torch import nn

from oodbench import hookimpl
from oodbench.api import (
    Algorithm,
    Classification,
    Dataset,
    Model,
    Network,
    Objective,
    Penalized,
    Phase,
    Protocol,
    Risk,
    Rows,
    Score,
    domain_splits,
)


class Signs(Dataset):
    """Domains of 200, 20 and 100 points. The last coordinate is the row's number, scaled down."""

    metric: str = "accuracy"
    pooled: bool = False
    entities: bool = False

    def protocol(self):
        train = {"steps": 41, "eval_every": 10, "batch_size": 16}
        return Protocol({"name": "mlp", "width": 8}, train, "c", defaults={"adam": {"lr": 0.03}})

    def domains(self):
        return ["a", "b", "c"]

    def task(self):
        score = Score(self.metric, pooled=self.pooled)
        return Classification(shape=(4,), outputs=2, val=score, id=replace(score))

    def prepare(self, raw, seed):
        x = np.random.default_rng(0).normal(size=(320, 4)).astype(np.float32)
        x[:, 3] = np.arange(320) / 1024
        env = np.repeat([0, 1, 2], [200, 20, 100])
        rows = Rows.of(x, (x[:, 0] > 0) ^ (env == 1), env)
        if self.entities:  # the first 50 rows are of patients who come again in the last domain
            rows = rows.assign(entity=np.arange(320) % 270)
        return domain_splits(rows, self.domains(), seed)


class Reversed(Network):
    def forward(self, x):
        return self.head(self.proj(self.features(x))).flip(1)


class Reversing(Model):
    def build(self, task):
        net = Reversed(nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8)), nn.Linear(8, 2))
        net.proj = nn.Linear(8, 8)
        return net


class Tempered(Objective):
    def __init__(self, task):
        super().__init__(task)
        self.log_scale = nn.Parameter(torch.zeros(()))

    def forward(self, net, batch):
        self.log(scale=self.log_scale.exp(), proj=net.proj.weight.sum())
        return self.task.losses(net(batch.x) * self.log_scale.exp(), batch.y).mean()


class Tempering(Algorithm):
    def fit(self, run, data):
        return run.train("final", data, Phase(Tempered(run.task)))


class Gap(Penalized):
    def penalty(self, out, batch):
        risks = batch.env_means(out.losses)
        return risks.max() - risks.min()


class Probing(Algorithm):
    def fit(self, run, data):
        start = run.new_network()
        probed = run.train("probe", data, Phase(Risk(run.task), freeze="features", rate=2))
        tuned = run.train("final", data, Phase(Risk(run.task), start=probed))
        for stage, (net, before) in {"probe": (probed, start), "final": (tuned, probed)}.items():
            changed = {
                part: any(not torch.equal(a, b) for a, b in zip(*states, strict=True))
                for part in ("features", "head")
                for states in [[n.get_submodule(part).state_dict().values() for n in (net, before)]]
            }
            run.record("changed", stage, changed)
        return tuned


class Watching(Objective):
    uses_unlabeled = True

    def forward(self, net, batch):
        if batch.unlabeled is not None:
            self.log(from_c=(batch.unlabeled[:, 3] * 1024 >= 220).float().mean())
        self.log(known=(self.numbers[batch.index] == batch.x[:, 3]).float().mean())
        return self.task.losses(net(batch.x), batch.y).mean()


class Peeking(Algorithm):
    """Saves the number of every row that it can reach."""

    def fit(self, run, data):
        for name, rows in {"train": data, "unlabeled": run.unlabeled}.items():
            if rows is not None:
                numbers = rows.inputs.read(np.arange(len(rows.inputs)))[:, 3] * 1024
                run.save(name, {"row": numbers.long(), "target": rows.targets})
        objective = Watching(run.task)
        objective.register_buffer("numbers", data.inputs.read(np.arange(len(data)))[:, 3])
        return run.train("final", data, Phase(objective))


class Exiting(Algorithm):
    def fit(self, run, data):
        raise SystemExit("no licence")


@hookimpl
def oodbench_datasets():
    return {"signs": f"{__name__}:Signs"}


@hookimpl
def oodbench_models():
    return {"reversing": f"{__name__}:Reversing"}


@hookimpl
def oodbench_algorithms():
    names = ("Tempering", "Gap", "Probing", "Peeking", "Exiting")
    return {name.lower(): f"{__name__}:{name}" for name in names}
