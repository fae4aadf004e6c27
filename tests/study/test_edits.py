"""Trials of old code and of edited code never share a cell unnoticed."""

import shutil
import sys

import pytest
from harness import run_spec
from reports.studies import cli

from oodbench.cluster.pool import InlinePool, WorkerUnfitError
from oodbench.plugin import versions
from oodbench.store import query
from oodbench.store.merging import merge
from oodbench.util.errors import UserError

PLUGIN = """
from oodbench import hookimpl
from oodbench.api import Algorithm, Phase, Risk

class Mine(Algorithm):
    def fit(self, run, data):
        from my_helpers import near
        return run.train("final", data, Phase(Risk(run.task)))

oodbench_algorithms = hookimpl(lambda: {"mine": f"{__name__}:Mine"})
"""
SPEC = """
plugins = ["../mine.py"]
search.name = "none"
algorithms = [{ name = "mine" }]
datasets = [{ name = "colored-digits", model = "linear", train.steps = 2 }]
"""


@pytest.fixture
def edit(tmp_path, monkeypatch):
    """Return a function that edits a file, as if between two processes."""
    (tmp_path / "my_helpers").mkdir()
    (tmp_path / "mine.py").write_text(PLUGIN)
    (tmp_path / "my_helpers/__init__.py").touch()
    (tmp_path / "my_helpers/near.py").write_text("import os, my_constants as far\n")
    (tmp_path / "my_constants.py").write_text("WEIGHT = 1\n")
    (tmp_path / "unrelated.py").touch()
    monkeypatch.syspath_prepend(tmp_path)

    def forget():
        for cached in (versions._of_file, versions._own):
            cached.cache_clear()

    def append(name):
        (tmp_path / name).write_text((tmp_path / name).read_text() + "# edited\n")
        forget()

    yield append
    forget()
    for name in [name for name in sys.modules if name.startswith(("my_helpers", "my_constants"))]:
        del sys.modules[name]


@pytest.mark.parametrize("name", ["my_helpers/near.py", "my_constants.py"])
def test_an_edit_to_what_a_plugin_imports_is_an_edit_to_it(tmp_path, edit, name):
    run_spec(tmp_path / "a", SPEC)
    edit("unrelated.py")
    run_spec(tmp_path / "a", SPEC)
    edit(name)

    with pytest.raises(UserError, match=r"mine\.py has been edited"):
        run_spec(tmp_path / "a", SPEC, "seeds=[0, 1]")


def test_an_edit_to_oodbench_counts_unless_it_cannot_change_a_trial(tmp_path, edit, monkeypatch):
    for folder in ("engine", "report"):
        shutil.copytree(tmp_path / "my_helpers", tmp_path / "checkout" / folder)
    monkeypatch.setattr(versions, "OODBENCH", tmp_path / "checkout")
    edit("unrelated.py")
    run_spec(tmp_path / "a", SPEC)
    edit("checkout/report/near.py")
    run_spec(tmp_path / "a", SPEC)
    edit("checkout/engine/near.py")

    with pytest.raises(UserError, match="oodbench has been edited"):
        run_spec(tmp_path / "a", SPEC)


def test_a_worker_with_other_code_than_its_driver_runs_nothing(tmp_path, edit):
    class Late(InlinePool):
        def submit(self, function, job):
            edit("my_constants.py")
            return super().submit(function, job)

    with pytest.raises(WorkerUnfitError, match="differs from the code that this run began with"):
        run_spec(tmp_path / "a", SPEC, pool=Late())


def test_a_merge_across_an_edit_is_refused_unless_that_is_accepted(tmp_path, edit):
    first = run_spec(tmp_path / "a", SPEC)
    edit("mine.py")
    second = run_spec(tmp_path / "b", SPEC, "seeds=[1]")

    with pytest.raises(UserError, match=r"mine\.py was edited between"):
        merge([first, second], tmp_path / "c/study")
    cli("merge", first, second, "--out", tmp_path / "c/study", "--accept-edits")

    assert len(query(run_spec(tmp_path / "c", SPEC, "seeds=[0, 1, 2]"), "FROM trials")) == 3
