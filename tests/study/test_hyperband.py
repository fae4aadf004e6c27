import json
from contextlib import suppress

import pytest
from harness import assert_same_results, oodbench, run_spec, with_toys
from typer.testing import CliRunner

from oodbench.cli import app
from oodbench.engine.trainer.stage import Stage
from oodbench.store import query
from oodbench.util.errors import UserError

SPEC = with_toys("""
search = { name = "hyperband", trials = 6, parallel = 2 }
datasets = [{ name = "blobs", model = "noisy", train = { steps = 28, eval_every = 3 } }]
optimizers = [{ name = "adam", lr = { low = 1e-4, high = 0.1, log = true } }]
""")
LENGTHS = """
SELECT number, status, params, rungs, max(step) + 1 AS steps
FROM trials JOIN checkpoints USING (trial_id) GROUP BY ALL ORDER BY number
"""


@pytest.fixture
def steps_taken(monkeypatch):
    taken, step = [], Stage.step
    monkeypatch.setattr(Stage, "step", lambda self, b: (taken.append(b.step), step(self, b)))
    return taken


def test_a_bracket_keeps_its_best_twice_and_repeats_no_step(tmp_path, steps_taken):
    study = run_spec(tmp_path, SPEC)

    trials = query(study, LENGTHS)
    assert sorted(zip(trials.steps, trials.status, strict=True)) == (
        [(4, "pruned")] * 4 + [(10, "pruned"), (28, "done")]
    )
    assert len(steps_taken) == trials.steps.sum()
    first = trials.rungs.map(lambda rungs: json.loads(rungs)["1"])
    assert first[trials.steps > 4].max() <= first[trials.steps == 4].min()
    assert [path.name for path in study.glob("*/*/*")] == ["weights.safetensors"]


def test_a_promoted_trial_ends_as_if_it_had_never_paused(tmp_path):
    study = run_spec(tmp_path / "pruning", SPEC)
    [params] = query(study, "FROM trials WHERE status = 'done'").params
    pinned = (f"optimizers.0.{k}={v}" for k, v in json.loads(params)["optimizer"].items())

    alone = run_spec(tmp_path / "alone", SPEC, "search.name=none", *pinned)

    sql = """SELECT value FROM metrics JOIN trials USING (trial_id)
    WHERE status = 'done' ORDER BY step, split, metric"""
    assert query(study, sql).equals(query(alone, sql))


def test_interruptions_shared_stages_and_workers_change_nothing(tmp_path, monkeypatch):
    changes = (
        "search.trials=12",
        "save_every=1e-9",
        "algorithms=[{name='erm'}, {name='two-stage'}]",
    )
    calm = run_spec(tmp_path, SPEC, *changes)
    options = ["--out", tmp_path / "two", "--workers", 2, *(f"--set={c}" for c in changes)]
    count, step, rough = iter(range(1, 10**6)), Stage.step, None

    def stumbling(self, batch):
        if next(count) % 97 == 0:
            raise KeyboardInterrupt
        step(self, batch)

    assert oodbench("run", tmp_path / "spec.toml", *options).returncode == 0
    monkeypatch.setattr(Stage, "step", stumbling)
    while rough is None:
        with suppress(KeyboardInterrupt):
            rough = run_spec(tmp_path / "rough", SPEC, *changes)

    assert_same_results(tmp_path / "two", calm)
    assert_same_results(rough, calm)


def test_a_finished_study_runs_nothing_more_and_can_grow(tmp_path, steps_taken):
    run_spec(tmp_path, SPEC)
    steps_taken.clear()

    run_spec(tmp_path, SPEC)
    assert not steps_taken

    statuses = query(run_spec(tmp_path, SPEC, "search.trials=15"), "FROM trials").status
    assert statuses.value_counts().to_dict() == {"pruned": 12, "done": 3}


def test_reports_select_only_among_trials_that_ran_in_full(tmp_path):
    study = run_spec(tmp_path, SPEC)
    [full] = query(study, "FROM trials WHERE status = 'done'").trial_id

    done = CliRunner().invoke(
        app, ["report", f"--study={study}", "--table=params", "--format=json"]
    )

    assert [row["trial_id"] for row in json.loads(done.stdout)] == [full]


def test_a_study_ends_when_all_diverge_or_some_fail(tmp_path):
    hopeless = "optimizers=[{name='sgd', lr={low=1e20, high=1e30, log=true}}, {name='adam'}]"
    (tmp_path / "bug").touch()
    algorithms = """algorithms=[{name='erm', optimizers=['sgd']},
        {name='faulty', while_exists='bug', optimizers=['adam']}]"""

    study = run_spec(
        tmp_path, SPEC, hopeless, algorithms, "datasets.0.regression=true", may_fail=True
    )

    assert query(study, "FROM trials WHERE algorithm = 'erm'").status.tolist() == ["diverged"] * 6
    faulty = query(study, "FROM trials WHERE algorithm = 'faulty'")
    assert set(faulty.status) == {"pruned", "failed"}


def test_a_space_of_choices_alone_is_refused(tmp_path):
    with pytest.raises(UserError, match="needs a range of reals"):
        run_spec(tmp_path, SPEC, "optimizers=[{name='sgd', weight_decay=0, lr={choices=[1, 2]}}]")
