"""Whole trials on a full batch, against the peers' own numbers or values worked by hand."""

import json
import math
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from harness import write_spec
from hypothesis import given
from hypothesis import strategies as st
from methods.skewed import ENV, Waves, X, Y
from torch import nn

from oodbench.api import Batch, Classification, InapplicableError, Network, Rows
from oodbench.builtin.algorithms.finetuning.miro import AnchoredRisk
from oodbench.builtin.algorithms.finetuning.mixstyle import restyle
from oodbench.builtin.algorithms.imbalance import lisa
from oodbench.data.sampling import Sampler
from oodbench.engine.hardware import CPU
from oodbench.engine.trainer.run import Trainer, Workspace
from oodbench.engine.workload import load_workload
from oodbench.spec import load_study

HERE = Path(__file__).parent
PEERS = json.loads((HERE / "skewed_peers.json").read_text())
TASK = Classification(shape=(4,), outputs=3)
SPEC = f"""
plugins = [{json.dumps(str(HERE / "skewed.py"))}]
search.name = "none"
datasets = [{{ name = "skewed" }}]
optimizers = [{{ name = "momentum", lr = 0.05, momentum = 0.9, weight_decay = 0.01 }}]
"""


def fit(folder, algorithm, *overrides):
    spec = write_spec(folder, f"{SPEC}algorithms = [{{ {algorithm} }}]")
    trial = load_study(spec, overrides).cells[0].trial()
    return Trainer(trial, load_workload(trial, folder), CPU, Workspace(folder, folder)).fit()


def weights(net):
    return nn.utils.parameters_to_vector(net.parameters()).detach()


def assert_as_peer(fitted, peer):
    losses = [c.metrics["train"]["objective"] for c in fitted.final.history.checkpoints]
    assert losses == pytest.approx(PEERS[peer]["losses"], rel=1e-4)
    assert weights(fitted.final.net).tolist() == pytest.approx(PEERS[peer]["weights"], abs=1e-4)


@pytest.mark.parametrize(
    ("peer", "algorithm"),
    [
        ("ReWeight", "name = 'reweight'"),
        ("SqrtReWeight", "name = 'sqrt-reweight'"),
        ("CBLoss", "name = 'cb-loss', overlap = 0.1"),
        ("Focal", "name = 'focal', gamma = 1.5"),
        ("LDAM", "name = 'ldam', scale = 10"),
        ("BSoftmax", "name = 'balanced-softmax'"),
        ("LfF", "name = 'lff'"),
        ("ReWeightCRT", "name = 'crt', balance = 'reweight', retrain = 1"),
        ("VanillaCRT", "name = 'crt', balance = 'none', retrain = 1"),
    ],
)
def test_losses_and_weights_are_subpopbenchs(tmp_path, peer, algorithm):
    assert_as_peer(fit(tmp_path, algorithm), peer)


def test_erm_plus_plus_has_domainbeds_losses_and_averaged_weights(tmp_path):
    algorithm = "name = 'erm-plus-plus', probe = 0.3, probe_rate = 2, burn_in = 0.2"
    adam = "optimizers=[{name='adam', lr=0.05, weight_decay=0.01}]"

    assert_as_peer(fit(tmp_path, algorithm, adam, "datasets.0.train.steps=10"), "ERMPlusPlus")


@pytest.mark.parametrize("name", ["resample", "crt"])
def test_resampling_draws_every_group_equally(tmp_path, name):
    recipe = fit(
        tmp_path, f"name = '{name}'", "datasets.0.train.batch_size=12"
    ).final.planned.recipe

    drawn = recipe.rows[Sampler(recipe.rows, recipe.train, recipe.train.balance, 0).draw(3)].index

    assert np.bincount(2 * Y[drawn] + ENV[drawn]).tolist() == [2] * 6


def descend(net, rate, steps, parameters):
    opt = torch.optim.SGD(parameters, rate, 0.9, weight_decay=0.01)
    for _ in range(steps):
        net.zero_grad()
        F.cross_entropy(net(X), torch.from_numpy(Y)).backward()
        opt.step()
    return net


