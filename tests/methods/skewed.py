"""Rows of unequal groups and a network, given by formulas so that a peer can be run on them."""

import numpy as np
import torch
from torch import nn

from oodbench import hookimpl
from oodbench.api import Classification, Dataset, Model, Network, Protocol, Rows, Split


def wave(*shape, phase=0.0):
    return (torch.arange(torch.Size(shape).numel()).square() * 0.7 + phase).sin().view(shape)


X = wave(20, 4)
ENV = np.repeat([0, 1], [13, 7])
Y = np.array([0] * 7 + [1] * 4 + [2] * 2 + [0] * 3 + [1] * 3 + [2])


class Skewed(Dataset):
    def protocol(self):
        return Protocol({"name": "waves"}, {"steps": 6, "eval_every": 1, "batch_size": "full"})

    def task(self):
        return Classification(shape=(4,), outputs=3)

    def prepare(self, raw, seed):
        rows = Rows.of(torch.cat([X, wave(20, 4, phase=1)]), [*Y, *Y], [*ENV, *ENV])
        return [Split("fit", "train", rows[:20]), Split("check", "val", rows[20:])]


class Waves(Model):
    def build(self, task):
        net = Network(nn.Sequential(nn.Linear(4, 5), nn.Tanh()), nn.Linear(5, 3))
        for phase, parameter in enumerate(net.parameters(), start=1):
            parameter.data = wave(*parameter.shape, phase=phase)
        return net


@hookimpl
def oodbench_datasets():
    return {"skewed": f"{__name__}:Skewed"}


@hookimpl
def oodbench_models():
    return {"waves": f"{__name__}:Waves"}
