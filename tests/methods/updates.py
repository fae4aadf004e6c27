"""Seven updates by a method, on a network and batches given by formulas.

A peer's code can be run on the same weights and batches, and each step seeds its own draws.
"""

import numpy as np
import torch
from methods.fixed import wave
from torch import nn

from oodbench.api import Algorithm, Batch, Classification, Network, Rows, Train
from oodbench.builtin.optimizers.adaptive import Adam
from oodbench.builtin.optimizers.plain import SGD
from oodbench.engine.fast.placement import place
from oodbench.engine.hardware import CPU
from oodbench.engine.trainer.step import Stepper

STEPS, ENVS, ROWS, WIDTH = 7, 3, 18, 8
OPTIMIZERS = {"sgd": SGD(lr=0.03), "adam": Adam(lr=0.01)}
VECTORS = Classification(shape=(4,), outputs=3)
IMAGES = Classification(shape=(1, 4, 4), outputs=3)


def network(task):
    first = [nn.Linear(4, WIDTH)]
    if task.modality == "image":
        first = [nn.Conv2d(1, 2, 3), nn.Flatten()]
    rest = [nn.ReLU(), nn.Linear(WIDTH, WIDTH), nn.ReLU(), nn.Linear(WIDTH, WIDTH)]
    return Network(nn.Sequential(*first, *rest), nn.Linear(WIDTH, task.outputs))


def batch_at(step, task):
    env = torch.arange(ROWS) // (ROWS // ENVS)
    x = 2 * wave(ROWS, *task.shape, phase=step) + env.view(-1, *[1] * len(task.shape)) / 2
    y = (torch.arange(ROWS) ** 2 // 4 + step) % 3
    y = y % task.classes if task.classes else y.float()
    return Batch(x, y, env, torch.arange(ENVS), step)


def fill(net, objective):
    tensors = [*net.parameters(), *objective.parameters()]
    tensors += [buffer for name, buffer in objective.named_buffers() if name == "probes"]
    for phase, tensor in enumerate(tensors, start=1):
        tensor.data.copy_(wave(*tensor.shape, phase=phase) * (2 / tensor[0].numel()) ** 0.5)


def summary(parameters):
    """Return a number for each tensor, which a change in any entry would move."""
    return [(p.detach().flatten() * (1.5 + wave(p.numel()))).sum().item() for p in parameters]


class Updates:
    """A `Run` that only prepares its one stage."""

    unlabeled = None

    def __init__(self, name, settings, optimizer, task=None, **train):
        self.task = task or (IMAGES if name == "arm" else VECTORS)
        self.settings, self.optimizer = Train(batch_size=ROWS, **train), optimizer
        self.rng = np.random.default_rng(0)
        first = batch_at(0, self.task)
        Algorithm.named(name, **settings).fit(self, Rows.of(first.x, first.y, first.env))

    def new_network(self):
        return place(network(self.task), CPU)

    def train(self, name, rows, phase):
        self.net, self.objective = place(phase.start or self.new_network(), CPU), phase.objective
        self.objective.envs = ENVS
        self.objective.check(self.net, rows)
        self.objective.setup(self.net, WIDTH)
        fill(self.net, self.objective)
        self.stepper = Stepper(self.net, self.objective, self.optimizer, self.settings, STEPS, CPU)
        return self.net

    def take(self, step):
        """Update once, and return the objective and its logged terms."""
        torch.manual_seed(step)
        self.objective.logged.clear()
        value = self.stepper(batch_at(step, self.task))
        return {key: float(v) for key, v in {"objective": value, **self.objective.logged}.items()}
