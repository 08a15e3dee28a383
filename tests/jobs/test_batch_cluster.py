"""Real Dask clusters on 127.0.0.1, each started by its test."""

import asyncio
import json
import operator
import os
import socket
import subprocess
import sys
import time
from contextlib import suppress
from functools import partial
from pathlib import Path

import numpy as np
import pytest

from helpers import COMMAND, cli, pair
from regcli.core.errors import InputError, MachineError
from regcli.jobs import cluster
from regcli.jobs.batch.answer import answer_from
from regcli.jobs.batch.lines import Line
from regcli.jobs.batch.run import run

distributed = pytest.importorskip("distributed", reason="needs regcli[cluster]")
dask = pytest.importorskip("dask", reason="comes with regcli[cluster]")
psutil = pytest.importorskip("psutil", reason="comes with regcli[cluster]")


def write_list(folder, count):
    for seed in range(count):
        for name, points in zip("st", pair(seed, wrong=0.2), strict=True):
            np.save(folder / f"{name}{seed}.npy", points)
    rows = [f"s{seed}.npy t{seed}.npy" for seed in range(count)]
    rows += [
        "gone.npy t0.npy",
        '{"source": "s0.npy", "target": "t0.npy", "aligned": "moved.npy"}',
        "moved.npy t0.npy",
    ]
    (folder / "list").write_text("\n".join(rows) + "\n")
    return rows


def alone(folder, monkeypatch):
    monkeypatch.chdir(folder)
    os.remove("moved.npy")
    reports = []
    run("list", {}, lambda report, _: reports.append(json.dumps(report)))
    return timeless(reports)


def timeless(texts):
    return [json.loads(text) | {"timings": None} for text in texts]


def reader_of(path, processes):
    for _ in range(3000):
        for process in processes:
            with suppress(OSError):
                links = Path(f"/proc/{process.pid}/fd").iterdir()
                if any(os.readlink(link) == str(path) for link in links):
                    return process
        time.sleep(0.01)
    pytest.fail("no worker has the file open")


@pytest.mark.skipif(sys.platform != "linux", reason="finds the busy worker through /proc")
def test_a_local_cluster_outlives_a_worker_and_gives_the_same_reports(tmp_path, monkeypatch):
    first, *rest = write_list(tmp_path, 12)
    gate = tmp_path / "s5.npy"
    gate.rename(tmp_path / "held.npy")
    os.mkfifo(gate)
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    command = [*COMMAND, "batch", "-", "--workers", "2", "-q"]
    with subprocess.Popen(command, cwd=tmp_path, text=True, **pipes) as batch:
        try:
            print(first, file=batch.stdin, flush=True)
            answered = batch.stdout.readline()  # before the next line is sent
            parent = psutil.Process(batch.pid)
            family = [parent, *parent.children(recursive=True)]
            connections = [each for process in family for each in process.net_connections()]
            ports = [each.laddr for each in connections if each.status == "LISTEN"]
            assert {port.ip for port in ports} == {"127.0.0.1"}
            print(*rest, sep="\n", file=batch.stdin, flush=True)
            with open(gate, "wb"):  # returns once a worker is inside line 6
                worker = reader_of(gate, family[1:])
                (tmp_path / "held.npy").replace(gate)
                worker.kill()
            printed, said = batch.communicate(timeout=100)
        finally:
            batch.kill()
    reports = timeless([answered, *printed.splitlines()])
    assert batch.returncode == 2
    assert said == "regcli: failed: line 13: gone.npy: no such file; check the path\n"
    assert reports == alone(tmp_path, monkeypatch)
    assert [report["status"] for report in reports].count("ok") == 14


@pytest.fixture
def running(tmp_path):
    quiet = {"dashboard": False, "dashboard_address": "127.0.0.1:0"}
    where = {
        "host": "127.0.0.1",
        "protocol": "tcp://",
        "scheduler_kwargs": quiet,
        "local_directory": str(tmp_path),
    }
    with distributed.LocalCluster(
        n_workers=1, threads_per_worker=2, processes=False, **where
    ) as started:
        yield started


def test_a_running_cluster_reads_from_the_commands_folder(running, tmp_path, monkeypatch):
    write_list(tmp_path, 3)
    done = cli("batch", "list", "--scheduler", running.scheduler_address, cwd=tmp_path)
    assert done.returncode == 2
    assert timeless(done.stdout.splitlines()) == alone(tmp_path, monkeypatch)


