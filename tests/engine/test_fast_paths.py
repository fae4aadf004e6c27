"""Each fast path against eager fp32, on whatever device there is."""

import contextvars
import gc

import pytest
import torch
from harness import run_spec

from oodbench.api import Network, Optimizer, Rows, Train
from oodbench.builtin.algorithms.risks.irm import IRM
from oodbench.builtin.datasets.mnist.digits import ColoredDigits
from oodbench.builtin.models.small import ConvNet
from oodbench.builtin.optimizers.adaptive import Adam
from oodbench.data.sampling import Sampler
from oodbench.engine.fast import compiling
from oodbench.engine.fast.fused import DirectStep
from oodbench.engine.fast.placement import place
from oodbench.engine.hardware import Hardware
from oodbench.engine.trainer.step import Stepper
from oodbench.store import query

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")

SPEC = """
search.name = "none"
optimizers = [{ name = "momentum", lr = 0.01 }]
algorithms = [{ name = "irm", weight = 3.0 }]
[[datasets]]
name = "colored-digits"
model = { name = "convnet", width = 8 }
train = { steps = 6, eval_every = 2, batch_size = 32, precision = "fp32", compile = false }
"""


def losses(study):
    return query(study, "FROM metrics WHERE metric IN ('loss', 'objective') ORDER BY ALL").value


@pytest.mark.parametrize(
    "setting",
    [
        "precision=bf16",
        "micro_batch=8",
        pytest.param("precision=auto", marks=needs_gpu),
        pytest.param("compile=true", marks=needs_gpu),
    ],
)
def test_a_fast_path_follows_eager_fp32(tmp_path, setting):
    fast = run_spec(tmp_path / "fast", SPEC, f"datasets.0.train.{setting}")

    assert losses(fast).tolist() == pytest.approx(
        losses(run_spec(tmp_path, SPEC)).tolist(), rel=0.03
    )


def stepper_and_batches(lr, **train):
    train, task = Train(batch_size=32, **train), ColoredDigits().task()
    hardware = Hardware.choose(train.precision)
    rows = Rows.concat([split.rows for split in ColoredDigits().prepare(None, 0)])
    torch.manual_seed(0)
    net = place(ConvNet(width=8).build(task), hardware)
    stepper = Stepper(
        net,
        IRM(anneal=round(lr * 200), weight=lr * 500).objective(task),
        Adam(lr=lr),
        train,
        4,
        hardware,
    )
    return stepper, Sampler(rows, train, True, 0).batches(range(4), hardware.device)


def test_a_model_compiles_once_for_all_trials_and_trains_as_it_does_eagerly():
    def path(lr, compile):
        stepper, batches = stepper_and_batches(lr, compile=compile, precision="fp32")
        return torch.stack([stepper(batch) for batch in batches])

    torch.compiler.reset()
    counts = torch._dynamo.utils.counters
    counts.clear()

    for lr in (1e-3, 1e-2):
        torch.testing.assert_close(path(lr, True), path(lr, False), rtol=1e-3, atol=1e-3)

    assert counts["stats"]["unique_graphs"] == 1
    assert not counts["graph_break"]


@needs_gpu
def test_a_step_never_waits_for_the_gpu():
    stepper, batches = stepper_and_batches(1e-3, clip=1.0)
    stepper(next(batches))
    torch.cuda.set_sync_debug_mode("error")
    try:
        values = [stepper(batch) for batch in batches]
    finally:
        torch.cuda.set_sync_debug_mode("default")

    assert torch.stack(values).isfinite().all()


def test_a_step_that_cannot_be_compiled_runs_eagerly(monkeypatch):
    def refuse(*arguments):
        raise RuntimeError("no compiler")

    monkeypatch.setattr("oodbench.engine.fast.compiling.compiled", refuse)
    stepper, batches = stepper_and_batches(1e-2, compile=True)
    with pytest.warns(UserWarning, match="no compiler"):
        values = [stepper(batch) for batch in batches]

    eager, batches = stepper_and_batches(1e-2, compile=False)
    torch.testing.assert_close(values, [eager(batch) for batch in batches])


def test_a_compiled_gradient_that_is_off_by_a_tenth_is_never_used(monkeypatch):
    def skewed(function, graphs=False):
        def loss(objective, net, batch):
            extra = 0.1 * function(objective, net, batch) * (batch.step >= 2)
            return function(objective, net, batch) + extra - extra.detach()

        return loss

    monkeypatch.setattr("oodbench.engine.fast.compiling.compiled", skewed)
    stepper, batches = stepper_and_batches(1e-2, compile=True)  # its penalty begins at step 2
    with pytest.warns(UserWarning, match=r"differs from the eager one by 10\.0%"):
        values = [stepper(batch) for batch in batches]

    eager, batches = stepper_and_batches(1e-2, compile=False)
    torch.testing.assert_close(values, [eager(batch) for batch in batches])


def test_every_task_of_a_worker_may_compile_many_shapes():
    def limit():
        compiling.compiled(torch.relu)
        return torch._dynamo.config.recompile_limit

    # Dask runs each task in a context of its own.
    assert [contextvars.Context().run(limit) for _ in range(2)] == [64, 64]


def test_cuda_graphs_are_dropped_once_they_hold_a_gigabyte(monkeypatch):
    resets = []
    monkeypatch.setattr(compiling, "_recorded", [])
    monkeypatch.setattr(torch.compiler, "reset", lambda: resets.append(trial))

    for trial in range(30):  # noqa: B007
        compiling.make_room_for_graph(94_000_000)  # a ResNet-50

    assert resets == [12, 24]


@needs_gpu
def test_compiled_trials_do_not_pile_up_on_the_gpu(monkeypatch):
    monkeypatch.setattr(compiling, "_MOST_GRAPHS", 2)
    used = []
    for _ in range(8):
        stepper, batches = stepper_and_batches(1e-3, compile=True)
        assert torch.stack([stepper(batch) for batch in batches]).isfinite().all()
        del stepper, batches
        gc.collect()
        used.append(torch.cuda.memory_allocated())

    assert max(used[4:]) <= max(used[:4])


@pytest.mark.parametrize("name", ["sgd", "momentum", "nesterov", "adam", "adamw"])
def test_a_fused_kernel_called_directly_gives_the_optimizers_own_bits(name):
    def path(make_step):
        torch.manual_seed(0)
        net = Network(torch.nn.Linear(3, 4), torch.nn.Linear(4, 2))
        opt = Optimizer.named(name, lr=0.1, weight_decay=0.01).build(net)
        step = make_step(opt)
        for number in range(5):
            opt.zero_grad()
            opt.param_groups[0]["lr"] *= 0.9
            (net.features if number == 3 else net)(torch.randn(5, 3)).square().sum().backward()
            step()
        return net.state_dict()

    torch.testing.assert_close(path(DirectStep), path(lambda opt: opt.step), rtol=0, atol=0)
