"""Paired alignment: float32 pairs with weights, Sim3, Huber 0.1, one fit and five refits."""

from __future__ import annotations

import functools
import importlib
import os
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from regcli import api, compat
from regcli.backends.device import Device
from regcli.backends.paired.base import Pairs, State
from regcli.bench import align_peers as peers
from regcli.bench.measure import Bench, Row, miss
from regcli.bench.timing import run_python
from regcli.core.arrays import Array
from regcli.core.losses import LOSSES
from regcli.core.procrustes import Model
from regcli.core.sim3 import Sim3, rotation_about
from regcli.registration.paired.irls import irls

POINTS, FEW = 7_500_000, 100_000
TRUTH = Sim3(1.2, rotation_about([0.2, -0.1, 0.5]), np.array([1.0, 2.0, 0.5]))
DA3_SETTINGS = {
    "pairing": "rows",
    "init": "lsq",
    "loss": "huber",
    "delta": peers.DELTA,
    "max_iters": peers.REFITS,
    "tol": 0,
}

# Prints the peak resident memory of a command, as Linux counts it for this process alone.
_PEAK_MEMORY = """
import atexit, re
atexit.register(lambda: print(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]))
from regcli.cli.main import main
main()
"""

Arrays = tuple[Array, Array, Array]
Error = Callable[[Array], float]


def make_pairs(count: int) -> Arrays:
    """A cloud of unit spread with noise of 0.01, and a tenth of the targets thrown about a unit away."""
    rng = np.random.default_rng(0)
    source = rng.standard_normal((count, 3), np.float32)
    noise = np.where(rng.random(count) < 0.1, 1.0, 0.01).astype(np.float32)[:, None]
    target = TRUTH.apply(source).astype(np.float32) + noise * rng.standard_normal(
        (count, 3), np.float32
    )
    return source, target, rng.uniform(0.5, 1.5, count).astype(np.float32)


def run(bench: Bench) -> tuple[int, list[Row]]:
    arrays = make_pairs(bench.points or POINTS)
    error = functools.partial(miss, TRUTH, arrays[0][:1000])
    rows = list(_resident(bench, arrays, error, "solve, data in place"))
    if len(arrays[0]) > FEW:
        rows += _resident(bench, make_pairs(FEW), error, f"solve, {FEW:,} pairs in place")
    return len(arrays[0]), [
        *rows,
        *_from_numpy(bench, arrays, error),
        *_whole_process(bench, arrays, error),
    ]


def _resident(bench: Bench, arrays: Arrays, error: Error, job: str) -> Iterator[Row]:
    gpu = bench.gpu
    backend = Device(gpu, compiled=True).pairs(Pairs(*arrays))

    def solve() -> State:
        return irls(backend, None, LOSSES["huber"], peers.DELTA, Model(), peers.REFITS, 0.0)

    row = bench.time(job, "regcli", solve, lambda state: error(state.transform.matrix))
    row.bytes_moved = (1 + peers.REFITS) * sum(array.nbytes for array in arrays)
    yield row

    @functools.cache
    def tensors() -> list[Any]:
        return [
            importlib.import_module("torch").from_numpy(array).to(bench.device) for array in arrays
        ]

    def drop_in() -> Callable[[], Array]:
        return functools.partial(
            peers.with_da3_signature, compat.robust_weighted_estimate_sim3_triton, *tensors()
        )

    def eager_torch() -> Callable[[], Array]:
        return functools.partial(peers.eager, importlib.import_module("torch"), *tensors())

    if gpu:
        yield bench.peer(job, "regcli drop-in, CUDA tensors", drop_in, error).within(
            bench.limits.memory(row.bytes_moved)
        )
    yield bench.peer(job, "eager torch", eager_torch, error)
    if not gpu:
        yield bench.peer(
            job,
            "plain NumPy, float64",
            lambda: functools.partial(peers.eager, np, *(a.astype(float) for a in arrays)),
            error,
        )
    yield bench.peer(job, "Open3D, one plain fit", lambda: peers.open3d_fit(*arrays[:2]), error)


def _from_numpy(bench: Bench, arrays: Arrays, error: Error) -> Iterator[Row]:
    job, gpu = "NumPy in, result out", bench.gpu

    def align(**settings: Any) -> Callable[[], Array]:
        return lambda: (
            api.align(*arrays[:2], weights=arrays[2], device=bench.device, **settings).matrix
        )

    def drop_in() -> Array:
        return peers.with_da3_signature(
            functools.partial(compat.estimate, device=bench.device), *arrays
        )

    for name, work in (
        ("drop-in", drop_in),
        ("align, DA3's settings", align(**DA3_SETTINGS)),
        ("align, defaults", align()),
    ):
        if gpu:
            gpu.card.take_peak()
        row = bench.time(job, f"regcli {name}", work, error).within(
            bench.limits.arrival(sum(a.nbytes for a in arrays))
        )
        if gpu:
            row.memory = gpu.card.take_peak() - sum(array.nbytes for array in arrays)
        yield row
    if against := bench.outside(peers.ENTRY_POINT):

        def outside() -> Callable[[], Array]:
            return functools.partial(peers.with_da3_signature, peers.load_outside(against), *arrays)

        row = bench.peer(job, os.path.basename(against), outside, error)
        if row.seconds:
            row.note = f"its matrix and the drop-in's differ by at most {np.abs(outside()() - drop_in()).max():.1e}"
        yield row


def _whole_process(bench: Bench, arrays: Arrays, error: Error) -> Iterator[Row]:
    job = "whole process, files in"

    def printed_error(text: str) -> float:
        return error(np.array(text.split()[-16:], float).reshape(4, 4))

    with tempfile.TemporaryDirectory() as folder:
        files = [str(Path(folder, f"{name}.npy")) for name in ("source", "target", "weights")]
        for file, array in zip(files, arrays, strict=True):
            np.save(file, array)
        flags = [f"--{name.replace('_', '-')}={value}" for name, value in DA3_SETTINGS.items()]
        command = ["align", *files[:2], "--weights", files[2], "--device", bench.device, *flags]
        row = bench.time(
            job,
            "regcli align, DA3's settings",
            lambda: run_python(["-m", "regcli", *command]),
            printed_error,
        ).within(bench.limits.process())
        if not bench.gpu and os.path.exists("/proc/self/status"):
            row.memory = 1024 * int(run_python(["-c", _PEAK_MEMORY, *command]).split()[-1]) - sum(
                a.nbytes for a in arrays
            )
        yield row
        if against := bench.outside(peers.ENTRY_POINT):
            program = functools.partial(run_python, ["-c", peers.PROGRAM, against, *files])
            yield bench.ready_peer(job, os.path.basename(against), program, printed_error)
