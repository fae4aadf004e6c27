import subprocess
import sys
from contextlib import contextmanager

import duckdb
import pytest
from harness import assert_same_results, oodbench, results, run_spec, with_toys
from reports.studies import cli
from typer.testing import CliRunner

from oodbench.cli import app
from oodbench.cluster.pool import InlinePool
from oodbench.store import query
from oodbench.store.merging import merge
from oodbench.store.ownership import owning
from oodbench.util.errors import UserError

SPEC = with_toys("""
search = { trials = 5, initial = 3, parallel = 2 }
datasets = [{ name = "blobs" }]
optimizers = [{ name = "adam" }]
""")
GROWN = ("search.trials=9", "seeds=[0, 1]", "algorithms=[{name='irm'}, {name='erm'}]")


class Counting(InlinePool):
    def __init__(self, after_each=lambda count: None):
        super().__init__()
        self.count, self.after_each = 0, after_each

    def submit(self, function, job):
        future = super().submit(function, job)
        self.count += 1
        self.after_each(self.count)
        return future


def test_more_trials_seeds_and_cells_add_only_the_new_work(tmp_path):
    run_spec(tmp_path / "grown", SPEC)
    pool = Counting()

    grown = run_spec(tmp_path / "grown", SPEC, *GROWN, pool=pool)

    assert pool.count == 2 * 2 * 9 - 5
    assert_same_results(grown, run_spec(tmp_path / "whole", SPEC, *GROWN))


def test_a_smaller_spec_runs_nothing_and_drops_nothing(tmp_path):
    study = run_spec(tmp_path, SPEC, *GROWN, "search.trials=2", "keep=all")
    before, pool = results(study), Counting()

    run_spec(tmp_path, SPEC, "search.trials=1", pool=pool)

    assert pool.count == 0
    assert all(table.equals(before[name]) for name, table in results(study).items())
    assert len(list(study.glob("trials/*/weights.safetensors"))) == 8


def test_a_value_that_becomes_a_grid_keeps_its_trials(tmp_path):
    run_spec(tmp_path, SPEC, "optimizers.0.lr=0.1")
    pool = Counting()

    study = run_spec(tmp_path, SPEC, "optimizers.0.lr={grid=[0.1, 0.2]}", pool=pool)

    assert pool.count == 5
    assert set(query(study, "FROM trials").variant) == {"optimizer.lr=0.1", "optimizer.lr=0.2"}


@pytest.mark.parametrize(
    ("change", "difference"),
    [
        ("datasets.0.train.steps=13", "train.steps: was 12, is 13"),
        ("optimizers.0.lr={low=0.1, high=1}", 'optimizer.lr: was .*0.01.*, is .*"high": 1.0'),
        ("search.parallel=3", "search.parallel: was 2, is 3"),
    ],
)
def test_a_change_to_finished_trials_is_refused_with_the_difference(tmp_path, change, difference):
    study = run_spec(tmp_path, SPEC, "search.trials=1")

    with pytest.raises(UserError, match=difference):
        run_spec(tmp_path, SPEC, change)
    assert len(query(study, "FROM trials")) == 1


@pytest.mark.parametrize("growth", ["search.trials=2", "seeds=[1]", "algorithms.0.name=irm"])
def test_changed_data_is_not_pooled_with_earlier_results(tmp_path, growth):
    (tmp_path / "size").write_text("300")
    run_spec(tmp_path, SPEC, "datasets.0.size_file=size", "search.trials=1")
    (tmp_path / "size").write_text("299")

    with pytest.raises(UserError, match='The data of "blobs" has changed'):
        run_spec(tmp_path, SPEC, "datasets.0.size_file=size", growth)


def test_a_second_driver_is_refused(tmp_path):
    with owning(tmp_path / "study"), pytest.raises(UserError, match="Another oodbench"):
        run_spec(tmp_path, SPEC)


