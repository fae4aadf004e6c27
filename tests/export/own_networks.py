"""Plugins whose network is not simply `head(features(x))` of the model's."""

import torch
from torch import nn

from oodbench.api import Algorithm, Model, Network, Phase, Risk, hookimpl


class Reversed(Network):
    def forward(self, x):
        return self.head(self.features(x)).flip(1)


class Centred(Network):
    context_rows = 7

    def forward(self, x):
        features = self.features(x)
        return self.head(features - features.mean(0))


class Branching(Network):
    def forward(self, x):
        return super().forward(x) * (2 if x.sum().item() > 0 else 1)


class TracesOtherwise(Network):
    def forward(self, x):
        return super().forward(x).roll(int(torch.compiler.is_exporting()), 1)


class Own(Model):
    network: str = "Network"

    def build(self, task):
        features = nn.Sequential(nn.Linear(task.shape[0], 32), nn.ReLU())
        return globals()[self.network](features, nn.Linear(32, task.outputs))


class Encoding(Own):
    """It has no `portable`."""

    def encode(self, inputs):
        return type(inputs)(-inputs.values)


class Reversing(Algorithm):
    def fit(self, run, data):
        net = run.new_network()
        start = Reversed(net.features, net.head)
        return run.train("final", data, Phase(Risk(run.task), start=start))


class Borrowing(Algorithm):
    def validation_share(self):
        return 0.5

    def fit(self, run, data):
        return run.train("final", run.validation, Phase(Risk(run.task)))


@hookimpl
def oodbench_models():
    return {"own": f"{__name__}:Own", "encoding": f"{__name__}:Encoding"}


@hookimpl
def oodbench_algorithms():
    return {"reversing": f"{__name__}:Reversing", "borrowing": f"{__name__}:Borrowing"}
