import errno
import os
import random
import shutil
import signal
import subprocess
import time
from pathlib import Path

import psutil
import pytest
from harness import (
    assert_same_results,
    command,
    oodbench,
    run_spec,
    wait_until,
    with_toys,
    write_spec,
)

from oodbench.cluster.pool import InlinePool
from oodbench.engine.trainer.stage import Stage
from oodbench.store import query
from oodbench.util.errors import UserError

SPEC = with_toys("""
save_every = 1e-9
search = { name = "none" }
datasets = [{ name = "blobs", model = "noisy", train = { schedule = "cosine" } }]
optimizers = [{ name = "adam" }]
algorithms = [{ name = "two-stage" }]
""")


def interrupt_after(monkeypatch, steps, error=KeyboardInterrupt):
    """Raise at the start of each step that follows `steps` others. Return those that ran."""
    ran, step = [], Stage.step
    left = steps

    def counting(self, batch):
        nonlocal left
        left = left - 1 if left else -1
        if left < 0:
            left = steps
            raise error
        ran.append(batch.step)
        step(self, batch)

    monkeypatch.setattr(Stage, "step", counting)
    return ran


@pytest.mark.parametrize(
    "variant",
    [
        "optimizers.0.name=adam",
        "optimizers.0.name=nesterov",
        "algorithms.0={name='irm', anneal=5}",
        "datasets.0.train={balance=false, average='ema', precision='fp16'}",
    ],
)
def test_a_trial_interrupted_again_and_again_ends_bit_for_bit_the_same(
    tmp_path, monkeypatch, variant
):
    calm = run_spec(tmp_path / "calm", SPEC, variant)
    ran, study = interrupt_after(monkeypatch, 5), None

    while study is None:
        try:
            study = run_spec(tmp_path / "rough", SPEC, variant)
        except KeyboardInterrupt:
            assert query(tmp_path / "rough/study", "FROM trials").status.tolist() == ["running"]

    assert ran in (list(range(12)), list(range(12)) * 2)
    assert_same_results(study, calm)
    assert [p.read_bytes() for p in study.glob("trials/*/w*")] == [
        p.read_bytes() for p in calm.glob("trials/*/w*")
    ]


def test_a_driver_stopped_between_storing_and_tidying_leaves_no_beaten_weights(
    tmp_path, monkeypatch
):
    search = ("algorithms=[{name='erm'}]", "search={name='random', trials=1}")
    first = set(run_spec(tmp_path, SPEC, *search).glob("trials/*/w*"))
    with monkeypatch.context() as patch:
        patch.setattr("oodbench.study.tidying.Tidier.stored", lambda *_: None)
        run_spec(tmp_path, SPEC, *search, "search.trials=6")

    [kept] = run_spec(tmp_path, SPEC, *search, "search.trials=6").glob("trials/*/*")

    assert kept not in first


