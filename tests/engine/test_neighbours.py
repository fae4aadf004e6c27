"""A batch or a split gives the same result whichever others are fetched or scored with it."""

from dataclasses import dataclass, replace

import numpy as np
import pytest
import torch
from engine.test_trials import Interrupted, trial
from torch import nn

from oodbench.api import Classification, Network, Phase, Risk, Rows, Split, Train
from oodbench.data.inputs import Array, Subset
from oodbench.data.sampling import Sampler
from oodbench.engine.hardware import CPU
from oodbench.engine.trainer.evaluation import Evaluator
from oodbench.engine.trainer.run import Trainer, Workspace
from oodbench.engine.trainer.step import Stepper
from oodbench.engine.workload import Workload, load_workload
from oodbench.plugin import registry

TASK = Classification(shape=(1,), outputs=2)


class Centred(Array):
    """Stands for inputs that are padded or scaled by the batch."""

    def finish(self, loaded, device):
        x = super().finish(loaded, device)
        return x - x.mean()


def batches(inputs, steps):
    rows = Rows.of(inputs, np.arange(len(inputs)) % 2)
    return Sampler(rows, Train(batch_size=2), False, 0).batches(range(steps), CPU.device)


def test_a_plugins_inputs_are_given_one_batch_at_a_time():
    inputs = Subset(Centred(torch.arange(64.0)[:, None]), np.arange(64))

    assert [batch.x.sum().item() for batch in batches(inputs, 20)] == [0] * 20


def test_a_network_may_change_its_batch_in_place():
    shift = torch.zeros(1, requires_grad=True)

    for batch in batches(torch.ones(8, 1), 3):
        batch.x.add_(shift).sum().backward()

    assert shift.grad.item() == 6


def test_resuming_is_exact_where_a_batch_does_not_fill_whole_cache_lines(tmp_path):
    spec = trial(tmp_path, "datasets.0.train={ steps = 60, eval_every = 15, batch_size = 33 }")
    workload = load_workload(spec, tmp_path)
    wide = Array(torch.randn(320, 37, generator=torch.Generator().manual_seed(0)))
    splits = tuple(replace(s, rows=replace(s.rows, inputs=wide)) for s in workload.splits)
    workload = replace(workload, splits=splits, train=replace(workload.train, inputs=wide))

    def weights(folder, report=lambda event: None):
        run = Trainer(spec, workload, CPU, Workspace(folder, folder, report, save_every=0))
        torch.manual_seed(0)
        phase = Phase(Risk(run.task), start=Network(nn.Identity(), nn.Linear(37, 2)))
        return run.train("final", run._data, phase).head.weight

    def interrupt(event):
        if event.step == 15:
            raise Interrupted

    with pytest.raises(Interrupted):
        weights(tmp_path / "resumed", interrupt)

    assert torch.equal(weights(tmp_path / "resumed"), weights(tmp_path / "whole"))


def test_a_replayed_step_follows_a_batch_of_another_length():
    def weights(total):
        torch.manual_seed(0)
        net = Network(nn.AdaptiveAvgPool1d(1), nn.Linear(1, 2))
        stepper = Stepper(net, Risk(TASK), registry.load("optimizer", "sgd")(), Train(), total, CPU)
        for batch in batches(torch.arange(32.0).view(8, 4), 6):
            stepper(replace(batch, x=batch.x[:, :3].clone()) if batch.step == 4 else batch)
        return net.head.weight

    assert torch.equal(weights(total=100), weights(total=6))


class Centring(nn.Module):
    def forward(self, x):
        return x - x.mean()


@dataclass(frozen=True, kw_only=True)
class UpperHalf(Classification):
    def predict(self, outputs):
        return (outputs[:, 1] > outputs[:, 1].mean()).long()


@pytest.mark.parametrize(
    ("features", "inputs", "task"),
    [
        (nn.BatchNorm1d(1, track_running_stats=False), Array, TASK),
        (Centring(), Array, TASK),
        (nn.Identity(), Centred, TASK),
        (nn.Identity(), Array, UpperHalf(shape=(1,), outputs=2)),
    ],
)
def test_what_adapts_to_its_rows_is_scored_on_each_domain_alone(features, inputs, task):
    rows = Rows.of(inputs(torch.tensor([[0.0], [1], [10], [11]])), [0, 1, 0, 1])
    splits = Split("low", "test", rows[:2]), Split("high", "test", rows[2:])
    net = Network(features, nn.Linear(1, 2, bias=False))
    net.head.weight.data = torch.tensor([[-1.0], [1]])

    found = Evaluator(Workload(task, splits, rows, ""), CPU, 4, 0).measure(net)

    assert [found.outputs[s.name].predictions.tolist() for s in splits] == [[0, 1], [0, 1]]
