"""Nearest distances both ways between two samplings of one landscape, a tenth of one far off it."""

from __future__ import annotations

import functools
import time
import tracemalloc
from collections.abc import Callable, Iterator

import numpy as np

import regcli
from regcli.backends.device import Device
from regcli.backends.nearest.base import PointTree
from regcli.backends.threads import thread_count
from regcli.bench.measure import Bench, Row
from regcli.bench.scenes import terrain
from regcli.core.arrays import Array, blocks, lengths

POINTS = 10_000_000
SIDE = 100.0  # of the landscape
FAR = 1.0, 3.0  # how much a far point is raised or lowered: 60 point spacings or more at full size
_PROBES = 10  # the first points of each cloud, whose distances are also found by brute force

Pair = tuple[Array, Array]  # for the cloud and for the reference


def make_clouds(count: int) -> Pair:
    cloud, reference = (SIDE * terrain(count, seed, noise=1e-4) for seed in (1, 2))
    rng = np.random.default_rng(0)
    far = cloud[::10]
    far[:, 2] += rng.uniform(*FAR, len(far)) * rng.choice([-1, 1], len(far))
    return cloud.astype(np.float32), reference.astype(np.float32)


def run(bench: Bench) -> tuple[int, list[Row]]:
    """A tenth of the size comes first, to show how time and memory grow."""
    count = bench.points or POINTS
    return count, [*_rows(bench, count // 10), *_rows(bench, count)]


def _rows(bench: Bench, count: int) -> Iterator[Row]:
    job = f"{count:,} points against as many"
    clouds = make_clouds(count)
    device = Device(bench.gpu)
    limit = bench.limits.arrival(sum(cloud.nbytes for cloud in clouds))
    exact = _by_brute_force(*clouds), _by_brute_force(*clouds[::-1])

    def error(found: Pair) -> float:
        return max(np.abs(a[:_PROBES] / b - 1).max() for a, b in zip(found, exact, strict=True))

    def search() -> list[tuple[PointTree, Array]]:
        cloud, reference = map(device.tree, clouds)
        there, back = reference.nearest(cloud), cloud.nearest(reference)
        return [(cloud, there.distances.host), (reference, back.distances.host)]

    def search_error(found: list[tuple[PointTree, Array]]) -> float:
        there, back = (distances[_first_places(tree)] for tree, distances in found)
        return error((there, back))

    def whole() -> None:
        regcli.compare(*clouds, device=device.name)

    name = f"regcli, trees and searches on {device.name}"
    yield bench.time(job, name, search, search_error).within(limit)
    row = bench.time(job, "regcli.compare, with its figures", whole).within(limit)
    row.memory, processor_seconds = _cost(bench, whole)
    row.note = f"{processor_seconds:.3g} CPU seconds"
    yield row
    for name, prepare in {"SciPy's KDTree": _scipy, "Open3D": _open3d}.items():
        bench.tell(f"{job}: {name}")
        try:
            yield _once(job, name, functools.partial(prepare(), *clouds), error)
        except Exception as problem:
            yield Row.not_run(job, name, problem)


def _first_places(tree: PointTree) -> Array:
    """Where the probes are in the tree's order."""
    places = np.flatnonzero(tree.rows < _PROBES)
    return places[np.argsort(tree.rows[places])]


def _by_brute_force(queries: Array, points: Array) -> Array:
    nearest = np.full(_PROBES, np.inf)
    for rows in blocks(len(points)):
        block = points[rows].astype(np.float64)
        nearest = np.minimum(nearest, [lengths(block - each).min() for each in queries[:_PROBES]])
    return nearest


def _cost(bench: Bench, work: Callable[[], None]) -> tuple[int, float]:
    """The most bytes that it holds on the device, and its time summed over the CPU's threads."""
    began = time.process_time()
    if bench.gpu:
        bench.gpu.card.take_peak()  # resets the peak
        work()
        return bench.gpu.card.take_peak(), time.process_time() - began
    tracemalloc.start()
    try:
        work()
        return tracemalloc.get_traced_memory()[1], time.process_time() - began
    finally:
        tracemalloc.stop()


def _once(job: str, name: str, work: Callable[[], Pair], error: Callable[[Pair], float]) -> Row:
    """A peer takes minutes at full size and has nothing to compile, so it gets no warm-up."""
    began, processor_began = time.perf_counter(), time.process_time()
    found = work()
    seconds, processor_seconds = time.perf_counter() - began, time.process_time() - processor_began
    return Row(job, name, [seconds], error(found), note=f"{processor_seconds:.3g} CPU seconds")


def _scipy() -> Callable[[Array, Array], Pair]:
    from scipy.spatial import KDTree

    def one_way(queries: Array, points: Array) -> Array:
        # Its defaults are slower on this scene.
        tree = KDTree(points, leafsize=32, compact_nodes=False, balanced_tree=False)
        return tree.query(queries, workers=thread_count())[0]

    return lambda cloud, reference: (one_way(cloud, reference), one_way(reference, cloud))


def _open3d() -> Callable[[Array, Array], Pair]:
    import open3d

    def both_ways(*clouds: Array) -> Pair:
        vectors = (open3d.utility.Vector3dVector(each.astype(np.float64)) for each in clouds)
        cloud, reference = map(open3d.geometry.PointCloud, vectors)
        there = cloud.compute_point_cloud_distance(reference)
        return np.asarray(there), np.asarray(reference.compute_point_cloud_distance(cloud))

    return both_ways
