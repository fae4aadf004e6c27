"""Studies as each format version wrote them. They are never rewritten: later releases open them."""

import gzip
import io
from pathlib import Path

import pandas as pd
import pytest
from harness import run_spec
from typer.testing import CliRunner

from oodbench.cli import app
from oodbench.store import FORMAT_VERSION, query

STORED = Path(__file__).with_name("stored")


@pytest.fixture(params=range(1, FORMAT_VERSION + 1))
def stored(request, tmp_path):
    source = STORED / f"format-{request.param}"
    (tmp_path / "study").mkdir()
    packed = (source / "results.duckdb.gz").read_bytes()
    (tmp_path / "study/results.duckdb").write_bytes(gzip.decompress(packed))
    return source


def test_a_stored_study_reports_what_it_did_when_written(stored, tmp_path):
    done = CliRunner().invoke(app, ["report", f"--study={tmp_path}/study", "--format=csv"])

    expected = pd.read_csv(stored / "best.csv")
    pd.testing.assert_frame_equal(pd.read_csv(io.StringIO(done.stdout))[expected.columns], expected)


def test_a_stored_study_grows_and_keeps_every_row(stored, tmp_path):
    before = query(tmp_path / "study", "FROM metrics")

    study = run_spec(tmp_path, (stored / "spec.toml").read_text(), "search.trials=4")

    assert len(query(study, "FROM trials")) == 2 * 4 * 4
    assert len(before.merge(query(study, "FROM metrics"))) == len(before) > 1000
