import json

import pytest
import safetensors.torch
import torch
from harness import assert_same_results, oodbench, run_spec, with_toys, write_spec

from oodbench.store import query
from oodbench.util.errors import UserError

SPEC = with_toys("""
search = { trials = 9, initial = 3, parallel = 2 }
datasets = [{ name = "blobs" }]
optimizers = [{ name = "adam", lr = { low = 1e-3, high = 0.3, log = true } }]
algorithms = [{ name = "erm" }, { name = "irm" }]
""")
ONE = ("search.name=none", "algorithms=[{name='erm'}]", "optimizers.0.lr=0.1")


def kept_weights(study):
    """Return the weights on disk, by algorithm and trial number."""
    trials = query(study, "FROM trials").itertuples()
    paths = {
        (t.algorithm, t.number): study / "trials" / t.trial_id / "weights.safetensors"
        for t in trials
    }
    return {key: safetensors.torch.load_file(path) for key, path in paths.items() if path.exists()}


def test_scrambling_the_test_domain_changes_neither_weights_nor_proposals(tmp_path):
    clean = run_spec(tmp_path / "clean", SPEC, "keep=all")
    scrambled = run_spec(tmp_path / "scrambled", SPEC, "keep=all", "datasets.0.scramble=c")

    def column(study, sql):
        order = "ORDER BY algorithm, number, step"
        return query(
            study, f"SELECT {sql} AS v FROM trials JOIN checkpoints USING (trial_id) {order}"
        ).v.tolist()

    for same in ("params.optimizer", "params.algorithm", "val_score"):
        assert column(clean, same) == column(scrambled, same)
    assert column(clean, "ood_score") != column(scrambled, "ood_score")
    assert len(kept_weights(clean)) == 18
    torch.testing.assert_close(kept_weights(clean), kept_weights(scrambled), rtol=0, atol=0)


def test_zero_one_and_two_workers_give_the_same_study(tmp_path):
    expected = run_spec(tmp_path, SPEC)

    for workers in (1, 2):
        out = tmp_path / str(workers)
        done = oodbench("run", tmp_path / "spec.toml", "--out", out, "--workers", workers)

        assert done.returncode == 0, done.stderr
        assert done.stdout.startswith(f"{out}: 18 done")
        assert all(
            line.startswith(("[", "Preparing", "Running")) for line in done.stderr.splitlines()
        )
        assert_same_results(out, expected)


def test_scores_are_the_protocols_means_of_the_metrics(tmp_path):
    study = run_spec(tmp_path, SPEC, *ONE)

    accuracy = query(study, "FROM metrics WHERE metric = 'accuracy'").pivot(
        index="step", columns="split", values="value"
    )
    scores = query(study, "FROM checkpoints ORDER BY step").set_index("step")

    assert scores.index.tolist() == [0, 4, 8, 11]
    assert accuracy.columns.tolist() == ["a/out", "b/out", "c/in", "c/out", "train"]
    assert scores.id_score.tolist() == pytest.approx(
        ((accuracy["a/out"] + accuracy["b/out"]) / 2).tolist()
    )
    assert scores.ood_score.tolist() == accuracy["c/in"].tolist()
    assert scores.id_score.iloc[-1] > 0.8


def test_only_the_selected_weights_of_each_cells_best_trial_stay(tmp_path):
    study = run_spec(tmp_path, SPEC)

    best = query(
        study,
        """SELECT DISTINCT ON (algorithm) algorithm, number
        FROM trials JOIN checkpoints USING (trial_id)
        WHERE step >= coalesce(penalty_from, 0) ORDER BY val_score DESC, number DESC""",
    )

    assert set(kept_weights(study)) == set(best.itertuples(index=False, name=None))
    assert len([path for path in study.glob("*/**/*") if path.is_file()]) == 2


