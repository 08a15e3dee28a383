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
from regcli.bench import align_peers
from regcli.bench.align_peers import DELTA, REFITS
from regcli.bench.measure import Bench, Row, miss
from regcli.bench.timing import run_python
from regcli.core.arrays import Array
from regcli.core.losses import LOSSES
from regcli.core.procrustes import Model
from regcli.core.sim3 import Sim3, rotation_about
from regcli.registration.paired.irls import irls

POINTS = 7_500_000
FEW_POINTS = 100_000
TRUTH = Sim3(1.2, rotation_about([0.2, -0.1, 0.5]), np.array([1.0, 2.0, 0.5]))
DA3_SETTINGS = {
    "pairing": "rows",
    "init": "lsq",
    "loss": "huber",
    "delta": DELTA,
    "max_iters": REFITS,
    "tol": 0,
}

# Prints the peak resident memory of a command, as Linux counts it for this process alone.
_PEAK_MEMORY = """
import atexit, re
atexit.register(lambda: print(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]))
from regcli.cli.main import main
main()
"""

Arrays = tuple[Array, Array, Array]  # source, target and weights
Error = Callable[[Array], float]  # of a 4x4 matrix


def make_pairs(count: int) -> Arrays:
    """A cloud of unit spread. The targets have noise of 0.01, but a tenth of them have 1."""
    rng = np.random.default_rng(0)
    source = rng.standard_normal((count, 3), np.float32)
    sigma = np.where(rng.random(count) < 0.1, 1.0, 0.01).astype(np.float32)[:, None]
    target = TRUTH.apply(source).astype(np.float32)
    target = target + sigma * rng.standard_normal((count, 3), np.float32)
    weights = rng.uniform(0.5, 1.5, count).astype(np.float32)
    return source, target, weights


def run(bench: Bench) -> tuple[int, list[Row]]:
    count = bench.points or POINTS
    arrays = make_pairs(count)
    error = functools.partial(miss, TRUTH, arrays[0][:1000])
    rows = list(_resident(bench, arrays, error, "solve, data in place"))
    if count > FEW_POINTS:
        job = f"solve, {FEW_POINTS:,} pairs in place"
        rows += _resident(bench, make_pairs(FEW_POINTS), error, job)
    rows += _from_numpy(bench, arrays, error)
    rows += _whole_process(bench, arrays, error)
    return count, rows


def _nbytes(arrays: Arrays) -> int:
    return sum(array.nbytes for array in arrays)


def _resident(bench: Bench, arrays: Arrays, error: Error, job: str) -> Iterator[Row]:
    """The solve alone, with the data already on the device."""
    backend = Device(bench.gpu, compiled=True).pairs(Pairs(*arrays))
    bytes_moved = (1 + REFITS) * _nbytes(arrays)

    def solve() -> State:
        return irls(backend, None, LOSSES["huber"], DELTA, Model(), REFITS, 0.0)

    row = bench.time(job, "regcli", solve, lambda state: error(state.transform.matrix))
    row.bytes_moved = bytes_moved
    yield row

    # Each of these prepares a peer's input, untimed, and returns the work to time.
    @functools.cache
    def tensors() -> list[Any]:
        torch = importlib.import_module("torch")
        return [torch.from_numpy(array).to(bench.device) for array in arrays]

    def drop_in() -> Callable[[], Array]:
        function = compat.robust_weighted_estimate_sim3_triton
        return functools.partial(align_peers.with_da3_signature, function, *tensors())

    def eager_torch() -> Callable[[], Array]:
        return functools.partial(align_peers.eager, importlib.import_module("torch"), *tensors())

    def eager_numpy() -> Callable[[], Array]:
        return functools.partial(align_peers.eager, np, *(array.astype(float) for array in arrays))

    def open3d() -> Callable[[], Array]:
        return align_peers.open3d_fit(*arrays[:2])

    if bench.gpu:
        row = bench.peer(job, "regcli drop-in, CUDA tensors", drop_in, error)
        yield row.within(bench.limits.memory(bytes_moved))
    yield bench.peer(job, "eager torch", eager_torch, error)
    if not bench.gpu:
        yield bench.peer(job, "plain NumPy, float64", eager_numpy, error)
    yield bench.peer(job, "Open3D, one plain fit", open3d, error)


def _from_numpy(bench: Bench, arrays: Arrays, error: Error) -> Iterator[Row]:
    """The Python entry points, with the upload."""
    job = "NumPy in, result out"
    source, target, weights = arrays

    def align(**settings: Any) -> Array:
        return api.align(source, target, weights=weights, device=bench.device, **settings).matrix

    def drop_in() -> Array:
        estimate = functools.partial(compat.estimate, device=bench.device)
        return align_peers.with_da3_signature(estimate, *arrays)

    entry_points: dict[str, Callable[[], Array]] = {
        "regcli drop-in": drop_in,
        "regcli align, DA3's settings": functools.partial(align, **DA3_SETTINGS),
        "regcli align, defaults": align,
    }
    for name, work in entry_points.items():
        if bench.gpu:
            bench.gpu.card.take_peak()  # resets the peak
        row = bench.time(job, name, work, error).within(bench.limits.arrival(_nbytes(arrays)))
        if bench.gpu:
            row.memory = bench.gpu.card.take_peak() - _nbytes(arrays)
        yield row

    against = bench.outside(align_peers.ENTRY_POINT)
    if against is None:
        return

    def outside() -> Callable[[], Array]:
        function = align_peers.load_outside(against)
        return functools.partial(align_peers.with_da3_signature, function, *arrays)

    row = bench.peer(job, os.path.basename(against), outside, error)
    if row.seconds:
        run_outside = outside()
        difference = np.abs(run_outside() - drop_in()).max()
        row.note = f"its matrix and the drop-in's differ by at most {difference:.1e}"
    yield row


def _whole_process(bench: Bench, arrays: Arrays, error: Error) -> Iterator[Row]:
    """The command, from starting Python to the printed matrix."""
    job = "whole process, files in"

    def printed_error(text: str) -> float:
        return error(np.array(text.split()[-16:], float).reshape(4, 4))

    with tempfile.TemporaryDirectory() as folder:
        files = [str(Path(folder, f"{name}.npy")) for name in ("source", "target", "weights")]
        for file, array in zip(files, arrays, strict=True):
            np.save(file, array)
        source, target, weights = files
        flags = [f"--{name.replace('_', '-')}={value}" for name, value in DA3_SETTINGS.items()]
        command = ["align", source, target, "--weights", weights, "--device", bench.device, *flags]

        ours = functools.partial(run_python, ["-m", "regcli", *command])
        row = bench.time(job, "regcli align, DA3's settings", ours, printed_error)
        row.limit = bench.limits.process()
        if not bench.gpu and os.path.exists("/proc/self/status"):
            peak_kib = int(run_python(["-c", _PEAK_MEMORY, *command]).split()[-1])
            row.memory = 1024 * peak_kib - _nbytes(arrays)
        yield row

        against = bench.outside(align_peers.ENTRY_POINT)
        if against is not None:
            theirs = functools.partial(run_python, ["-c", align_peers.PROGRAM, against, *files])
            yield bench.ready_peer(job, os.path.basename(against), theirs, printed_error)
