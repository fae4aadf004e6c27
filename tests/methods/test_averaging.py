import pytest
import torch
from harness import run_spec
from torch import nn

from oodbench.api import Network, UserError
from oodbench.builtin.datasets.mnist.digits import ColoredDigits
from oodbench.engine.trainer.averaging import Average, Swad
from oodbench.store import query
from oodbench.testing.exercises import TinyModel, exercises
from oodbench.testing.trials import ShortTrial, sandbox


def scalar_network():
    return Network(nn.Identity(), nn.Linear(1, 1, bias=False))


def visit(net, average, *values):
    for value in values:
        nn.init.constant_(net.head.weight, value)
        average.update()


def swad_of(losses):
    """Return SWAD's result at each checkpoint, where the weight is the checkpoint's number."""
    net, results = scalar_network(), []
    swad = Swad(net, tolerance=1.3)
    for number, loss in enumerate(losses):
        visit(net, swad, number)
        results.append(swad.checkpoint(lambda loss=loss: loss)["head.weight"].item())
    return results


def probe_trial(steps=24, **parts):
    return ShortTrial(exercises()[0].workload(TinyModel()), steps, parts)


def test_the_moving_average_weighs_steps_geometrically_and_ignores_the_initial_weights():
    net = scalar_network()
    nn.init.constant_(net.head.weight, 1000)
    average = Average(net, decay=0.5)

    visit(net, average, 7, 14, 21)

    assert average.checkpoint(None)["head.weight"].item() == pytest.approx(
        (7 + 2 * 14 + 4 * 21) / 7
    )


def test_a_tied_weight_is_averaged_under_both_names():
    layer = nn.Linear(1, 1, bias=False)
    net = Network(layer, layer)
    average = Average(net, decay=1.0)
    visit(net, average, 2, 4)

    net.load_state_dict(net.state_dict() | average.checkpoint(None))

    assert layer.weight.item() == 3


@pytest.mark.parametrize(
    ("losses", "expected"),
    [
        pytest.param([5, 4, 3, 2, 1], 4, id="with no valley, the last interval"),
        pytest.param([5, 4, 1, 1, 1], 3, id="from a loss that the next two do not beat"),
        pytest.param([5, 1, 2, 0.5, 0.5, 0.5], 4, id="a dip that is soon beaten is no start"),
        pytest.param([5, 1, 1, 1, *[1.4] * 6], 2, id="six in a row above 1.3 are left out"),
        pytest.param([5, 1, 1, 1, *[1.4] * 5, 1], 5, id="five are not"),
        pytest.param([5, 1, 1, 1, *[1.4] * 6, 0.1, 0.1], 2, id="a stop is final"),
        pytest.param([1, None, 2, 2, 2], 3, id="a loss that is not finite sets no threshold"),
    ],
)
def test_swad_averages_the_valley(losses, expected):
    assert swad_of(losses)[-1] == pytest.approx(expected)


def test_swad_counts_every_step_once_in_intervals_of_any_length():
    net = scalar_network()
    swad = Swad(net, tolerance=1.3)

    for interval in ([1], [2, 3, 4], [5, 9]):
        visit(net, swad, *interval)
        result = swad.checkpoint(lambda: 1.0)

    assert result["head.weight"].item() == pytest.approx(24 / 6)


@pytest.mark.parametrize("average", ["ema", "swad"])
@pytest.mark.parametrize("algorithm", [{"name": "erm"}, {"name": "irm", "anneal": 9}])
def test_an_average_changes_what_is_evaluated_and_resumes_exactly(average, algorithm):
    train = {"eval_every": 2}
    plain = probe_trial(algorithm=algorithm, train=train)
    averaged = probe_trial(algorithm=algorithm, train=train | {"average": average})

    with sandbox():
        without, whole, resumed = plain.run(), averaged.run(), averaged.run(stops=[3, 6, 12])

    def objectives(outcome):
        return [c.metrics["train"]["objective"] for c in outcome.final.history.checkpoints]

    assert objectives(whole) == objectives(without)
    assert without.identity != whole.identity == resumed.identity


def test_an_average_forgets_the_steps_before_a_penaltys_warm_up_ends():
    irm = {"name": "irm", "anneal": 23}  # the last step

    with sandbox():
        plain = probe_trial(algorithm=irm).run()
        averaged = probe_trial(algorithm=irm, train={"average": "ema"}).run()

    torch.testing.assert_close(averaged.final.history.last, plain.final.history.last)


def test_batch_norm_statistics_belong_to_the_averaged_weights(monkeypatch):
    def build(self, task):
        features = nn.Sequential(nn.Linear(8, 4), nn.BatchNorm1d(4))
        return Network(features, nn.Linear(4, task.outputs))

    monkeypatch.setattr(TinyModel, "build", build)
    trial = probe_trial(
        optimizer={"name": "adam", "lr": 0.1}, train={"average": "ema", "batch_size": "full"}
    )

    with sandbox():
        linear, norm = trial.run().final.net.features

    rows = trial.workload.train
    torch.testing.assert_close(norm.running_mean, linear(rows.inputs.values[rows.index]).mean(0))


@pytest.mark.parametrize("override", ["datasets.0.train.average=swad", "algorithms.0.name=dfr"])
def test_what_needs_validation_rows_is_refused_before_training(override, tmp_path, monkeypatch):
    prepare = ColoredDigits.prepare
    monkeypatch.setattr(
        ColoredDigits, "prepare", lambda *args: (s for s in prepare(*args) if s.role == "train")
    )
    spec = 'search.name = "none"\ndatasets = [{ name = "colored-digits" }]'

    with pytest.raises(UserError, match=r'"(swad|dfr)" needs validation rows'):
        run_spec(tmp_path, spec, override)
    assert not list(tmp_path.glob("study/trials/*"))


def test_both_averages_run_from_a_spec(tmp_path):
    spec = """
        search.name = "none"
        optimizers = [{ name = "adam", lr = 0.01 }]
        [[datasets]]
        name = "rotated-digits"
        model.width = 32
        train = { steps = 100, eval_every = 10, ema_decay = 0.9, average.grid = ["ema", "swad"] }
    """

    sql = "SELECT value FROM metrics WHERE step = 99 AND split = 'train' AND metric = 'loss'"
    losses = query(run_spec(tmp_path, spec), sql).value

    assert losses.nunique() == 2
    assert losses.max() < 1  # from log 10 = 2.3
