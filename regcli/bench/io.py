"""Reading clouds from the page cache. Each row ends with every coordinate having been read once."""

from __future__ import annotations

import functools
import tempfile
import tracemalloc
from collections.abc import Callable
from pathlib import Path

import numpy as np

from regcli.bench.measure import Bench, Row
from regcli.core.arrays import Array, blocks, packed
from regcli.core.cloud import Cloud
from regcli.io.clouds import read_cloud, write_cloud

POINTS = 7_500_000
# Job, file, encoding, share of the points, and whether they have colours.
_FILES = (
    ("binary PLY", "a.ply", None, 1.0, False),
    ("binary PLY with colours", "b.ply", None, 1.0, True),
    ("XYZ text", "c.xyz", None, 1 / 7.5, False),
    ("text PLY", "d.ply", "ascii", 1 / 7.5, False),
)


def run(bench: Bench) -> tuple[int, list[Row]]:
    count, rng = bench.points or POINTS, np.random.default_rng(0)
    points, colour = (
        (50 * rng.standard_normal((count, 3), np.float32)).round(4),
        rng.integers(256, size=count, dtype="u1"),
    )
    rows = []
    with tempfile.TemporaryDirectory() as folder:
        for job, name, encoding, share, coloured in _FILES:
            some, path = points[: round(count * share)], Path(folder, name)
            job, fields = (
                f"{job}, {len(some):,} points",
                dict.fromkeys(("red", "green", "blue")[: 3 * coloured], colour),
            )
            bench.tell(f"{job}: writing")
            write_cloud(path, Cloud(some, fields, single=True), encoding=encoding)
            error = functools.partial(_difference, some)
            limit = bench.limits.host_memory(path.stat().st_size)
            rows.append(
                bench.time(job, "regcli", functools.partial(_ours, path), error).within(limit)
            )
            rows[-1].bytes_moved, rows[-1].memory = (
                path.stat().st_size,
                _peak(functools.partial(_ours, path)),
            )
            rows.append(bench.ready_peer(job, "Open3D", functools.partial(_open3d, path), error))
            rows.append(bench.time(job, "limit: the file's bytes, copied", path.read_bytes))
            path.unlink()
    return count, rows


def _ours(path: Path) -> Array:
    """A memory map costs nothing until it is read, so it is read here."""
    points = read_cloud(path).points
    for rows in blocks(len(points)):
        packed(points[rows]).max()
    return points


def _open3d(path: Path) -> Array:
    import open3d as o3d

    return np.asarray(o3d.io.read_point_cloud(str(path)).points)


def _difference(expected: Array, found: Array) -> float:
    return float(np.abs(found[::97] - expected[::97]).max() / expected[::97].std())


def _peak(work: Callable[[], object]) -> int:
    tracemalloc.start()
    try:
        work()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
