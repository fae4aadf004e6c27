"""Time a step of each method against DomainBed's `update`, on the ConvNet and on a small MLP.

    python benchmarks/speed/methods.py --domainbed CHECKOUT [--model mlp] [--rows 64] [NAME ...]

Both train the same architecture by Adam on the same batches, past any warm-up, on one CPU thread.
They take turns, and each one's figure is the least CPU time that a round of its steps took.
DomainBed's Fishr needs `backpack-for-pytorch`, and is left out without it.
"""

import argparse
import contextlib
import io
import itertools
import statistics
import sys
import time
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch
from torch import nn

from oodbench.api import Algorithm, Classification, Model, Network, Optimizer, Rows, Train
from oodbench.api import domain_splits as split
from oodbench.engine.fast.placement import place
from oodbench.engine.hardware import CPU, tune_process
from oodbench.engine.trainer.evaluation import Evaluator
from oodbench.engine.trainer.stage import Recipe, Stage
from oodbench.engine.workload import Workload

DOMAINS, CLASSES, WIDTH = 3, 10, 256
PEERS = """ERM IRM VREx GroupDRO Mixup SD IB_ERM IB_IRM EQRM RDM CORAL MMD CausIRL_CORAL CausIRL_MMD
CAD CondCAD SelfReg DANN CDANN ADRMX SagNet Transfer URM ANDMask SANDMask IGA Fishr Fish MLDG TRM
RSC ARM MTL"""
NAMES = {p.lower().replace("_", "-").replace("cond", "cond-"): p for p in PEERS.split()}
# DomainBed's MLP has the depth of its critics, and its SAND-mask's default masks everything.
OURS = {"anneal": 0, "irm_anneal": 0, "critic_depth": 2}
THEIRS = {"mlp_width": WIDTH, "mlp_depth": 3, "mlp_dropout": 0.0}


@dataclass(frozen=True)
class Case:
    shape: tuple[int, ...]
    rows: int
    """Of each domain, in a batch."""
    steps: int
    """In a round, which is made a whole number of a critic's and the network's turns."""
    rounds: int

    def network(self):
        if len(self.shape) == 3:
            return Model.named("convnet").build(Classification(shape=self.shape, outputs=CLASSES))
        layers = [nn.Linear(*self.shape, WIDTH), nn.ReLU(), nn.Linear(WIDTH, WIDTH), nn.ReLU()]
        return Network(nn.Sequential(*layers, nn.Linear(WIDTH, WIDTH)), nn.Linear(WIDTH, CLASSES))


CASES = {"mlp": Case((64,), 32, 6, 5), "convnet": Case((1, 28, 28), 16, 1, 2)}


class Ours:
    """A `Run` that sets up its stage and leaves the steps to the caller."""

    unlabeled = None

    def __init__(self, name, case):
        self.case, self.rng = case, np.random.default_rng(0)
        self.task = Classification(shape=case.shape, outputs=CLASSES)
        self.settings = Train(batch_size=DOMAINS * case.rows, balance=True)
        x, count = self.rng.random((600, *case.shape), np.float32), np.arange(600)
        splits = tuple(split(Rows.of(x, count % CLASSES, count % DOMAINS), ("a", "b", "c"), seed=0))
        data = Rows.concat([one.rows for one in splits if one.role == "train"])
        self.evaluator = Evaluator(Workload(self.task, splits, data, "speed"), CPU, 1, 0)
        known = type(Algorithm.named(name)).model_fields
        self.method = Algorithm.named(name, **{k: v for k, v in OURS.items() if k in known})
        self.method.fit(self, data)

    def new_network(self):
        return place(self.case.network(), CPU)

    def train(self, name, rows, phase):
        net = place(phase.start or self.new_network(), CPU)
        recipe = Recipe(rows, phase.objective, self.settings, Optimizer.named("adam", lr=1e-4))
        self.stage = Stage(net, recipe, self.evaluator, seed=0)
        return net


def peer(name, case):
    from domainbed import algorithms, hparams_registry

    hparams = hparams_registry.default_hparams(NAMES[name], "RotatedMNIST") | THEIRS
    hparams |= {key: 0 for key in hparams if key.endswith("iters")}
    hparams |= {"lr": 1e-4, "batch_size": case.rows} | ({"tau": 0.5} if name == "sandmask" else {})
    with contextlib.redirect_stdout(io.StringIO()):
        return getattr(algorithms, NAMES[name])(case.shape, CLASSES, DOMAINS, hparams)


def milliseconds(update, batches):
    start = time.process_time()
    for batch in batches:
        update(batch)
    return 1000 * (time.process_time() - start) / len(batches)


def compare(name, case):
    """Return DomainBed's milliseconds a step, and ours."""
    ours, theirs = Ours(name, case), peer(name, case)
    turns = 1 + getattr(ours.method, "critic_steps", 0)
    steps = turns * -(-case.steps // turns)
    stream = ours.stage.sampler.batches(range(steps * (case.rounds + 1)), CPU.device)
    times = []
    while batches := list(itertools.islice(stream, steps)):
        by_domain = [[(env.x, env.y) for env in batch.by_env()] for batch in batches]
        times.append(
            (milliseconds(theirs.update, by_domain), milliseconds(ours.stage.step, batches))
        )
    return np.min(times[1:], axis=0)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--domainbed", type=Path, required=True)
    parser.add_argument("--model", choices=CASES, action="append")
    parser.add_argument("--rows", type=int, help="of each domain, in a batch")
    parser.add_argument("names", nargs="*", default=NAMES)
    arguments = parser.parse_args()
    sys.path.insert(0, str(arguments.domainbed))
    # Its TRM and RDM ask for a GPU by name, and its backpack for a function that torch has dropped.
    torch.Tensor.cuda = nn.Module.cuda = lambda self: self
    torch.nn.grad._grad_input_padding = None
    from domainbed.algorithms import backpack

    tune_process()
    torch.set_num_threads(1)
    for model in arguments.model or CASES:
        print(f"{model:14} {'DomainBed':>10} {'oodbench':>10}  (ms a step)")
        ratios, case = {}, replace(CASES[model], rows=arguments.rows or CASES[model].rows)
        for name in arguments.names:
            if (name == "fishr" and not backpack) or (name, model) == ("arm", "mlp"):
                continue  # its ARM takes only images
            theirs, ours = compare(name, case)
            ratios[name] = theirs / ours
            print(f"{name:14} {theirs:10.2f} {ours:10.2f} {ratios[name]:6.2f}×", flush=True)
        mean, worst = statistics.geometric_mean(ratios.values()), min(ratios, key=ratios.get)
        print(f"geometric mean {mean:.2f}×, least {ratios[worst]:.2f}× ({worst})\n")


if __name__ == "__main__":
    main()
