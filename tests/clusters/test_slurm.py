"""A real one-node SLURM, on loopback."""

import os
import shutil
import socket
import subprocess
import tempfile
from contextlib import ExitStack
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

from oodbench.cluster.description import Slurm
from oodbench.cluster.pool import DeviceFaultError
from oodbench.cluster.slurm import slurm_pool
from oodbench.util.errors import UserError

pytestmark = pytest.mark.skipif(
    not (shutil.which("slurmctld") and shutil.which("slurmd") and os.geteuid() == 0),
    reason="needs SLURM's daemons, and root to start them",
)

SPEC = with_toys("""
save_every = 0.2
search = { name = "none" }
datasets = [{ name = "blobs", model = "noisy", train = { steps = 6000, eval_every = 1000 } }]
""")
CLUSTER = '[slurm]\ncpus = 1\ngpus = 0\nmemory = "2G"\nwalltime = "10:00"\nhost = "127.0.0.1"\n'
CONFIG = """
ClusterName=test
SlurmctldHost=localhost(127.0.0.1)
SlurmctldPort={ports[0]}
SlurmdPort={ports[1]}
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
AuthInfo=socket={home}/munge.socket
StateSaveLocation={home}
SlurmdSpoolDir={home}
SlurmctldPidFile={home}/controller.pid
SlurmdPidFile={home}/node.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SelectType=select/cons_tres
SlurmdParameters=config_overrides
SchedulerParameters=batch_sched_delay=0
KillWait=5
NodeName=localhost NodeAddr=127.0.0.1 CPUs=2 RealMemory=8000
PartitionName=main Nodes=ALL Default=YES State=UP
"""


def output(*arguments):
    return subprocess.run(arguments, capture_output=True, text=True).stdout.split()


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


@pytest.fixture
def slurm(monkeypatch):
    with ExitStack() as running:
        home = Path(running.enter_context(tempfile.TemporaryDirectory()))

        def start(*arguments):
            with (home / "log").open("a") as log:
                process = running.enter_context(subprocess.Popen(arguments, stderr=log))
            running.callback(process.terminate)

        (home / "slurm.conf").write_text(CONFIG.format(home=home, ports=[free_port(), free_port()]))
        monkeypatch.setenv("SLURM_CONF", str(home / "slurm.conf"))
        home.chmod(0o755)
        (home / "key").touch(0o600)
        (home / "key").write_bytes(os.urandom(128))
        files = {
            "socket": "munge.socket",
            "key-file": "key",
            "pid-file": "pid",
            "seed-file": "seed",
        }
        start("munged", "--foreground", *(f"--{k}={home / v}" for k, v in files.items()))
        wait_until((home / "munge.socket").exists)
        start("slurmctld", "-D")
        start("slurmd", "-D", "-N", "localhost")
        wait_until(lambda: output("sinfo", "--noheader", "--format=%t") == ["idle"])
        yield
        subprocess.run(["scancel", "--partition=main"], check=True)
        wait_until(lambda: not output("squeue", "--noheader"))


def test_a_cancelled_job_is_replaced_and_its_trial_goes_on(slurm, tmp_path):
    expected = run_spec(tmp_path, SPEC)
    port = free_port()
    (tmp_path / "cluster.toml").write_text(f"{CLUSTER}port = {port}")
    out = tmp_path / "a $study's 100%j\ntouch injected #"
    run = command(
        "run", tmp_path / "spec.toml", "--out", out, "--cluster", tmp_path / "cluster.toml"
    )

    with subprocess.Popen(run, cwd=tmp_path) as driver:
        try:
            wait_until(lambda: list(out.glob("stages/*/*/resume.pt")) or driver.poll())
            [keys] = out.glob("slurm/keys-*")
            assert keys.stat().st_mode & 0o077 == 0
            assert port in [c.laddr.port for c in psutil.Process(driver.pid).net_connections()]
            subprocess.run(["scancel", *output("squeue", "--noheader", "--format=%i")], check=True)
            assert driver.wait(300) == 0
        finally:
            driver.terminate()

    assert sorted(path.suffix for path in out.glob("slurm/*")) == [".log", ".log"]
    assert not list(tmp_path.glob("injected*"))
    assert_same_results(out, expected)
    wait_until(lambda: not output("squeue", "--noheader"))


def test_a_job_that_slurm_refuses_gives_its_reason(slurm, tmp_path):
    (tmp_path / "cluster.toml").write_text(CLUSTER + 'partition = "absent"')

    done = oodbench(
        "run",
        write_spec(tmp_path, SPEC),
        "--out",
        tmp_path / "out",
        "--cluster",
        tmp_path / "cluster.toml",
    )

    assert done.returncode == 1
    assert "SLURM refused the job" in done.stderr
    assert "invalid partition" in done.stderr


def test_the_node_of_a_faulty_gpu_gets_no_further_job(slurm, tmp_path, monkeypatch):
    def fail(_):
        raise DeviceFaultError(os.environ["TORCHINDUCTOR_COMPILE_THREADS"])

    monkeypatch.setattr("oodbench.cluster.slurm._POLL_SECONDS", 0.2)
    monkeypatch.delenv("OMP_NUM_THREADS")
    described = Slurm(cpus=2, gpus=0, memory="2G", host="127.0.0.1")
    with slurm_pool(described, 1, tmp_path / "back\\slash 100%j") as pool:
        wait_until(pool.slots)
        with pytest.raises(DeviceFaultError, match=r"^2$"):
            pool.submit(fail, None).result(60)

        assert pool.expects_workers()
        with pytest.raises(UserError, match="leaves out the unfit localhost"):
            wait_until(pool.slots, 30)
    assert len(list(tmp_path.glob("*/slurm/*.log"))) == 1
