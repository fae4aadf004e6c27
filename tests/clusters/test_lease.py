import signal
import subprocess
import sys

import pytest

from oodbench.cluster import lease

HOLDER = """
import sys, time, pathlib
from oodbench.cluster import lease
lease.BEAT_SECONDS, lease.PATIENCE_SECONDS = 0.02, 1.0
with lease.leased(pathlib.Path(sys.argv[1], "lock")):
    print(flush=True)
    time.sleep(float(sys.argv[2]))
    pathlib.Path(sys.argv[1], "finished").touch()
"""


@pytest.fixture
def holder(tmp_path, monkeypatch):
    """Start another process that holds the lock for some seconds."""
    monkeypatch.setattr(lease, "BEAT_SECONDS", 0.05)
    monkeypatch.setattr(lease, "PATIENCE_SECONDS", 1.0)
    started = []

    def start(seconds):
        command = [sys.executable, "-c", HOLDER, tmp_path, str(seconds)]
        started.append(subprocess.Popen(command, stdout=subprocess.PIPE))
        started[0].stdout.readline()
        return started[0]

    yield start
    started[0].kill()
    started[0].communicate()


def test_a_holder_that_lives_is_awaited_however_long_it_takes(holder, tmp_path):
    other = holder(2)

    with lease.leased(tmp_path / "lock"):
        assert (tmp_path / "finished").exists()
    assert other.wait(30) == 0


def test_a_suspended_holder_loses_the_lock_and_ends_when_it_wakes(holder, tmp_path):
    other = holder(60)
    other.send_signal(signal.SIGSTOP)

    with lease.leased(tmp_path / "lock"):
        other.send_signal(signal.SIGCONT)
        assert other.wait(30) == 1


def test_a_holder_that_wakes_after_the_work_is_done_ends_too(holder, tmp_path):
    other = holder(60)
    other.send_signal(signal.SIGSTOP)
    with lease.leased(tmp_path / "lock"):
        pass

    other.send_signal(signal.SIGCONT)

    assert other.wait(30) == 1
