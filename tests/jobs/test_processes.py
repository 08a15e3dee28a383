"""Worker processes, and the GPU that they borrow."""

import functools
import os
import time

import numpy as np
import pytest

import regcli
from helpers import SAMPLES, pair
from regcli.backends import device as devices
from regcli.core.errors import MachineError
from regcli.jobs.processes import WorkerLostError, Workers
from regcli_kernels.runtime import remote
from regcli_kernels.runtime.driver import GpuError


def test_tasks_run_elsewhere_and_their_errors_come_back():
    with Workers(2) as workers:
        assert os.getpid() not in {workers.submit(os.getpid).result(60) for _ in range(4)}
        with pytest.raises(ValueError, match="invalid literal"):
            workers.submit(functools.partial(int, "x")).result(60)


def test_a_death_costs_its_own_task_and_the_last_one_all_the_rest():
    die = functools.partial(os._exit, 1)
    with Workers(2) as workers:
        assert isinstance(workers.submit(die).exception(60), WorkerLostError)
        survivor = workers.submit(os.getpid).result(60)
        for task in (die, os.getpid):
            assert isinstance(workers.submit(task).exception(60), WorkerLostError)
    with pytest.raises(ProcessLookupError):
        os.kill(survivor, 0)


def test_a_borrowed_device_gives_the_lenders_own_results(device, monkeypatch):
    monkeypatch.setattr(devices, "open_gpu", lambda _: device)
    jobs = [
        functools.partial(regcli.align, *pair(seed, count=300), max_iters=2, device="cuda")
        for seed in range(3)
    ]
    with Workers(2) as workers:
        results = [future.result(120) for future in [workers.submit(job) for job in jobs]]
    for job, result in zip(jobs, results, strict=True):
        assert result.backend == "triton"
        np.testing.assert_array_equal(result.matrix, job().matrix)


def test_workers_beyond_those_that_a_gpu_can_serve_stay_idle(device, monkeypatch):
    monkeypatch.setattr(devices, "open_gpu", lambda _: device)
    monkeypatch.setattr("regcli.jobs.processes._MOST_BORROWERS", 1)
    job = functools.partial(regcli.align, *pair(count=30), max_iters=1, device="cuda")
    with Workers(2) as workers:
        assert workers.submit(job).result(120).backend == "triton"
        nap = workers.submit(functools.partial(time.sleep, 0.5))
        workers.submit(os.getpid).result(60)
        assert nap.done()


@pytest.mark.gpu
def test_searches_on_streams_side_by_side_do_not_disturb_each_other():
    scans = SAMPLES / "scan_a.ply", SAMPLES / "scan_b.ply"
    jobs = [functools.partial(regcli.align, *scans, seed=k % 3, device="cuda") for k in range(40)]
    alone = [job().matrix for job in jobs[:3]]
    with Workers(4) as workers:
        for k, future in enumerate([workers.submit(job) for job in jobs]):
            np.testing.assert_array_equal(future.result(120).matrix, alone[k % 3])


def test_the_lenders_failure_is_the_borrowers(monkeypatch):
    def fail(_):
        raise GpuError("it is on fire")

    monkeypatch.setattr(devices, "open_gpu", fail)
    scans = SAMPLES / "scan_a.ply", SAMPLES / "scan_b.ply"
    with Workers(1) as workers:
        with pytest.raises(MachineError, match="on fire"):
            workers.submit(functools.partial(regcli.align, *scans, device="cuda")).result(60)
        result = workers.submit(functools.partial(regcli.align, *scans)).result(120)
    assert result.device == "cpu" and "on fire" in result.warnings[0]


def test_borrowed_blocks_never_overlap_and_are_reused(device, monkeypatch):
    monkeypatch.setattr(remote, "_SLAB_BYTES", 8192)
    lender = remote.Lender(device.with_own_stream())

    def ask(commands):
        reply = lender.begin(commands)
        while (answer := reply()) is None:
            pass
        return answer

    borrowed = remote.Borrowed(ask, "lent", 1)
    rng = np.random.default_rng(0)
    held, addresses = {}, set()
    for turn in range(300):
        host = rng.random(rng.integers(1, 2000))
        held[turn % 7] = host, borrowed.upload(host)
        addresses.add(held[turn % 7][1].address)
        found = borrowed.download_all([array for _, array in held.values()])
        assert all(map(np.array_equal, found, (host for host, _ in held.values())))
    assert len(addresses) < 50
    lender.close()
