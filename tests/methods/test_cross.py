"""Every algorithm with every optimizer."""

import pytest
from harness import run_spec

from oodbench.plugin import registry
from oodbench.store import query

RATES = {
    "sgd": "lr = 0.4",
    "momentum": "lr = 0.1",
    "nesterov": "lr = 0.1",
    "rmsprop": "lr = 0.01",
    "adam": "lr = 0.02",
    "adamw": "lr = 0.02",
    "muon": "lr = 0.03",
    "sam": "base.lr = 0.1",
    "soap": "lr = 0.03",
    "lion": "lr = 0.01",
    "schedule-free": "lr = 0.05",
}
# Weights that suit so short a training, and fewer rounds.
GENTLE = {
    "irm": ", weight = 0.5, anneal = 5",
    "vrex": ", weight = 0.5, anneal = 5",
    "eiil": ", final.weight = 0.1, final.anneal = 0",
    "reiil": ", final.weight = 0.1, final.anneal = 0, rounds = 1",
    "rei-werm": ", rounds = 1",
    "jtt": ", upweight = 2",
    "dfr": ", draws = 1, c = 10",
}


def built_in(kind):
    entries = registry.catalogue().entries[kind].values()
    return [entry.name for entry in entries if entry.package == "oodbench"]


@pytest.mark.parametrize("optimizer", sorted({*built_in("optimizer"), *RATES}))
def test_every_algorithm_learns_digits_with(optimizer, tmp_path):
    if optimizer not in built_in("optimizer"):
        pytest.importorskip("oodbench_optimizers")
    entries = [f'{{ name = "{name}"{GENTLE.get(name, "")} }}' for name in built_in("algorithm")]
    spec = f"""
        search.name = "none"
        optimizers = [{{ name = "{optimizer}", {RATES[optimizer]} }}]
        algorithms = [{", ".join(entries)}]

        [[datasets]]
        name = "rotated-digits"
        test = [["45", "60", "75"]]
        model = {{ name = "mlp", width = 32, depth = 1 }}
        train = {{ steps = 80, batch_size = 60, eval_every = 80, train_sample = 8 }}
    """

    study = run_spec(tmp_path, spec)

    sql = """SELECT algorithm, arg_max(id_score, step) AS score
             FROM trials JOIN checkpoints USING (trial_id) WHERE status = 'done' GROUP BY ALL"""
    scores = dict(query(study, sql).itertuples(index=False))
    assert sorted(scores) == sorted(built_in("algorithm"))
    assert {name: s for name, s in scores.items() if s < 0.4} == {}  # chance is 0.1
