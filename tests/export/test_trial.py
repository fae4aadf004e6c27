import duckdb
import pytest
from harness import run_spec
from reports.studies import build, cli, rows_of, trial
from safetensors.numpy import load_file

import oodbench
from oodbench.store import query
from oodbench.store.journal import WEIGHTS, trial_folder
from oodbench.util.errors import UserError

SPEC = """
name = "tiny"
seeds = [3]
search = { name = "random", trials = 2 }
optimizers = [{ name = "momentum", label = "heavy ball" }]
algorithms = [{ name = "irm" }]

[[datasets]]
name = "rotated-digits"
test = TEST
model = { name = "mlp", width = 8 }
train = { steps = 9, eval_every = 4, batch_size = 40 }
"""
SCORES = "SELECT step, val_score, ood_score FROM checkpoints WHERE trial_id LIKE ? ORDER BY step"


@pytest.mark.parametrize("test", ['["0"]', '[["0", "75"]]'])
def test_the_exported_spec_reruns_the_trial_to_the_same_scores_and_weights(tmp_path, test):
    study = run_spec(tmp_path / "first", SPEC.replace("TEST", test))
    [winner] = rows_of(study, "--table", "params")
    cli("export", winner["trial_id"][:6], "--study", study, "--out", tmp_path / "export")
    again = run_spec(tmp_path / "again", (tmp_path / "export/spec.toml").read_text())

    assert query(again, SCORES, ["%"]).equals(query(study, SCORES, [winner["trial_id"]]))
    assert rows_of(again)[0]["optimizer"] == "heavy ball"
    exported = load_file(tmp_path / "export/weights.safetensors")
    rerun = load_file(next(again.rglob("weights.safetensors")))
    assert all((exported[key] == rerun[key]).all() for key in rerun)


def test_without_weights_the_spec_is_still_written(tmp_path):
    study = build(tmp_path, [trial(0.8, 0.5), trial(0.9, 0.5)])
    with pytest.raises(UserError, match=r"weights\.safetensors is missing"):
        cli("export", "t1", "--study", study)

    (kept := trial_folder(study, "t1")).mkdir(parents=True)
    (kept / WEIGHTS).touch()
    result = cli("export", "t0", "--study", study)

    assert result.stdout.split() == [str(tmp_path / "export/t0/spec.toml")]
    assert "weights of a better trial" in result.stderr


@pytest.mark.parametrize(("prefix", "cause"), [("t", "Several trial ids"), ("x", 'no trial "x"')])
def test_a_prefix_must_name_one_trial(tmp_path, prefix, cause):
    with pytest.raises(UserError, match=cause):
        cli("export", prefix, "--study", build(tmp_path, [trial(0.9, 0.5)] * 2))


def test_a_notebooks_own_connection_is_named_as_the_obstacle(tmp_path):
    study = build(tmp_path, [trial(0.9, 0.5)])

    with (
        duckdb.connect(study / "results.duckdb", read_only=True),
        pytest.raises(UserError, match="its own DuckDB connection"),
    ):
        oodbench.load(study).table()
