"""The structural equation models, and the methods' published forms on them."""

import numpy as np
import pytest
import torch
from harness import run_spec
from safetensors.numpy import load_file

from oodbench.builtin.datasets.sem import SEM
from oodbench.store import query


def arrays(seed=0, **settings):
    splits = SEM(**settings).prepare(None, seed)
    return {s.name: (s.rows.inputs.values.numpy()[s.rows.index], s.rows.targets) for s in splits}


def pooled(data):
    return (np.concatenate(parts) for parts in zip(data["e=0.2"], data["e=2"], strict=True))


def least_squares_errors(**settings):
    data = arrays(**settings)
    weights = np.linalg.lstsq(*pooled(data))[0]
    return {name: np.mean((x @ weights - y) ** 2) for name, (x, y) in data.items()}


def study_of(folder, algorithm, *overrides, steps=50):
    spec = f"""
    search = {{ name = "none" }}
    datasets = [{{ name = "sem", train = {{ steps = {steps} }} }}]
    algorithms = [{{ name = "{algorithm}" }}]
    """
    return run_spec(folder, spec, *overrides)


def mse(study, stage, split="validation"):
    sql = "SELECT value FROM metrics WHERE stage LIKE ? AND split = ? AND metric = 'mse'"
    return query(study, f"{sql} ORDER BY stage, step", [stage, split]).value.to_numpy()


# With s = mean e² = 2.02, the weight on each effect is b = σ_y² / (σ_y² + σ_z²), and 1 − b on its
# cause. Both weight errors are b², and the test error is 5·((1 − b)²·σ_y² + b²·σ_z²) at e = 5.
@pytest.mark.parametrize(
    ("variant", "test", "weights"),
    [("FOU", 15.94, 0.110), ("FEU", 15.94, 0.447), ("EIIL", 15.94, 0.447)],
)
def test_least_squares_has_the_errors_worked_out_by_hand(variant, test, weights):
    errors = least_squares_errors(variant=variant, size=100_000)

    assert errors["test"] == pytest.approx(test, rel=0.03)
    assert errors["weights/causal"] == pytest.approx(weights, rel=0.03)
    assert errors["weights/noncausal"] == pytest.approx(weights, rel=0.03)


@pytest.mark.parametrize(
    ("variant", "published"),
    [("FOU", [9.50, 16.39, 0.11]), ("FES", [9.34, 16.01, 0.45]), ("POS", [12.61, 22.42, 0.14])],
)
def test_the_first_three_seeds_give_the_least_squares_row_of_the_paper(variant, published):
    runs = [least_squares_errors(variant=variant, seed=seed) for seed in range(3)]

    means = [np.mean([run[s] for run in runs]) for s in ("validation", "test", "weights/causal")]

    assert means == pytest.approx(published, abs=0.006)


def test_scrambling_leaves_no_zero_weight_and_unscrambling_finds_the_same_error():
    errors = least_squares_errors(variant="FOS", size=100_000)

    assert "weights/noncausal" not in errors
    for name in ("weights/causal", "unscrambled-weights/causal", "unscrambled-weights/noncausal"):
        assert errors[name] == pytest.approx(0.110, rel=0.03)


def test_erm_at_its_defaults_reports_least_squares(tmp_path):
    study = run_spec(tmp_path, 'search = { name = "none" }\ndatasets = [{ name = "sem" }]')
    [path] = study.glob("trials/*/weights.safetensors")

    expected = np.linalg.lstsq(*pooled(arrays()))[0]
    assert load_file(path)["head.weight"][0] == pytest.approx(expected, abs=1e-3)


def test_irm_side_by_side_equals_the_papers_loop_over_r(tmp_path):
    data = {name: [torch.tensor(a) for a in pair] for name, pair in arrays().items()}
    expected = []
    for r in (1e-1, 1e-2, 1e-3, 1e-4, 1e-5, 0):
        phi, v = torch.eye(10, requires_grad=True), torch.ones(10, requires_grad=True)
        adam = torch.optim.Adam([phi], 1e-3)
        for _ in range(150):
            risks = [(x @ phi @ v - y).square().mean() for x, y in (data["e=0.2"], data["e=2"])]
            slopes = [torch.autograd.grad(risk, v, create_graph=True)[0] for risk in risks]
            adam.zero_grad()
            (r * sum(risks) + (1 - r) * sum(g.square().mean() for g in slopes)).backward()
            adam.step()
        x, y = data["validation"]
        expected.append((x @ phi @ v - y).square().mean().item())

    study = study_of(tmp_path, "irm", steps=150)

    assert mse(study, "ratios") == pytest.approx(expected, rel=1e-4)
    assert mse(study, "final") == pytest.approx([min(expected)], rel=1e-4)


def test_reiil_keeps_the_best_round_and_its_first_is_eiil(tmp_path):
    brief = ("algorithms.0.solver_steps=200", "algorithms.0.solver_lr=0.05")
    eiil = study_of(tmp_path / "eiil", "eiil", *brief)
    reiil = study_of(tmp_path / "reiil", "reiil", *brief, "algorithms.0.rounds=2")
    by_round = mse(reiil, "round-%-ratios").reshape(3, 6).min(1)
    [used] = query(reiil, "SELECT value FROM metrics WHERE metric = 'round'").value

    assert by_round[0] == mse(eiil, "final")[0]
    assert mse(reiil, "final")[0] == by_round.min() == by_round[int(used) - 1]


@pytest.mark.parametrize(
    "change",
    [
        "datasets.0.model={ name = 'mlp', width = 8 }",
        "datasets.0.model.bias=true",
        "datasets.0.train.batch_size=64",
        "algorithms.0.final.estimator=halves",
        "algorithms.0.final=vrex",
        "algorithms.0.solver=exact",
        "optimizers=[{ name = 'sgd' }, { name = 'momentum' }, { name = 'muon' }]",
    ],
)
def test_sem_crosses_with_other_choices(tmp_path, change):
    study = study_of(tmp_path, "eiil", "algorithms.0.solver_steps=20", change)

    assert set(query(study, "FROM trials").status) == {"done"}