def test_the_kept_weights_are_those_of_the_best_checkpoint_not_the_last(tmp_path):
    wild = (*ONE, "optimizers.0.lr=3", "datasets.0.train.eval_every=1", "datasets.0.train.steps=30")
    long = run_spec(tmp_path / "long", SPEC, *wild)
    [best] = query(long, "SELECT step FROM checkpoints ORDER BY val_score DESC, step LIMIT 1").step

    short = run_spec(tmp_path / "short", SPEC, *wild, f"datasets.0.train.steps={best + 1}")

    assert 0 < best < 29
    torch.testing.assert_close(kept_weights(long), kept_weights(short), rtol=0, atol=0)


def test_a_regression_search_minimises(tmp_path):
    study = run_spec(tmp_path, SPEC, "datasets.0.regression=true", "algorithms=[{name='erm'}]")

    [best] = query(
        study,
        "SELECT arg_min(number, val_score) AS n FROM trials JOIN checkpoints USING (trial_id)",
    ).n

    assert list(kept_weights(study)) == [("erm", best)]


def test_when_every_trial_diverges_the_search_goes_on_and_nothing_is_best(tmp_path):
    hopeless = "optimizers=[{name='sgd', lr={low=1e12, high=1e15, log=true}}]"

    study = run_spec(tmp_path, SPEC, hopeless, "datasets.0.regression=true")

    assert query(study, "FROM trials").status.tolist() == ["diverged"] * 18
    assert query(study, "FROM metrics WHERE NOT isfinite(value)").empty
    assert not kept_weights(study)


def test_a_network_changed_after_its_stage_is_scored_as_it_is(tmp_path):
    study = run_spec(tmp_path, SPEC, *ONE, "algorithms=[{name='erm'}, {name='negating'}]")

    last = query(
        study,
        "FROM trials JOIN checkpoints USING (trial_id) WHERE step = 11 ORDER BY algorithm",
    )

    assert last.id_score[1] == pytest.approx(1 - last.id_score[0])


def test_without_validation_fixed_settings_run_and_a_search_is_refused(tmp_path):
    with pytest.raises(UserError, match="a search needs validation rows"):
        run_spec(tmp_path, SPEC, "datasets.0.name=unvalidated")

    scores = query(
        run_spec(tmp_path, SPEC, *ONE, "datasets.0.name=unvalidated"), "FROM checkpoints"
    )

    assert scores.val_score.isna().all()
    assert scores.ood_score.notna().all()


def test_a_model_that_cannot_take_the_data_is_refused_before_anything_is_written(tmp_path):
    with pytest.raises(UserError, match='"convnet" needs images'):
        run_spec(tmp_path, SPEC, "datasets.0.model=convnet")

    assert not (tmp_path / "study").exists()


def test_a_trial_records_its_settings_and_where_it_ran(tmp_path):
    study = run_spec(tmp_path, SPEC, "search.name=none", "datasets.0.train.precision=bf16")

    [trial] = query(study, "FROM trials WHERE algorithm = 'irm'").itertuples()

    assert json.loads(trial.params)["algorithm"]["anneal"] == trial.penalty_from == 6
    assert torch.__version__.startswith(json.loads(trial.versions)["torch"])
    assert trial.precision == "bf16"


def test_a_mistake_is_one_message_and_no_traceback(tmp_path):
    done = oodbench("run", write_spec(tmp_path, SPEC), "--set", "search.trails=2")

    assert (done.returncode, done.stdout) == (1, "")
    assert (
        done.stderr == f"error: {tmp_path}/spec.toml: "
        'search.trails is not a valid key. Did you mean "trials"?\n'
    )


def test_help_status_and_report_never_import_torch(tmp_path, monkeypatch):
    study = run_spec(tmp_path, SPEC, "search.trials=3")
    monkeypatch.setenv("PYTHONPROFILEIMPORTTIME", "1")

    for arguments in (["--help"], ["status", "--study", study], ["report", "--study", study]):
        done = oodbench(*arguments)

        assert done.returncode == 0, done.stderr
        assert " typer\n" in done.stderr
        assert " torch\n" not in done.stderr


def test_a_method_with_a_loss_of_its_own_does_not_get_erms_stage(tmp_path):
    study = run_spec(tmp_path, SPEC, *ONE, "algorithms=[{name='erm'}, {name='smoothing'}]")

    assert query(study, "FROM metrics WHERE metric = 'objective' AND step = 11").value.is_unique
