"""A study across two hosts: network namespaces, joined by a cable and to nothing else."""

import os
import shutil
import subprocess
import sys
from contextlib import ExitStack

import pytest
from distributed import Security
from harness import assert_same_results, command, run_spec, wait_until

from oodbench.cluster.dask_pool import PRELOAD

pytestmark = pytest.mark.skipif(
    not (shutil.which("ip") and os.geteuid() == 0), reason="needs iproute2, and root"
)

ADDRESSES = {"near": "192.0.2.1", "far": "192.0.2.2"}
SCHEDULER = f"tls://{ADDRESSES['near']}:8786"
CLUSTER = f'[scheduler]\naddress = "{SCHEDULER}"\nca_file = "crt"\ncert = "crt"\nkey = "key"'
DASK = [
    *("--protocol=tls", "--tls-ca-file=crt", "--tls-cert=crt", "--tls-key=key"),
    *("--no-dashboard", "--dashboard-address=127.0.0.1:0", f"--preload={PRELOAD}"),
]
SPEC = """
plugins = ["stalling.py"]
seeds = [0, 1]
save_every = 0.001
search = { name = "none" }
algorithms = [{ name = "stalling" }]

[[datasets]]
name = "colored-digits"
model = { name = "mlp", width = 8, dropout = 0.2 }
train = { steps = 60, eval_every = 20, precision = "fp32" }
"""
PLUGIN = '''
import os
import threading

from oodbench import hookimpl
from oodbench.api import Algorithm, Phase, Risk


class Stall(Risk):
    """Notes each step in a file for its host, and on the far one never gets past the 30th."""

    def forward(self, net, batch):
        if host := os.environ.get("TEST_HOST"):
            with open(f"{host}.steps", "a") as file:
                print(batch.step, file=file)
        if host == "far" and batch.step == 30:
            threading.Event().wait()
        return super().forward(net, batch)


class Stalling(Algorithm):
    def fit(self, run, data):
        return run.train("final", data, Phase(Stall(run.task)))


@hookimpl
def oodbench_algorithms():
    return {"stalling": f"{__name__}:Stalling"}
'''


def ip(words):
    subprocess.run(["ip", *words.split()], check=True)


class Hosts:
    def __init__(self, running, folder):
        self.running, self.folder = running, folder
        self.names = {host: f"oodbench-{os.getpid()}-{host}" for host in ADDRESSES}
        for name in self.names.values():
            if subprocess.run(["ip", "netns", "add", name]).returncode:
                pytest.skip("needs the right to make network namespaces")
            running.callback(ip, f"netns delete {name}")
        near, far = self.names.values()
        ip(f"-n {near} link add cable type veth peer name cable netns {far}")
        for host, name in self.names.items():
            ip(f"-n {name} address add {ADDRESSES[host]}/30 dev cable")
            ip(f"-n {name} link set cable up")
            ip(f"-n {name} link set lo up")

    def start(self, host, arguments):
        variables = {
            "TEST_HOST": host,
            "CUDA_VISIBLE_DEVICES": "",
            "DASK_DISTRIBUTED__COMM__TIMEOUTS__TCP": "11s",  # the least that Dask takes
        }
        with (self.folder / f"{host}.log").open("a") as log:
            process = subprocess.Popen(
                ["ip", "netns", "exec", self.names[host], *arguments],
                cwd=self.folder,
                env=os.environ | variables,
                stdout=log,
                stderr=log,
            )
        self.running.enter_context(process)
        self.running.callback(process.kill)
        return process

    def dask(self, host, *arguments):
        options = [f"--host={ADDRESSES[host]}", *DASK]
        return self.start(host, [sys.executable, "-m", "dask", *arguments, *options])

    def read(self, name):
        return (self.folder / name).read_text() if (self.folder / name).exists() else ""


def test_a_host_that_is_cut_off_in_mid_trial_changes_no_result(tmp_path):
    security = Security.temporary()
    files = {"crt": security.tls_client_cert, "key": security.tls_client_key}
    for name, text in (files | {"stalling.py": PLUGIN, "cluster.toml": CLUSTER}).items():
        (tmp_path / name).write_text(text)
    expected = run_spec(tmp_path, SPEC)

    with ExitStack() as running:
        hosts = Hosts(running, tmp_path)
        hosts.dask("near", "scheduler")
        worker = ["worker", SCHEDULER, "--nthreads=1", "--no-nanny", "--memory-limit=0"]
        _, far = (hosts.dask(host, *worker) for host in ADDRESSES)
        wait_until(lambda: all("Registered to" in hosts.read(f"{h}.log") for h in ADDRESSES))
        run = command("run", "spec.toml", "--out=out", "--cluster=cluster.toml")
        driver = hosts.start("near", run)
        wait_until(
            lambda: "30" in hosts.read("far.steps").split() or driver.poll() is not None, 600
        )

        ip(f"-n {hosts.names['far']} link set cable down")

        assert driver.wait(600) == 0, hosts.read("near.log")
        assert far.poll() is not None  # or it would still hold its trial

    assert_same_results(tmp_path / "out", expected)
    # The near host ran one trial whole, and of the other only what the far one had not saved.
    steps = hosts.read("near.steps").split()
    assert (steps.count("10"), steps.count("30"), steps.count("59")) == (1, 2, 2)