def test_a_full_disk_stops_the_study_and_fails_no_trial(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        interrupt_after(patch, 15, OSError(errno.ENOSPC, os.strerror(errno.ENOSPC)))
        with pytest.raises(UserError, match="is full, so the study has stopped"):
            run_spec(tmp_path / "full", SPEC)

    assert query(tmp_path / "full/study", "FROM trials").status.tolist() == ["running"]
    assert_same_results(run_spec(tmp_path / "full", SPEC), run_spec(tmp_path / "calm", SPEC))


def test_a_failing_cell_stops_unheard_by_the_search_and_recovers_once_fixed(tmp_path, monkeypatch):
    told = []
    monkeypatch.setattr("oodbench.search.Tuner.tell", lambda _, v, c: told.append(v))
    (tmp_path / "bug").touch()
    changes = (
        "search={trials=5, parallel=1}",
        "algorithms=[{name='faulty', while_exists='bug'}, {name='erm'}]",
    )

    study = run_spec(tmp_path, SPEC, *changes, may_fail=True)

    counts = query(
        study, "SELECT algorithm, status, count(*) FROM trials GROUP BY ALL ORDER BY ALL"
    )
    assert counts.values.tolist() == [["erm", "done", 5], ["faulty", "failed", 3]]
    assert len(told) == 4
    assert not any("algorithm.unused" in values for values in told)
    status = oodbench("status", "--study", study).stdout
    assert "Traceback" in status
    assert "ZeroDivisionError: a bug in the plugin" in status
    (tmp_path / "bug").unlink()
    assert query(run_spec(tmp_path, SPEC, *changes), "FROM trials").status.tolist() == ["done"] * 10


def test_a_dead_workers_trial_is_retried_a_bounded_number_of_times(tmp_path):
    (tmp_path / "once").touch()
    (tmp_path / "always").touch()
    algorithms = """algorithms=[
        {name="faulty", label="once", how="die-once", while_exists="once"},
        {name="faulty", label="always", how="die", while_exists="always"}]"""

    done = oodbench(
        "run",
        write_spec(tmp_path, SPEC),
        "--out",
        tmp_path / "study",
        "--workers",
        1,
        "--set",
        algorithms,
    )

    trials = query(tmp_path / "study", "FROM trials ORDER BY algorithm")
    assert done.returncode == 1
    assert "Traceback" not in done.stderr
    assert done.stderr.count("Retrying") == 1 + 2
    assert trials.status.tolist() == ["failed", "done"]
    assert "died 3 times" in trials.error[0]


def test_a_worker_that_cannot_read_the_data_is_let_go_and_fails_no_trial(tmp_path):
    changes = ["--set=datasets.0.name=patchy", "--set=search={name='random', trials=4}"]
    options = ["--out", tmp_path / "study", "--data", tmp_path, "--workers", 2, *changes]

    done = oodbench("run", write_spec(tmp_path, SPEC), *options)

    assert done.returncode == 0, done.stderr
    assert done.stderr.count("cannot read the data: no such mount") == 1
    assert query(tmp_path / "study", "FROM trials").status.tolist() == ["done"] * 4


def test_editing_a_plugin_file_changes_no_running_study(tmp_path):
    class Editing(InlinePool):
        def submit(self, function, job):
            (tmp_path / "mine.py").write_text("half a thought")
            return super().submit(function, job)

    shutil.copyfile(Path(__file__).parents[1] / "toys.py", tmp_path / "mine.py")

    study = run_spec(tmp_path, SPEC, "plugins=['mine.py']", "seeds=[0, 1]", pool=Editing())

    assert query(study, "FROM trials").status.tolist() == ["done"] * 2


def test_killing_the_driver_or_a_worker_at_random_moments_loses_and_doubles_nothing(tmp_path):
    kills = int(os.environ.get("OODBENCH_KILLS", 4))
    changes = [
        "save_every=0.05",
        f"search={{trials={max(12, kills)}, initial=3, parallel=2}}",
        "algorithms=[{name='two-stage'}, {name='erm'}, {name='irm'}]",
        "datasets.0.train={steps=300, eval_every=50}",
    ]
    calm = run_spec(tmp_path, SPEC, *changes)
    out, rng = tmp_path / "rough", random.Random(0)
    run = command(
        "run",
        tmp_path / "spec.toml",
        "--out",
        out,
        "--workers",
        2,
        *(f"--set={c}" for c in changes),
    )
    ways = [
        ("worker", signal.SIGKILL),
        ("driver", signal.SIGKILL),
        ("group", signal.SIGINT),
        ("driver", signal.SIGTERM),
    ]
    driver, log = None, (tmp_path / "log").open("w")

    for kill in range(kills):
        driver = driver or psutil.Popen(
            run, stderr=log, start_new_session=True, preexec_fn=hear_ctrl_c
        )
        before = saved(out)
        wait_until(lambda before=before: saved(out) - before)
        time.sleep(rng.uniform(0, 0.5))
        victim, number = ways[kill % len(ways)]
        assert driver.poll() is None, "the study ended before all the kills"
        workers = [worker for child in driver.children() for worker in child.children()]
        family = driver.children(recursive=True)
        if victim == "worker":
            rng.choice(workers).send_signal(number)
            continue
        (os.killpg if victim == "group" else os.kill)(driver.pid, number)
        assert driver.wait(120) == (-number if number == signal.SIGKILL else 130)
        wait_until(lambda family=family: not any(map(alive, family)))
        driver = None
    assert (driver or subprocess.Popen(run, stderr=log)).wait(900) == 0

    assert "Traceback" not in (tmp_path / "log").read_text()
    assert_same_results(out, calm)
    assert sorted(p.name for p in out.glob("*/*/*")) == ["weights.safetensors"] * 3


def hear_ctrl_c():
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # a shell's background jobs inherit it ignored


def alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def saved(study):
    """Return the stage files that exist now, while workers add and remove them."""
    return {
        (d, f) for d, _, files in os.walk(study / "stages") for f in files if f.startswith("res")
    }
