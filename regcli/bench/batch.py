"""Many small pairs, from files: one `regcli batch` against a command for each. Every time is of whole processes."""

from __future__ import annotations

import importlib.util
import json
import shlex
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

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


def run(bench: Bench) -> tuple[int, list[Row]]:
    count = bench.points or POINTS
    job = f"{PAIRS} pairs of PLY files, a tenth of the rows wrong"
    flags = [
        "-q",
        "--device",
        "auto" if bench.gpu else "cpu",
    ]  # as a user would: small pairs do not repay a GPU
    with tempfile.TemporaryDirectory(prefix="regcli-") as folder:
        pairs = [_make_pair(Path(folder), seed, count) for seed in range(PAIRS)]
        listing = Path(folder, "pairs.txt")
        listing.write_text("".join(shlex.join(files) + "\n" for files, _, _ in pairs))

        def matrices(*arguments: str) -> list[Any]:
            printed = run_python(["-m", "regcli", *arguments, *flags])
            return [json.loads(line)["matrix"] for line in printed.splitlines()]

        def error(found: list[Any]) -> float:
            return max(
                miss(truth, probes, np.array(m))
                for (_, truth, probes), m in zip(pairs, found, strict=True)
            )

        def once(name: str, work: Callable[[], list[Any]]) -> Row:
            bench.tell(f"{job}: {name}")
            began = time.perf_counter()
            try:
                found = work()
            except MachineError as problem:
                return Row.not_run(job, name, problem)
            seconds = time.perf_counter() - began
            same = sum(a == b for a, b in zip(found, ours, strict=True))
            return Row(
                job,
                name,
                [seconds],
                error(found),
                note=f"{same} of {PAIRS} matrices have the batch's bits",
            )

        ours = matrices("batch", str(listing))
        rows = [
            bench.time(job, "regcli batch", lambda: matrices("batch", str(listing)), error).within(
                bench.limits.process(with_gpu=False)
            )
        ]
        name = f"regcli batch --workers {WORKERS}"
        if importlib.util.find_spec("distributed"):
            rows.append(
                once(name, lambda: matrices("batch", str(listing), "--workers", str(WORKERS)))
            )
        else:
            rows.append(Row(job, name, note="not run: it needs regcli[cluster]"))
        rows.append(
            once(
                "a command for each pair",
                lambda: [matrices("align", *f, "--json")[0] for f, _, _ in pairs],
            )
        )
    return count, rows


def _make_pair(folder: Path, seed: int, count: int) -> tuple[list[str], Sim3, Array]:
    rng = np.random.default_rng(seed)
    truth = Sim3(
        float(rng.uniform(0.5, 2)), rotation_about(rng.normal(size=3)), rng.normal(0, 5, 3)
    )
    source = rng.uniform(-1, 1, (count, 3)) * (10, 6, 2)
    target = truth.apply(source + rng.normal(0, 0.005, source.shape))
    target[: count // 10] = rng.permutation(target)[: count // 10]
    files = [str(folder / f"{role}_{seed}.ply") for role in ("source", "target")]
    for file, points in zip(files, (source, target), strict=True):
        write_cloud(file, Cloud(points.astype(np.float32)))
    return files, truth, source[:1000].copy()
