import os
import socket
import time
from contextlib import suppress
from unittest import mock

import psutil
import pytest
from distributed import Client, Security
from harness import wait_until

from oodbench.cluster.dask_pool import private_cluster
from oodbench.cluster.local import default_workers, local_pool, worker_environments
from oodbench.cluster.pool import Demand, DeviceFaultError
from oodbench.util.errors import UserError


@pytest.mark.parametrize(
    ("visible", "gpus", "expected"),
    [
        (None, 2, ["0", "1", "0"]),
        ("2,3", 2, ["2", "3", "2"]),
        ("GPU-8932f937, GPU-d72c4106", 2, ["GPU-8932f937", "GPU-d72c4106", "GPU-8932f937"]),
        ("1,-1,0", 1, ["1", "1", "1"]),
        ("", 0, ["", "", ""]),
    ],
)
def test_workers_stay_inside_the_visible_devices(visible, gpus, expected):
    environ = {} if visible is None else {"CUDA_VISIBLE_DEVICES": visible}

    found = worker_environments(3, gpus, environ)

    assert [env["CUDA_VISIBLE_DEVICES"] for env in found] == expected


def test_omp_num_threads_fixes_the_threads_per_trial():
    found = worker_environments(2, 0, {"OMP_NUM_THREADS": "7"})

    assert [env["OMP_NUM_THREADS"] for env in found] == ["7", "7"]


def listening():
    processes = [psutil.Process(), *psutil.Process().children(recursive=True)]
    return {c.laddr for p in processes for c in p.net_connections() if c.status == "LISTEN"}


@mock.patch.dict(os.environ)  # Dask's nannies write to it
def test_every_open_port_is_on_loopback_and_wants_this_runs_key():
    before = listening()
    with local_pool(1, 0) as pool:
        ports = listening() - before

        assert pool.submit(abs, -3).result(60) == 3
        assert len(ports) == 3  # scheduler, nanny and worker
        for host, port in ports:
            assert host == "127.0.0.1"
            with socket.create_connection((host, port), 30) as plain:
                plain.sendall(b"GET /health HTTP/1.0\r\n\r\n")
                with suppress(ConnectionError):
                    assert not plain.recv(100).startswith(b"HTTP")
        scheduler = pool._client.scheduler.address
        stranger = Security.temporary()
        stranger.tls_ca_file = pool._client.security.tls_ca_file  # it trusts the server
        with pytest.raises((OSError, RuntimeError)):
            Client(scheduler, security=stranger, timeout=1, set_as_default=False)
    assert listening() == before


def test_small_trials_share_a_gpu_as_far_as_cores_allow(monkeypatch):
    monkeypatch.setattr("oodbench.cluster.local.CPU_COUNT", 12)
    monkeypatch.setattr("oodbench.cluster.local.MEMORY_LIMIT", 2**40)

    assert [default_workers(gpus, Demand(99, small=True)) for gpus in (0, 1, 4, 16)] == [
        12,
        4,
        12,
        16,
    ]
    assert default_workers(2, Demand(99, small=False)) == 2
    assert default_workers(2, Demand(3, small=True)) == 3


@mock.patch.dict(os.environ, {"CUDA_VISIBLE_DEVICES": "4,7"})
def test_every_worker_of_a_faulty_gpu_is_set_aside_and_the_others_go_on(tmp_path):
    def work(_):
        time.sleep(0.2)
        if (gpu := os.environ["CUDA_VISIBLE_DEVICES"]) == "4" and not marker.exists():
            marker.touch()  # it fails only once
            raise DeviceFaultError("GPU 4 failed")
        return gpu

    marker = tmp_path / "failed"
    with local_pool(3, 2) as pool:
        wait_until(lambda: any(f.exception(60) for f in [pool.submit(work, i) for i in range(3)]))

        assert {pool.submit(work, i).result(60) for i in range(3)} == {"7"}
        assert pool.slots() == 1
        wait_until(lambda: sum(n.is_alive() for n in pool._client.cluster.workers.values()) == 1)


def test_a_port_that_is_taken_is_named():
    with socket.create_server(("127.0.0.1", 0)) as other:
        port = other.getsockname()[1]
        with (
            pytest.raises(UserError, match=f"port {port}: .*in use"),
            private_cluster("127.0.0.1", Security.temporary(), port=port),
        ):
            pass
