import json

from harness import oodbench, run_spec, with_toys, write_spec

from oodbench.engine.hardware import CPU
from oodbench.engine.trainer.timing import Timing
from oodbench.engine.workload import load_workload
from oodbench.spec import load_study
from oodbench.store import query

SPEC = with_toys("""
seeds = [0, 1]
search = { name = "random", trials = 3 }
datasets = [{ name = "blobs", test = "each" }]
algorithms = [{ name = "erm" }, { name = "two-stage" }]
""")


def test_a_plan_counts_trials_names_missing_data_and_writes_nothing(tmp_path):
    both = "datasets=[{name='blobs', test='each'}, {name='colored-mnist'}]"
    spec = write_spec(tmp_path, SPEC)

    done = oodbench(
        "plan", spec, "--set", both, "--data", tmp_path, "--format", "json", cwd=tmp_path
    )

    assert done.returncode == 0, done.stderr
    rows = json.loads(done.stdout)
    assert [row["trials"] for row in rows] == [6] * 8
    assert [row["seconds_per_trial"] is None for row in rows] == [False] * 6 + [True] * 2
    assert "8 cells, 48 trials." in done.stderr
    assert "oodbench data get" in done.stderr
    assert list(tmp_path.iterdir()) == [spec]


def test_a_probe_counts_the_stages_and_rows_that_the_trial_then_has(tmp_path):
    one = ("seeds=[0]", "search.name=none", "datasets.0.test=c", "algorithms=[{name='two-stage'}]")
    study = run_spec(tmp_path, SPEC, *one)
    [cell] = load_study(tmp_path / "spec.toml", one).cells
    workload = load_workload(cell.trial(), tmp_path)

    cost = Timing(cell.trial(), workload, CPU, tmp_path, {}).measure()

    assert cost.stages == 2
    assert cost.weight_bytes == 4 * (4 * 8 + 8 + 8 * 2 + 2)
    assert cost.metric_rows == len(query(study, "FROM metrics WHERE stage <> 'choice'"))
