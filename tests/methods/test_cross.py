"""Every algorithm with every optimizer. Each pair steps, and each algorithm learns with one."""

import itertools
import tempfile
import zlib
from pathlib import Path

import pytest
import torch

from oodbench.engine.hardware import CPU
from oodbench.engine.trainer.run import Trainer, Workspace
from oodbench.engine.workload import load_workload
from oodbench.plugin import registry
from oodbench.spec import TrialSpec

RATES = {
    "sgd": {"lr": 0.4},
    "momentum": {"lr": 0.1},
    "nesterov": {"lr": 0.1},
    "rmsprop": {"lr": 0.01},
    "adam": {"lr": 0.02},
    "adamw": {"lr": 0.02, "weight_decay": 0.01},
    "muon": {"lr": 0.03},
    "sam": {"base": {"name": "momentum", "lr": 0.1}},
    "soap": {"lr": 0.03},
    "lion": {"lr": 0.01},
    "schedule-free": {"lr": 0.05},
}
# Weights that suit so short a training, and fewer rounds.
_IRM = {"name": "irm", "weight": 0.1, "anneal": 0}
_CRITIC = {"critic_width": 16, "critic_depth": 1}
GENTLE = {
    "irm": {"weight": 0.1, "anneal": 1},
    "vrex": {"weight": 0.5, "anneal": 1},
    "ib-erm": {"weight": 0.1, "anneal": 1},
    "ib-irm": {"weight": 0.1, "anneal": 1, "irm_weight": 0.1, "irm_anneal": 0},
    "eqrm": {"anneal": 1, "late_rate": 1.0},
    "rdm": {"weight": 0.05, "anneal": 1, "late_rate": 1.0},
    "cvar-dro": {"share": 0.7},
    "fishr": {"weight": 1.0, "anneal": 1},
    "trm": {"anneal": 1},
    "iga": {"weight": 0.02},
    "andmask": {"threshold": 0.3},
    "sandmask": {"threshold": 0.0},
    "coral": {"weight": 0.1},
    "cad": {"weight": 0.003},
    "cond-cad": {"weight": 0.003},
    "rsc": {"feature_share": 0.1},
    "transfer": {"ascent_steps": 1},
    "dann": {"weight": 0.1, **_CRITIC},
    "cdann": {"weight": 0.1, **_CRITIC},
    "adrmx": {
        "weight": 0.1,
        "contrast_weight": 0.01,
        "remix_weight": 0.1,
        "critic_steps": 1,
        **_CRITIC,
    },
    "eiil": {"final": _IRM},
    "reiil": {"final": _IRM, "rounds": 1},
    "rei-werm": {"rounds": 1},
    "jtt": {"upweight": 2},
    "dfr": {"draws": 5, "c": 10},
    "ldam": {"scale": 1.0},
    "lff": {"q": 0.1},
    "soup": {"members": 2},
}


def built_in(kind):
    entries = registry.catalogue().entries[kind].values()
    return [entry.name for entry in entries if entry.package == "oodbench"]


ALGORITHMS, OPTIMIZERS = built_in("algorithm"), sorted({*built_in("optimizer"), *RATES})


def fitted(algorithm, optimizer, steps):
    if optimizer not in built_in("optimizer"):
        pytest.importorskip("oodbench_optimizers")
    model = {"name": "mlp", "width": 32, "depth": 1}
    params = {
        "dataset": {"name": "rotated-digits"},
        "model": {"name": "convnet", "width": 8} if algorithm == "mixstyle" else model,
        "train": {"steps": steps, "batch_size": 60, "eval_every": steps, "train_sample": 8},
        "optimizer": {"name": optimizer, **RATES[optimizer]},
        "algorithm": {"name": algorithm, **GENTLE.get(algorithm, {})},
    }
    spec = TrialSpec.from_params(params, held_out=("45", "60", "75"))
    with tempfile.TemporaryDirectory() as folder:
        workspace = Workspace(Path(folder), Path(folder))
        return Trainer(spec, load_workload(spec, Path()), CPU, workspace).fit().final


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_an_algorithm_learns_digits_with_one_optimizer(algorithm):
    optimizer = OPTIMIZERS[zlib.crc32(algorithm.encode()) % len(OPTIMIZERS)]

    [*_, last] = fitted(algorithm, optimizer, steps=80).history.checkpoints

    # ERM reaches 0.82 to 0.92, by optimizer.
    assert last.scores.val_score >= 0.7, optimizer


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_an_algorithm_ends_elsewhere_under_each_optimizer(algorithm):
    ends = [fitted(algorithm, optimizer, steps=4).net for optimizer in OPTIMIZERS]

    weights = [torch.cat([p.flatten() for p in net.parameters()]) for net in ends]
    assert torch.stack(weights).isfinite().all()
    assert not any(torch.equal(*pair) for pair in itertools.combinations(weights, 2))
