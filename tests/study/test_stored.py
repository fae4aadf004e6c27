"""Studies as each format version wrote them. They are never rewritten: later releases open them."""

import gzip
import io
import json
from pathlib import Path

import duckdb
import pandas as pd
import pytest
from harness import run_spec, write_spec
from reports.studies import cli

from oodbench.store import FORMAT_VERSION, query, writing
from oodbench.store.merging import merge
from oodbench.store.migrations import CELL_TABLES, TRIAL_TABLES
from oodbench.util.errors import UserError

STORED = Path(__file__).with_name("stored")
OLD_SPEC = (STORED / "format-1/spec.toml").read_text()


def unpack(version, folder):
    (folder / "study").mkdir(parents=True)
    packed = (STORED / f"format-{version}/results.duckdb.gz").read_bytes()
    (folder / "study/results.duckdb").write_bytes(gzip.decompress(packed))
    return folder / "study"


def content(study):
    return {path.name: path.read_bytes() for path in study.glob("results*")}


def tables(study):
    return {name: query(study, f"FROM {name} ORDER BY ALL") for name in CELL_TABLES + TRIAL_TABLES}


def altered(study, sql):
    with duckdb.connect(study / "results.duckdb") as connection:
        connection.execute(sql)
    return study


@pytest.mark.parametrize("version", range(1, FORMAT_VERSION + 1))
def test_a_stored_study_reports_what_it_did_when_written_and_is_not_changed(version, tmp_path):
    study = unpack(version, tmp_path)
    before = content(study)
    (study / "results.duckdb").chmod(0o444)
    study.chmod(0o555)

    shown = cli("report", "--study", study, "--table=best", "--format=csv").stdout

    expected = pd.read_csv(STORED / f"format-{version}/best.csv")
    pd.testing.assert_frame_equal(pd.read_csv(io.StringIO(shown))[expected.columns], expected)
    assert "complete" in cli("status", "--study", study).stdout
    assert content(study) == before


def test_a_stored_study_of_this_format_grows_and_keeps_every_row(tmp_path):
    study = unpack(FORMAT_VERSION, tmp_path)
    before = query(study, "FROM metrics")
    spec = write_spec(tmp_path, (STORED / f"format-{FORMAT_VERSION}/spec.toml").read_text())

    cli("run", spec, "--out", study, "--workers=0", "--accept-edits", "--set=search.trials=3")

    assert len(query(study, "FROM trials")) == 2 * 2 * 3
    assert len(before.merge(query(study, "FROM metrics"))) == len(before) > 1000


def test_format_1_gains_typed_grids_and_the_splits_behind_its_scores(tmp_path):
    study = altered(
        unpack(1, tmp_path),
        """UPDATE cells SET variant = 'train.batch_size=128, train.schedule=constant';
        UPDATE scores SET id_score = value FROM metrics WHERE metrics.trial_id = scores.trial_id
            AND metrics.step = scores.step AND split = '+90%/out' AND metric = 'accuracy'""",
    )

    [cell] = query(study, "FROM cells LIMIT 1").itertuples()

    assert json.loads(cell.grid) == {"train.batch_size": 128, "train.schedule": "constant"}
    assert json.loads(cell.score_splits) == {
        "val": ["+80%/out", "+90%/out"],
        "id": ["+90%/out"],
        "ood": ["-90%/in"],
        "pooled": [],
    }
    assert set(query(study, "FROM notes JOIN cells USING (cell_id)").algorithm) == {"irm"}


def test_a_migration_stores_what_a_reader_saw_or_nothing(tmp_path):
    study = unpack(1, tmp_path)
    seen, version = tables(study), "SELECT value FROM study WHERE key = 'format_version'"

    with pytest.raises(KeyboardInterrupt), writing(study):
        raise KeyboardInterrupt
    assert query(study, version).value[0] == "1"
    with writing(study):
        pass

    assert query(study, version).value[0] == str(FORMAT_VERSION)
    assert all(table.equals(seen[name]) for name, table in tables(study).items())


def test_a_finished_study_of_0_1_is_left_as_it_is(tmp_path):
    before = content(unpack(1, tmp_path))

    assert content(run_spec(tmp_path, OLD_SPEC)) == before


@pytest.mark.parametrize("growth", ["search.trials=4", "seeds=[2]", "optimizers.0.name=sgd"])
def test_no_trial_joins_those_of_0_1(tmp_path, growth):
    before = content(unpack(1, tmp_path))

    with pytest.raises(UserError, match=r"was run by oodbench 0\.1(.|\n)*--out"):
        run_spec(tmp_path, OLD_SPEC, growth)
    assert content(tmp_path / "study") == before


def test_a_study_of_0_1_that_finished_nothing_starts_afresh(tmp_path):
    altered(unpack(1, tmp_path), "UPDATE trials SET status = 'running'")

    study = run_spec(tmp_path, OLD_SPEC, "seeds=[0]", "search.name=none")

    assert query(study, "FROM trials").status.tolist() == ["done"] * 4


def test_formats_merge_whole_but_never_within_a_cell(tmp_path):
    old, new = unpack(1, tmp_path / "old"), unpack(2, tmp_path / "new")
    with pytest.raises(UserError, match=r"only one of them ran .* under oodbench 0\.1"):
        merge([old, new], tmp_path / "both")
    altered(new, "UPDATE cells SET optimizer = 'new'; UPDATE trials SET optimizer = 'new'")

    merge([old, new], tmp_path / "both")

    old, new, both = map(tables, (old, new, tmp_path / "both"))
    noted = both.pop("notes").kind.tolist()
    assert {name: len(old[name]) + len(new[name]) for name in both} == {
        name: len(table) for name, table in both.items()
    }
    assert len(both["predictions"])
    assert noted.count("old-defaults") == 4
    assert noted.count("early-checkpoints") == 2