def test_lp_ft_trains_the_head_at_its_own_rate_and_then_everything(tmp_path):
    net = Waves().build(TASK)
    descend(descend(net, 0.15, 2, net.head.parameters()), 0.05, 4, net.parameters())

    fitted = fit(tmp_path, "name = 'lp-ft', probe = 0.34, probe_rate = 3")

    torch.testing.assert_close(weights(fitted.final.net), weights(net))


def test_a_soup_is_the_mean_of_its_members_and_costs_all_their_steps(tmp_path):
    members = []
    for rate in (0.05, 0.025, 0.0125):
        net = Waves().build(TASK)
        members.append(descend(descend(net, 0.05, 2, net.parameters()), rate, 4, net.parameters()))

    fitted = fit(tmp_path, "name = 'soup', members = 3, shared = 0.34, spread = 4")

    expected = torch.stack([weights(net) for net in members]).mean(0)
    torch.testing.assert_close(weights(fitted.final.net), expected)
    assert fitted.updates == 2 + 3 * 4


def test_a_greedy_soup_is_no_worse_on_validation_than_its_best_member(tmp_path):
    fitted = fit(tmp_path, "name = 'soup', choose = 'greedy', spread = 50", "optimizers.0.lr=2")

    scores = [stage.history.checkpoints[-1].scores.val_score for stage in fitted.stages[1:]]
    assert fitted.final.history.val_score >= max(scores) > min(scores)


@pytest.mark.parametrize("name", ["lp-ft", "erm-plus-plus", "crt", "miro", "mixstyle"])
def test_a_method_that_works_on_features_is_refused_for_a_linear_model(tmp_path, name):
    with pytest.raises(InapplicableError):
        fit(tmp_path, f"name = '{name}'", "datasets.0.model=linear")


def test_miros_penalty_is_the_gaussian_loss_around_the_first_features():
    net = Network(nn.Sequential(nn.Linear(1, 1, bias=False)), nn.Linear(1, 3))
    objective = AnchoredRisk(TASK, 0.5, {0: 1})
    objective.setup(net, 1)
    net.features[0].weight.data += 1
    zeros = torch.zeros(2, dtype=torch.long)

    objective(net, Batch(torch.tensor([[1.0], [3.0]]), zeros, zeros, zeros[:1]))

    # The features have moved by 1 and 3, and the variance begins at 0.1.
    assert objective.logged["penalty"] == pytest.approx((5 / 0.1 + math.log(0.1)) / 2, rel=1e-4)


def test_mixstyle_gives_an_image_the_blended_mean_and_spread():
    images = torch.tensor([[0.0, 2.0], [10.0, 16.0]]).view(2, 1, 1, 2)  # 1 ± 1, and 13 ± 3

    mixed = restyle(images, torch.tensor([1, 0]), torch.tensor([0.5, 1.0]))

    assert mixed.flatten().tolist() == pytest.approx([5, 9, 10, 16], abs=1e-4)


@given(pairs=st.lists(st.tuples(st.integers(0, 3), st.integers(0, 2)), min_size=1, max_size=20))
def test_lisa_pairs_a_row_whenever_another_shares_one_label_and_not_the_other(pairs):
    same, differing = np.array(pairs).T

    partners = lisa.draw_partners(same, differing, np.random.default_rng(0))

    fits = (same[:, None] == same) & (differing[:, None] != differing)
    rows = np.arange(len(pairs))
    assert np.where(fits.any(1), fits[rows, partners], partners == rows).all()


def test_lisa_blends_inputs_and_targets_by_one_share():
    rows = Rows.of(X[:2], [0, 2])
    batch = Batch(X[:2], torch.tensor([0, 2]), torch.zeros(2), torch.zeros(1), drawn=(rows, [0, 1]))
    net = Waves().build(TASK)

    loss = lisa.SelectiveBlend(TASK, alpha=1e9, same_class=0)(net, batch)  # every share is a half

    expected = F.cross_entropy(net(X[:2].mean(0)), torch.tensor([0.5, 0, 0.5]))
    torch.testing.assert_close(loss, expected, rtol=1e-3, atol=1e-3)
