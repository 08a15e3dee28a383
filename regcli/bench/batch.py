"""Many small pairs, from files: one `regcli batch` against a command for each.

Every time is of whole processes.
"""

from __future__ import annotations

import importlib.util
import json
import shlex
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from regcli.bench.measure import Bench, Row, miss
from regcli.bench.timing import run_python
from regcli.core.arrays import Array
from regcli.core.cloud import Cloud
from regcli.core.errors import MachineError
from regcli.core.sim3 import Sim3, rotation_about
from regcli.io.clouds import write_cloud

PAIRS = 100
POINTS = 1_000
WORKERS = 2


class _Pair(NamedTuple):
    files: list[str]  # source and target
    truth: Sim3
    probes: Array  # source points at which the error is measured


def run(bench: Bench) -> tuple[int, list[Row]]:
    count = bench.points or POINTS
    with tempfile.TemporaryDirectory(prefix="regcli-") as folder:
        pairs = [_make_pair(Path(folder), seed, count) for seed in range(PAIRS)]
        listing = Path(folder, "pairs.txt")
        listing.write_text("".join(shlex.join(pair.files) + "\n" for pair in pairs))
        return count, _rows(bench, pairs, str(listing))


def _rows(bench: Bench, pairs: list[_Pair], listing: str) -> list[Row]:
    job = f"{PAIRS} pairs of PLY files, a tenth of the rows wrong"
    # A user would not force the GPU: small pairs do not repay its start.
    device = "auto" if bench.gpu else "cpu"

    def matrices(*arguments: str) -> list[Any]:
        printed = run_python(["-m", "regcli", *arguments, "-q", "--device", device])
        return [json.loads(line)["matrix"] for line in printed.splitlines()]

    def batch() -> list[Any]:
        return matrices("batch", listing)

    def batch_on_workers() -> list[Any]:
        return matrices("batch", listing, "--workers", str(WORKERS))

    def a_command_each() -> list[Any]:
        return [matrices("align", *pair.files, "--json")[0] for pair in pairs]

    def error(found: list[Any]) -> float:
        results = zip(pairs, found, strict=True)
        return max(miss(pair.truth, pair.probes, np.array(matrix)) for pair, matrix in results)

    reference = batch()

    def time_once(name: str, work: Callable[[], list[Any]]) -> Row:
        bench.tell(f"{job}: {name}")
        began = time.perf_counter()
        try:
            found = work()
        except MachineError as problem:
            return Row.not_run(job, name, problem)
        seconds = time.perf_counter() - began
        same = sum(matrix == expected for matrix, expected in zip(found, reference, strict=True))
        note = f"{same} of {PAIRS} matrices have the batch's bits"
        return Row(job, name, [seconds], error(found), note=note)

    ours = bench.time(job, "regcli batch", batch, error)
    ours.limit = bench.limits.process(with_gpu=False)
    name = f"regcli batch --workers {WORKERS}"
    if importlib.util.find_spec("distributed"):
        on_workers = time_once(name, batch_on_workers)
    else:
        on_workers = Row(job, name, note="not run: it needs regcli[cluster]")
    return [ours, on_workers, time_once("a command for each pair", a_command_each)]


def _make_pair(folder: Path, seed: int, count: int) -> _Pair:
    rng = np.random.default_rng(seed)
    scale = float(rng.uniform(0.5, 2))
    truth = Sim3(scale, rotation_about(rng.normal(size=3)), rng.normal(0, 5, 3))
    source = rng.uniform(-1, 1, (count, 3)) * (10, 6, 2)
    target = truth.apply(source + rng.normal(0, 0.005, source.shape))
    target[: count // 10] = rng.permutation(target)[: count // 10]
    files = [str(folder / f"{role}_{seed}.ply") for role in ("source", "target")]
    for file, points in zip(files, (source, target), strict=True):
        write_cloud(file, Cloud(points.astype(np.float32)))
    return _Pair(files, truth, source[:1000].copy())
