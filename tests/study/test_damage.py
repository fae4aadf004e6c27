"""A study's files may be damaged or lie among a user's. It gives its result, or says why not."""

import os
import random
import shutil
import signal
from concurrent.futures import Future

import pytest
from harness import assert_same_results, run_spec, with_toys
from study.test_faults import interrupt_after

from oodbench.cluster.pool import InlinePool
from oodbench.store import query
from oodbench.store.journal import Journal
from oodbench.store.merging import merge
from oodbench.store.records import Attempt, Checkpoint, TrialResult
from oodbench.util.errors import UserError
from oodbench.util.hashing import file_digest

SPEC = with_toys("""
save_every = 1e-9
search = { name = "random", trials = 3 }
datasets = [{ name = "blobs" }]
""")


def damage(path, rng):
    data = bytearray(path.read_bytes())
    used = [i for i in range(0, len(data), 7) if data[i]]
    at = rng.choice(used)
    match rng.choice(["cut", "zero", "flip", "drop"]):
        case "cut":
            del data[at:]
        case "zero":
            data[at : at + 512] = bytes(len(data[at : at + 512]))
        case "flip":
            data[at] ^= 1
        case "drop":
            del data[at : at + 300]
    path.write_bytes(data)


def assert_same_study(study, expected):
    assert_same_results(study, expected)
    rows = "FROM predictions ORDER BY ALL"
    assert query(study, rows).equals(query(expected, rows))
    [weights] = study.glob("trials/*/weights.safetensors")
    digests = dict(query(study, "SELECT trial_id, weights_digest FROM trials").to_numpy())
    assert file_digest(weights) == digests[weights.parent.name]


@pytest.fixture(scope="module")
def calm(tmp_path_factory):
    return run_spec(tmp_path_factory.mktemp("calm"), SPEC)


@pytest.fixture(scope="module")
def interrupted(tmp_path_factory):
    """Two trials have ended with no driver to store them, and the third is half done."""
    folder = tmp_path_factory.mktemp("interrupted")
    with pytest.MonkeyPatch.context() as patch:
        interrupt_after(patch, 30)
        patch.setattr("oodbench.study.recorder.Recorder.idle", True)
        with pytest.raises(KeyboardInterrupt):
            run_spec(folder, SPEC)
    return folder / "study"


def test_no_damage_to_a_journal_changes_an_event_or_lets_its_attempt_end(tmp_path):
    journal, result = Journal(tmp_path), TrialResult("diverged")
    checkpoints = [Checkpoint("final", step, {"val": {"loss": step / 7}}) for step in range(11)]
    written = [Attempt({"torch": "2"}), *checkpoints, result]
    for event in written:
        journal.write(event)
    whole, rng = journal.path.read_bytes(), random.Random(0)

    for _ in range(300):
        journal.path.write_bytes(whole)
        damage(journal.path, rng)
        events, _ = journal.read()

        assert events == written[: len(events)]
        assert (journal.deliver(result) is not None) == (events == written)


@pytest.mark.parametrize("seed", range(6))
def test_damage_to_any_files_of_unstored_trials_changes_no_result(
    tmp_path, calm, interrupted, seed
):
    study, rng = shutil.copytree(interrupted, tmp_path / "study"), random.Random(seed)
    files = sorted(path for path in study.glob("*/**/*.*") if path.stat().st_size)
    assert {path.suffix for path in files} == {".jsonl", ".npz", ".safetensors", ".pt"}
    for path in rng.sample(files, 3):
        damage(path, rng)

    assert_same_study(run_spec(tmp_path, SPEC), calm)


@pytest.mark.parametrize("seed", range(8))
def test_a_damaged_database_is_named_and_its_spare_copy_has_every_trial(tmp_path, calm, seed):
    study = shutil.copytree(calm, tmp_path / "study")
    damage(study / "results.duckdb", random.Random(seed))

    message = None
    try:
        run_spec(tmp_path, SPEC)
    except UserError as error:
        message = str(error)
    if message:
        assert "is damaged or cut short" in message
        assert f"cp {study}/results.spare.duckdb {study}/results.duckdb" in message
        shutil.copyfile(study / "results.spare.duckdb", study / "results.duckdb")

    assert_same_study(study, calm)


def test_a_lost_database_is_not_begun_again_over_its_spare_copy(tmp_path, calm):
    (shutil.copytree(calm, tmp_path / "study") / "results.duckdb").unlink()

    with pytest.raises(UserError, match=r"has lost its results\.duckdb"):
        run_spec(tmp_path, SPEC)


def test_no_result_is_missing_where_the_driver_cannot_see_the_workers_files(tmp_path, calm):
    class Distant(InlinePool):
        def submit(self, function, job):
            future = Future()
            future.set_result(function(job))
            for name in ("journal.jsonl", "predictions.npz"):
                (job.folder / name).unlink()
            return future

    assert_same_study(run_spec(tmp_path, SPEC, pool=Distant()), calm)


def test_a_users_own_files_in_the_studys_folder_stay(tmp_path):
    names = ["stages/one/notes.txt", "stages/plan.md", "trials/1/.hidden", "results.draft.md"]
    for name in names:
        (tmp_path / "study" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "study" / name).write_text("mine")

    study = run_spec(tmp_path, SPEC, "search.trials=1")

    assert [(study / name).read_text() for name in names] == ["mine"] * 4
    assert len(list(study.glob("stages/*"))) == 2


def test_a_trial_that_failed_late_resumes_when_it_is_retried(tmp_path, monkeypatch):
    ran = interrupt_after(monkeypatch, 9, ConnectionError("a passing fault"))
    study = run_spec(tmp_path, SPEC, "search.trials=1", may_fail=True)
    assert query(study, "FROM trials").status.tolist() == ["failed"]

    run_spec(tmp_path, SPEC, "search.trials=1")

    assert ran == list(range(12))


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupted_merge_leaves_nothing(tmp_path, calm, monkeypatch, number):
    monkeypatch.setattr(shutil, "copytree", lambda *_, **__: os.kill(os.getpid(), number))
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)

    with pytest.raises(KeyboardInterrupt):
        merge([calm], tmp_path / "new/merged")

    signal.signal(signal.SIGINT, handler)
    assert not list(tmp_path.iterdir())


def test_a_folder_with_an_odd_name_works_or_is_refused_before_training(tmp_path):
    with pytest.raises(UserError, match=r'as that has a "\?"'):
        run_spec(tmp_path / "why?", SPEC)

    study = run_spec(tmp_path / 'it\'s [a*] 100% "é"\n#', SPEC, "search.trials=1")

    assert not (tmp_path / "why?/study").exists()
    assert merge([study], study.with_name("m'[*]")) == 1
