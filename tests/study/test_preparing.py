"""What is settled before training: which cells run, in what precision, and on how many seeds."""

import os
from concurrent.futures import Future

import pytest
from harness import assert_same_results, run_spec, with_toys, write_spec
from reports.studies import cli

from oodbench.cluster.pool import InlinePool
from oodbench.spec import load_study
from oodbench.store import query
from oodbench.study.errands import choose_precision
from oodbench.study.preparing import Preparer
from oodbench.util.errors import UserError

SPEC = with_toys("""
search.name = "none"
datasets = [{ name = "blobs", train.steps = 2 }]
""")


def test_a_method_that_would_be_erm_is_left_out_with_its_reason(tmp_path):
    linear = ("datasets.0.model=linear", "seeds=[0, 1]")
    with pytest.raises(UserError, match=r'No cell of this study is left(.|\n)*"coral" is left out'):
        run_spec(tmp_path, SPEC, *linear, "algorithms=[{name='coral'}]")

    study = run_spec(tmp_path, SPEC, *linear, "algorithms=[{name='erm'}, {name='coral'}]")

    [note] = query(study, "FROM notes WHERE kind = 'left-out'").message
    assert query(study, "FROM cells").algorithm.tolist() == ["erm"]
    assert "learnt features" in note
    assert note in cli("status", "--study", study).stdout


def test_what_is_odd_about_the_data_is_said_once_and_stored_for_each_cell(tmp_path):
    (tmp_path / "size").write_text("90")
    small = ("datasets.0.size_file=size", "seeds=[0, 1]", "optimizers=[{name='sgd'},{name='adam'}]")
    study, said = run_spec(tmp_path, SPEC, *small), []

    preparer, cells = (
        Preparer(tmp_path, said.append),
        load_study(tmp_path / "spec.toml", small).cells,
    )
    preparer.lanes(cells, [0, 1])
    preparer.lanes(cells, [2])

    assert sum("too few rows" in line for line in said) == 1
    assert query(study, "FROM notes WHERE kind = 'few-rows'").cell_id.is_unique
    assert len(query(study, "FROM notes WHERE kind = 'few-rows'")) == 2


def test_held_out_domains_that_are_prepared_later_give_the_same_study(tmp_path, monkeypatch):
    at_once = run_spec(tmp_path / "a", SPEC, "datasets.0.test=each")
    monkeypatch.setattr("oodbench.study.preparing.preparer._HELD_OUT_AT_ONCE", 2)

    later = run_spec(tmp_path / "b", SPEC, "datasets.0.test=each")

    assert_same_results(later, at_once)
    assert query(later, "FROM cells ORDER BY 1").equals(query(at_once, "FROM cells ORDER BY 1"))


class Unlike:
    """Two workers, of which every second one would choose bf16."""

    def __init__(self, choices):
        self.choices, self.given = iter(choices), []

    def slots(self):
        return 2

    def submit(self, function, job):
        future = Future()
        if function is choose_precision:
            future.set_result(next(self.choices))
        else:
            self.given.append(job.precision)
            future.set_result(function(job))
        return future


def test_a_cell_keeps_one_precision_across_workers_and_runs(tmp_path, monkeypatch):
    monkeypatch.setattr("oodbench.engine.hardware.Hardware.is_native", True)
    first = Unlike(["fp32", "bf16"])
    run_spec(tmp_path, SPEC, "seeds=[0, 1]", pool=first)
    [settled] = set(first.given)

    second = Unlike([{"fp32": "bf16", "bf16": "fp32"}[settled]])
    study = run_spec(tmp_path, SPEC, "seeds=[0, 1, 2]", pool=second)

    assert query(study, "FROM trials").precision.tolist() == [settled] * 3


def test_the_device_option_hides_gpus_or_insists_on_one(tmp_path, monkeypatch):
    monkeypatch.setattr("torch.cuda.is_available", lambda: False)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    run = ("run", write_spec(tmp_path, SPEC), "--out", tmp_path / "study", "--workers=0")

    with pytest.raises(UserError, match="--device cpu"):
        cli(*run, "--device=cuda")
    cli(*run, "--device=cpu")

    assert os.environ["CUDA_VISIBLE_DEVICES"] == ""


def test_seeds_are_added_in_stages_until_the_question_is_decided(tmp_path, monkeypatch):
    class Stopping(InlinePool):
        def submit(self, function, job):
            if job.spec.seed == 9:
                raise KeyboardInterrupt
            return super().submit(function, job)

    def undecided_until_six(folder):
        looks.append(len(query(folder, "FROM trials WHERE status = 'done'")))
        return 6

    looks, asked = [], ("seeds=[7, 0]", "compare.max_seeds=12")
    monkeypatch.setattr("oodbench.analysis.verdict.planning.seeds_to_run", undecided_until_six)
    with pytest.raises(KeyboardInterrupt):
        run_spec(tmp_path, SPEC, *asked, pool=Stopping())

    study = run_spec(tmp_path, SPEC, *asked)

    assert looks == [2, 6]
    assert query(study, "FROM cells").seeds[0].tolist() == [0, 7, 8, 9, 10, 11]


def test_a_question_that_stays_open_takes_all_the_seeds_that_it_may(tmp_path):
    twins = "optimizers=[{name='adam', lr=0.01}, {name='adam', label='twin', lr=0.0101}]"

    study = run_spec(tmp_path, SPEC, twins, "seeds=[0, 1]", "compare={max_seeds=4, margin=0}")

    assert len(query(study, "FROM trials")) == 2 * 4
