"""Reading clouds from the page cache. Each row includes one pass over every coordinate."""

from __future__ import annotations

import functools
import tempfile
import tracemalloc
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np

from regcli.bench.measure import Bench, Row
from regcli.core.arrays import Array, blocks, packed
from regcli.core.cloud import Cloud
from regcli.io.clouds import read_cloud, write_cloud

POINTS = 7_500_000


class _File(NamedTuple):
    title: str
    name: str
    encoding: str | None = None
    share: float = 1.0  # of the points
    coloured: bool = False


_FILES = (
    _File("binary PLY", "a.ply"),
    _File("binary PLY with colours", "b.ply", coloured=True),
    _File("XYZ text", "c.xyz", share=1 / 7.5),
    _File("text PLY", "d.ply", encoding="ascii", share=1 / 7.5),
)


def run(bench: Bench) -> tuple[int, list[Row]]:
    count = bench.points or POINTS
    rng = np.random.default_rng(0)
    all_points = (50 * rng.standard_normal((count, 3), np.float32)).round(4)
    grey = rng.integers(256, size=count, dtype="u1")
    rows = []
    with tempfile.TemporaryDirectory() as folder:
        for file in _FILES:
            points = all_points[: round(count * file.share)]
            fields = {"red": grey, "green": grey, "blue": grey} if file.coloured else {}
            job = f"{file.title}, {len(points):,} points"
            path = Path(folder, file.name)
            bench.tell(f"{job}: writing")
            write_cloud(path, Cloud(points, fields, single=True), encoding=file.encoding)
            rows += _time_readers(bench, job, path, points)
            path.unlink()
    return count, rows


def _time_readers(bench: Bench, job: str, path: Path, points: Array) -> list[Row]:
    size = path.stat().st_size
    limit = bench.limits.host_memory(size)
    error = functools.partial(_difference, points)
    read = functools.partial(_ours, path)
    ours = bench.time(job, "regcli", read, error).within(limit)
    ours.bytes_moved = size
    ours.memory = _peak_memory(read)
    return [
        ours,
        bench.ready_peer(job, "Open3D", functools.partial(_open3d, path), error),
        bench.time(job, "limit: the file's bytes, copied", path.read_bytes),
    ]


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


def _peak_memory(work: Callable[[], object]) -> int:
    tracemalloc.start()
    try:
        work()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
