"""Replaying recorded operators gives the bits of eager code, or is not done."""

import pytest
import torch
from harness import assert_same_results, run_spec

from oodbench.engine.fast import replaying
from oodbench.engine.fast.tape import Recorder

SPEC = """
seeds = [0]
search.name = "none"
optimizers = [{ name = "adam" }]
[[datasets]]
name = "rotated-digits"
model = { name = "mlp", width = 16, dropout = 0.2 }
train = { steps = 50, eval_every = 30, batch_size = 20, train_sample = 32, l2 = 0.01 }
"""


def replay(work):
    with Recorder() as recorder:
        result = work()
    return result, recorder.tape()


def test_a_replay_follows_its_inputs_through_views_and_gradients():
    x, w = torch.tensor([[1.0, 2.0]]), torch.tensor([[3.0, 4.0]], requires_grad=True)
    (grad,), tape = replay(lambda: torch.autograd.grad((x @ w.T).square().sum(), w))

    x.copy_(torch.tensor([[1.0, -1.0]]))
    for call in tape:
        call()

    assert grad.tolist() == [[-2, 2]]  # 2(x·w)x


def test_a_constant_is_computed_once_unless_it_is_then_added_to():
    x = torch.ones(2)
    result, tape = replay(lambda: torch.zeros(2).add_(x * (torch.arange(2) + 2)))

    x.fill_(10)
    for call in tape:
        call()

    assert result.tolist() == [20, 30]
    assert len(tape) == 3


@pytest.mark.parametrize("read", [lambda x: x * 2 if x.sum() > 0 else x, lambda x: x[x > 0]])
def test_work_whose_path_depends_on_values_has_no_tape(read):
    assert replay(lambda: read(torch.rand(3)))[1] is None


@pytest.fixture
def replays(monkeypatch):
    steps, call = [], replaying._Tape.__call__
    monkeypatch.setattr(
        replaying._Tape, "__call__", lambda tape, batch: steps.append(1) or call(tape, batch)
    )
    return steps


@pytest.mark.parametrize(
    ("overrides", "least"),
    [
        (["datasets.0.train.balance=false"], 49),
        (["datasets.0.model=tabular", "optimizers.0.name=muon"], 49),
        (["datasets.0.model=linear", "datasets.0.train.average=ema"], 49),
        (["algorithms=[{ name = 'irm', anneal = 20, rescale = true }]"], 48),
        (["algorithms=[{ name = 'vrex', anneal = 20 }]", "optimizers.0.name=momentum"], 49),
        (["algorithms=[{ name = 'irm' }]", "datasets.0.train.envs_per_batch=2"], 49),
    ],
)
def test_a_study_is_the_same_with_and_without_tapes(
    tmp_path, monkeypatch, replays, overrides, least
):
    taped = run_spec(tmp_path / "taped", SPEC, *overrides)
    assert len(replays) >= least
    monkeypatch.setattr(replaying, "_FEWEST_STEPS", 10**9)

    assert_same_results(taped, run_spec(tmp_path / "eager", SPEC, *overrides))


PLUGINS = """
import itertools
from torch import nn
from oodbench.api import Model, Network, Penalized, hookimpl
CALLS = itertools.count()

class Late(Penalized):
    def penalty(self, out, batch):
        return out.logits.square().mean() * (1 + (next(CALLS) > 30))

class Normed(Model):
    state: str = ""

    def build(self, task):
        layers = nn.Flatten(), nn.Linear(64, 8), nn.BatchNorm1d(8), nn.GELU(), nn.LayerNorm(8)
        net = Network(nn.Sequential(*layers), nn.Linear(8, task.outputs))
        if self.state == "hook":
            net.head.weight.register_hook(lambda grad: grad * (next(CALLS) < 30))
        if self.state == "forward":
            layers[3].forward = lambda x: x * (next(CALLS) < 30)
        return net

@hookimpl
def oodbench_algorithms():
    return {"late": f"{__name__}:Late"}

@hookimpl
def oodbench_models():
    return {"normed": f"{__name__}:Normed"}
"""


def run_with_plugins(folder, *overrides):
    folder.mkdir(exist_ok=True)
    (folder / "own.py").write_text(PLUGINS)
    return run_spec(folder, f'plugins = ["own.py"]\n{SPEC}', *overrides)


def test_a_users_model_of_torchs_layers_is_replayed_with_its_statistics(
    tmp_path, monkeypatch, replays
):
    taped = run_with_plugins(tmp_path / "taped", "datasets.0.model={ name = 'normed' }")
    assert len(replays) == 49
    monkeypatch.setattr(replaying, "_FEWEST_STEPS", 10**9)

    eager = run_with_plugins(tmp_path / "eager", "datasets.0.model={ name = 'normed' }")

    assert_same_results(taped, eager)


@pytest.mark.parametrize(
    "override",
    [
        "algorithms=[{ name = 'late' }]",
        "datasets.0.model={ name = 'normed', state = 'hook' }",
        "datasets.0.model={ name = 'normed', state = 'forward' }",
    ],
)
def test_a_plugin_with_a_state_in_python_is_never_replayed(tmp_path, replays, override):
    run_with_plugins(tmp_path, override)

    assert not replays


def test_a_table_with_categories_and_dates_is_replayed(tmp_path, monkeypatch, replays):
    rows = (
        f"{'ab'[n % 2]},{'pqr'[n % 3]},2020-{1 + n % 12:02}-{1 + n % 28:02},{n / 7},{n % 5 > 1}"
        for n in range(200)
    )
    (tmp_path / "t.csv").write_text("\n".join(["site,kind,day,size,y", *rows]))
    table = f"name='table', path='{tmp_path}/t.csv', target='y', domain='site', test='a'"
    override = f"datasets=[{{ {table}, train={{ steps=50, batch_size=20 }} }}]"
    taped = run_spec(tmp_path / "taped", SPEC, override)
    assert len(replays) == 49
    monkeypatch.setattr(replaying, "_FEWEST_STEPS", 10**9)

    assert_same_results(taped, run_spec(tmp_path / "eager", SPEC, override))
