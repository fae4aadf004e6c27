import json
import os
import subprocess
import sys
from contextlib import ExitStack

import pytest
from distributed import Security
from harness import assert_same_results, oodbench, run_spec, wait_until, with_toys

from oodbench.cluster.dask_pool import PRELOAD
from oodbench.cluster.description import read_cluster
from oodbench.util.errors import UserError

SPEC = with_toys("""
search = { trials = 6, initial = 3, parallel = 2 }
datasets = [{ name = "blobs" }]
""")


def write_key(folder, name):
    security = Security.temporary()
    (folder / f"{name}.crt").write_text(security.tls_client_cert)
    (folder / f"{name}.key").write_text(security.tls_client_key)


def test_a_study_runs_on_a_scheduler_that_refuses_a_stranger(tmp_path):
    write_key(tmp_path, "lab")
    write_key(tmp_path, "stranger")
    common = [
        "--host=127.0.0.1",
        "--no-dashboard",
        "--dashboard-address=127.0.0.1:0",
        f"--preload={PRELOAD}",
        "--protocol=tls",
        "--scheduler-file=address.json",
        "--tls-ca-file=lab.crt",
        "--tls-cert=lab.crt",
        "--tls-key=lab.key",
    ]
    worker = ["worker", "--nthreads=1", "--no-nanny"]
    with ExitStack() as running:
        for role in (["scheduler", "--port=0"], worker, worker):
            process = subprocess.Popen(
                [sys.executable, "-m", "dask", *role, *common],
                cwd=tmp_path,
                stderr=subprocess.DEVNULL,
            )
            running.enter_context(process)
            running.callback(process.kill)
        file = tmp_path / "address.json"
        address = json.loads(wait_until(lambda: file.exists() and file.read_text()))["address"]
        expected = run_spec(tmp_path, SPEC)

        def run_as(name):
            cluster = tmp_path / f"{name}.toml"
            cluster.write_text(
                f'[scheduler]\naddress = "{address}"\nca_file = "lab.crt"\n'
                f'cert = "{name}.crt"\nkey = "{name}.key"'
            )
            environ = (
                os.environ | {"DASK_DISTRIBUTED__COMM__TIMEOUTS__CONNECT": "3s"}
                if name == "stranger"
                else None
            )
            return oodbench(
                "run",
                tmp_path / "spec.toml",
                "--out",
                tmp_path / name,
                "--cluster",
                cluster,
                env=environ,
            )

        accepted, refused = run_as("lab"), run_as("stranger")

    assert accepted.returncode == 0, accepted.stderr
    assert_same_results(tmp_path / "lab", expected)
    assert refused.returncode == 1
    assert "refused the certificate" in refused.stderr
    assert "Traceback" not in refused.stderr


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "either a .slurm. table or a .scheduler. table"),
        (
            "[slurm]\nwall_time = '1:00'",
            'slurm.wall_time is not a valid key. Did you mean "walltime"',
        ),
        ("[slurm]\npartition = 'gpu; true'", "slurm.partition cannot be"),
        ("[scheduler]\naddress = 'tcp://127.0.0.1:1'", "must begin with tls://"),
        ("[scheduler]\naddress = 'tls://127.0.0.1:1'", "needs ca_file, cert and key"),
    ],
)
def test_a_mistake_in_a_cluster_file_is_named(tmp_path, text, message):
    (tmp_path / "cluster.toml").write_text(text)

    with pytest.raises(UserError, match=f"cluster.toml: .*{message}"):
        read_cluster(tmp_path / "cluster.toml")