@contextmanager
def notebook(study):
    """Hold the database open in another process, which ends when its input does."""
    code = "import duckdb, sys; c = duckdb.connect(sys.argv[1], read_only=True); print(); input()"
    arguments = [sys.executable, "-uc", code, study / "results.duckdb"]
    with subprocess.Popen(arguments, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        yield
        process.communicate(b"\n")


def test_a_reader_that_holds_the_database_stops_no_trial_and_costs_no_result(tmp_path):
    study = run_spec(tmp_path / "read", SPEC, "search.trials=1")

    def stop_at_the_end(count):
        if count == 4:
            raise KeyboardInterrupt

    with notebook(study), pytest.raises(KeyboardInterrupt):
        run_spec(tmp_path / "read", SPEC, pool=Counting(stop_at_the_end))
    assert len(query(study, "FROM trials")) == 1
    ended = {path: path.read_text() for path in study.glob("trials/*/journal.jsonl")}
    unchanged = []
    watch = Counting(
        lambda _: unchanged.extend(p.read_text() == ended[p] for p in ended if p.exists())
    )
    run_spec(tmp_path / "read", SPEC, pool=watch)

    assert len(ended) == 4
    assert unchanged
    assert all(unchanged)
    assert_same_results(study, run_spec(tmp_path / "calm", SPEC))


def test_status_works_during_a_run(tmp_path, monkeypatch):
    monkeypatch.setattr("oodbench.study.dispatch._FLUSH_SECONDS", 0)
    monkeypatch.setattr("oodbench.study.dispatch._LEISURE", 0)
    seen = []

    def look(count):
        if count == 3:
            seen.append(oodbench("status", "--study", tmp_path / "study").stdout)

    run_spec(tmp_path, SPEC, pool=Counting(look))

    assert "of 5 trials finished: running." in seen[0]


def test_the_database_may_be_a_link_to_another_disk(tmp_path):
    (tmp_path / "study").mkdir()
    (tmp_path / "study/results.duckdb").symlink_to(tmp_path / "local.duckdb")

    study = run_spec(tmp_path, SPEC, "search.trials=1")

    assert (study / "results.duckdb").is_symlink()
    assert len(query(study, "FROM trials")) == 1


def test_merged_parts_equal_the_whole_and_can_go_on(tmp_path):
    parts = [
        run_spec(tmp_path / "a", SPEC, "seeds=[0]"),
        run_spec(tmp_path / "b", SPEC, "seeds=[1]"),
        run_spec(tmp_path / "c", SPEC, "seeds=[1]", "search.trials=2"),
    ]
    merged = tmp_path / "merged" / "study"
    merged.parent.mkdir()

    assert merge(parts, merged) == 10
    assert query(merged, "FROM cells").seeds[0].tolist() == [0, 1]
    assert len(list(merged.glob("trials/*/weights.safetensors"))) == 2
    run_spec(merged.parent, SPEC, "seeds=[0, 1]", "search.trials=6")
    assert_same_results(
        merged, run_spec(tmp_path / "whole", SPEC, "seeds=[0, 1]", "search.trials=6")
    )


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ("datasets.0.train.steps=5", "steps: was 12, is 5"),
        ("datasets.0.size_file=n", "different data"),
    ],
)
def test_studies_that_disagree_are_not_merged(tmp_path, change, message):
    first = run_spec(tmp_path / "a", SPEC, "search.trials=1")
    (tmp_path / "b").mkdir()
    (tmp_path / "b/n").write_text("200")
    second = run_spec(tmp_path / "b", SPEC, "search.trials=1", "seeds=[1]", change)

    with pytest.raises(UserError, match=message):
        merge([first, second], tmp_path / "merged")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["a", "b"]


def test_a_newer_format_is_refused(tmp_path):
    study = run_spec(tmp_path, SPEC, "search.trials=1")
    with duckdb.connect(study / "results.duckdb") as connection:
        connection.execute("UPDATE study SET value = '99' WHERE key = 'format_version'")

    with pytest.raises(UserError, match=r"format version 99.*Upgrade"):
        query(study, "FROM trials")


def test_imports_that_name_different_rows_alike_are_not_merged(tmp_path):
    for name, score in (("a", 0.5), ("b", 0.6)):
        (tmp_path / name).mkdir()
        (tmp_path / name / "runs.csv").write_text(f"id,ood\n0.9,{score}\n0.8,0.4\n")
        arguments = ["import", "table", f"{tmp_path / name}/runs.csv", "--id=id", "--ood=ood"]
        assert CliRunner().invoke(app, [*arguments, f"--out={tmp_path / name}/s"]).exit_code == 0

    with pytest.raises(UserError, match="their trials differ"):
        merge([tmp_path / "a/s", tmp_path / "b/s"], tmp_path / "merged")


PLUGIN = """
from oodbench import hookimpl
from oodbench.builtin.algorithms.risks.vrex import VREx

class Mine(VREx): pass

oodbench_algorithms = hookimpl(lambda: {"mine": f"{__name__}:Mine"})
"""


@pytest.mark.parametrize("entry", ['{ name = "mine" }', '{ name = "eiil", final = "mine" }'])
def test_an_edited_plugin_joins_its_old_trials_only_when_that_is_accepted(tmp_path, entry):
    spec = f'plugins = ["mine.py"]\nsearch.name = "none"\nalgorithms = [{entry}]\n'
    spec += '[[datasets]]\nname = "colored-digits"\ntrain.steps = 2\n'
    (tmp_path / "mine.py").write_text(PLUGIN)
    study = run_spec(tmp_path, spec)
    (tmp_path / "mine.py").write_text(PLUGIN + "# edited")

    with pytest.raises(UserError, match=r"mine\.py has been edited"):
        run_spec(tmp_path, spec, "seeds=[0, 1]")
    cli("run", tmp_path / "spec.toml", "--out", study, "--workers=0", "--accept-edits")
    assert len(query(run_spec(tmp_path, spec, "seeds=[0, 1]"), "FROM trials")) == 2
