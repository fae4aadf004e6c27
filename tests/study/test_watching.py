"""What a user sees of a study while it runs."""

import time

import pytest
from harness import run_spec, with_toys, write_spec
from reports.studies import build, cli, trial

from oodbench.data.progress import progress, progress_made
from oodbench.store import query
from oodbench.util.stalls import watched

SPEC = with_toys("""
search.name = "none"
datasets = [{ name = "blobs" }]
algorithms = [{ name = "irm" }]
""")


def test_status_shows_the_best_validation_score_and_the_test_only_on_request(tmp_path):
    trials = [trial([0.99, 0.7], [0.1, 0.2], penalty_from=15), trial([0.6, 0.8], [0.3, 0.45])]
    study = build(tmp_path, trials)

    plain, asked = (cli("status", "--study", study, *o).stdout for o in ([], ["--show-test"]))

    assert "80.0%" in plain
    assert "45.0%" not in plain
    assert "45.0%" in asked


@pytest.mark.parametrize("options", [[], ["--show-test"]])
def test_tensorboard_gets_curves_and_loss_terms_and_the_test_only_on_request(tmp_path, options):
    reader = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    study = tmp_path / "study"

    cli("run", write_spec(tmp_path, SPEC), "--out", study, "--workers=0", "--tensorboard", *options)

    [folder] = study.glob("tensorboard/*/*")
    board = reader.EventAccumulator(str(folder)).Reload()
    tags, stored = set(board.Tags()["scalars"]), query(study, "FROM checkpoints ORDER BY step")
    assert [s.value for s in board.Scalars("final/val_score")] == pytest.approx(stored.val_score)
    assert {"final/train/objective", "final/train/objective/penalty"} <= tags
    others = {tag for tag in tags if "train" not in tag} - {"final/val_score"}
    assert others == ({"final/id_score", "final/ood_score"} if options else set())


def test_a_plugin_that_hangs_is_named_with_its_line(tmp_path, monkeypatch, capsys):
    def hang(self, run, data):
        heard = ""
        while "in hang" not in heard:
            time.sleep(0.01)
            heard += capsys.readouterr().err
        said.extend(line for line in heard.splitlines() if "in hang" in line)
        raise ValueError

    said = []
    monkeypatch.setattr("oodbench.util.stalls.PATIENCE_SECONDS", 0.02)
    monkeypatch.setattr("oodbench.builtin.algorithms.risks.erm.ERM.fit", hang)

    run_spec(tmp_path, SPEC, "algorithms.0.name=erm", may_fail=True)

    assert any(line.startswith("Preparing blobs has been silent") for line in said)
    assert any("seed 0, trial 0 has been silent" in line for line in said)
    assert all("It is in hang, line" in line and __file__ in line for line in said)


def test_work_that_shows_life_is_not_called_silent(monkeypatch, capsys):
    monkeypatch.setattr("oodbench.util.stalls.PATIENCE_SECONDS", 0.01)

    with watched("Work", time.monotonic):
        time.sleep(0.1)

    assert not capsys.readouterr().err


def test_a_moving_progress_bar_is_a_sign_of_life():
    with progress(None, "Computing features", "rows", 10) as bar:
        before = progress_made()
        bar.update(3)

        assert progress_made() == before + 3
