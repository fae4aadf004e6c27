"""What was written for release 0.1 still runs."""

import json
from pathlib import Path

import numpy as np
from harness import run_spec

from oodbench.store import query

SPEC = f"""
plugins = [{json.dumps(str(Path(__file__).with_name("plugins_0_1.py")))}]
search.name = "none"
datasets = [{{ name = "RecalledHospitals", model = "TanhNet", train = {{ steps = 100 }} }}]
optimizers = [{{ name = "Adagrad" }}, {{ name = "Clipped", base = {{ lr = 0.1 }} }}]
algorithms = [{{ name = "RiskGap", weight = 1 }}, {{ name = "HardHalf" }}, {{ name = "FocalERM" }}]
"""


def test_its_plugins_train_together_and_are_scored_by_their_own_metric(tmp_path):
    x = np.random.default_rng(0).normal(size=(600, 20))
    np.savez(tmp_path / "hospitals.npz", x=x, y=x[:, 0] > 0, hospital=np.arange(600) % 3)

    study = run_spec(tmp_path, SPEC)

    best = query(study, "SELECT max(train_score) AS best FROM checkpoints GROUP BY trial_id").best
    assert len(best) == 6
    assert best.min() > 0.75
    both = "FROM scores JOIN metrics USING (trial_id, stage, step) WHERE metric = 'recall'"
    stored = query(study, f"{both} AND split = 'east/in'")
    assert stored.ood_score.tolist() == stored.value.tolist() != []