def test_items_and_errors_pass_unchanged_and_a_lost_cluster_is_told(running, monkeypatch):
    monkeypatch.setattr(cluster, "CONNECT_SECONDS", 1.0)  # also how long Dask tries to reconnect
    with cluster.pool(running.scheduler_address, None) as pool:
        items = [(len, "abc"), {"key": [1]}, None]  # Dask would run the first as a task
        assert list(pool.map(repr, items)) == [repr(item) for item in items]
        with pytest.raises(FileNotFoundError):
            list(pool.map(os.stat, [""]))
        monkeypatch.setattr(cluster, "PATIENCE_SECONDS", 0.0)
        running.scale(0)
        running.sync(running._correct_state)
        with pytest.raises(MachineError, match="no worker"):
            list(pool.map(abs, [1]))
        running.close()
        with pytest.raises(MachineError, match="connection was lost"):
            list(pool.map(abs, [1]))


def test_a_download_that_outlasts_a_poll_still_ends(running, monkeypatch):
    monkeypatch.setattr(cluster, "_POLL_SECONDS", 0.02)
    gather = running.scheduler.handlers["gather"]
    tries = []

    async def slowly(keys, serializers=None):
        tries.append(keys)
        await asyncio.sleep(0.2 if len(tries) < 20 else 0)
        return await gather(keys=keys, serializers=serializers)

    running.scheduler.handlers["gather"] = slowly
    with cluster.pool(running.scheduler_address, None) as pool:
        assert list(pool.map(abs, [-1])) == [1]
    assert len(tries) < 20


def test_an_item_that_kills_its_worker_is_lost_alone(monkeypatch):
    monkeypatch.setitem(cluster._LOCAL_SETTINGS, "distributed.scheduler.allowed-failures", 0)
    for name in cluster._SET_BY_NANNIES:
        monkeypatch.delenv(name, raising=False)
    # It sleeps first, so that the next item reaches its worker before that dies.
    killer = partial(exec, "import os, time; time.sleep(0.3); os._exit(9)")
    at_start = partial(eval, "__import__('psutil').Process().environ().get('OPENBLAS_NUM_THREADS')")
    with (
        dask.config.set({"distributed.deploy.lost-worker-timeout": "1ms"}),
        cluster.pool(None, 1, "cpu") as pool,
    ):
        items = [killer, at_start]
        found = list(pool.map(operator.call, items, lost=lambda item, why: (item, "died" in why)))
    assert found == [(killer, True), "1"]
    assert not {"OPENBLAS_NUM_THREADS", "PYTHONHASHSEED"} & set(os.environ)


def test_a_local_cluster_that_cannot_start_is_one_plain_error():
    with (
        dask.config.set({"distributed.scheduler.preload": ["regcli_has_no_such_module"]}),
        pytest.raises(MachineError, match=r"cannot start.*no_such_module"),
        cluster.pool(None, 1, "cpu"),
    ):
        pass


def test_no_scheduler_or_no_dask_is_one_plain_error(monkeypatch):
    monkeypatch.setattr(cluster, "CONNECT_SECONDS", 0.2)
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        address = f"tcp://127.0.0.1:{deaf.getsockname()[1]}"
        with pytest.raises(MachineError, match="cannot connect"), cluster.pool(address, None):
            pass
    monkeypatch.setitem(sys.modules, "distributed", None)
    with pytest.raises(InputError, match=r"regcli\[cluster\]"), cluster.pool(None, 1):
        pass


def test_a_worker_without_the_folder_does_not_read_its_own(tmp_path, monkeypatch):
    write_list(tmp_path, 1)
    monkeypatch.chdir(tmp_path)
    line = Line(1, "", {"source": "s0.npy", "target": "t0.npy"})
    report = answer_from(str(tmp_path / "unshared"), line)
    assert report["status"] == "failed" and "no folder" in report["reason"]


def test_workers_share_out_gpus_and_cores(monkeypatch):
    monkeypatch.setattr(cluster.driver, "get", lambda *_: 2)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "5, 3")
    shares = cluster.worker_environments(3, cluster._visible_gpus(), 16)
    assert [share["CUDA_VISIBLE_DEVICES"] for share in shares] == ["5", "3", "5"]
    assert [share["REGCLI_THREADS"] for share in shares] == ["5", "5", "5"]
    assert "CUDA_VISIBLE_DEVICES" not in cluster.worker_environments(1, [], 1)[0]
