"""Clouds without pairs on all the CPU's cores."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import numpy as np

from regcli.backends.paired.base import Data
from regcli.backends.threads import in_parallel, thread_count
from regcli.backends.unpaired import gauss_newton, warm_up
from regcli.backends.unpaired import poses as pose_rows
from regcli.backends.unpaired.base import (
    Compatibility,
    Grid,
    IcpSettings,
    Order,
    RangeImage,
    ScanBackend,
    Shape,
    Surface,
)
from regcli.core import procrustes
from regcli.core.arrays import Array, blocks, packed
from regcli.core.procrustes import Model
from regcli.core.sim3 import Sim3
from regcli_kernels import layout
from regcli_kernels.cpu import (
    correspondences,
    descriptors,
    free_space,
    grid,
    hypotheses,
    icp,
    normals,
    voxels,
)
from regcli_kernels.runtime import compiling

R = TypeVar("R")

_IDENTITY = pose_rows.of([Sim3()])[0]
_LIGHT_BLOCK = 1 << 17  # rows that one thread takes at a time, where a row is little work
_PART_BITS = 16  # the counters of 2^16 buckets, and their points, stay in a core's own cache
_PRODUCT_ROWS = 256  # descriptors in one matrix product


def _in_blocks(work: Callable[[slice], R], count: int, size: int) -> list[R]:
    """The blocks have a fixed size, so that sums have the same bits on any number of threads."""
    return in_parallel(work, blocks(count, size))


class NumbaScans(ScanBackend):
    name = "numba"
    _first_slots = 1 << 19

    def side_by_side(
        self, first: Callable[[], Surface], second: Callable[[], Surface]
    ) -> tuple[Surface, Surface]:
        """Downsampling uses only one core, so a second thread helps.

        That thread is not one of the pool's, because both calls go on to wait for the pool.
        """
        if thread_count() == 1:
            return first(), second()
        with ThreadPoolExecutor(1) as executor:
            future = executor.submit(second)
            return first(), future.result()

    def take(self, data: Data, rows: Array) -> Array:
        assert isinstance(data, np.ndarray)
        return data[rows]

    def put(self, host: Array) -> Array:
        return np.array(host, np.float32, order="C")

    def host(self, array: Array) -> Array:
        return array

    def load(self, data: Data, origin: Array, unit: float) -> tuple[Array, Callable[[], Array]]:
        assert isinstance(data, np.ndarray)
        out = np.empty(data.shape, np.float32)

        def normalise(rows: slice) -> Array:
            points = np.asarray(packed(data[rows]), np.float64)  # so that one compiled form serves
            counts = np.empty(2, np.int64)
            voxels.normalise(points, origin, 1 / unit, out[rows], counts)
            return counts

        # This is a job's first loop. If it has to be compiled, so will the later ones.
        with compiling.on_compile(lambda _: warm_up.begin()):
            left_out = _in_blocks(normalise, len(data), 1 << 15)
        return out, lambda: np.sum(left_out, axis=0)

    def occupancy(self, points: Array, stride: int, voxel: float) -> Array:
        sample = np.empty((len(points) // stride, 3), np.float32)
        voxels.pick(points, stride, sample)

        def count(octave: int) -> int:
            marks = np.zeros(layout.OCTAVE_SLOTS, bool)
            voxels.occupy(sample, np.float32(1 / voxel / (1 << octave)), marks)
            return int(np.count_nonzero(marks))

        return np.array(in_parallel(count, range(layout.OCTAVES)), np.int32)

    def _voxel_downsample(self, points: Array, voxel: float, slots: int) -> Array | None:
        table = np.zeros((slots, 2), np.int64)
        sums = np.zeros((slots // 2, 4))
        out = np.empty((slots // 2, 3), np.float32)
        found = np.empty(1, np.int64)
        voxels.downsample(points, 1 / voxel, table, sums, voxels.scratch(), out, found)
        return out[: found[0]].copy() if found[0] >= 0 else None

    def grid(self, points: Array, cell: float, stable: bool = True) -> Grid:
        shape = Shape.of(len(points), cell)
        order, starts = _sort_by_bucket(_buckets(points, _IDENTITY, shape), 2 * shape.rows)
        ordered = np.empty((len(order), 3), np.float32)

        def gather(rows: slice) -> None:
            grid.gather(points, order[rows], ordered[rows])

        _in_blocks(gather, len(order), _LIGHT_BLOCK)
        return Grid(ordered, starts, shape)

    def neighbours(self, cloud: Grid, radius: float) -> Array:
        out = np.empty((len(cloud.points), layout.NEIGHBOURS), np.int32)

        def search(rows: slice) -> None:
            grid.neighbours(cloud.points[rows], radius, cloud, grid.scratch(), out[rows])

        _in_blocks(search, len(out), 4096)
        return out

    def normals(self, cloud: Grid, neighbours: Array) -> tuple[Array, Array]:
        out = np.empty_like(cloud.points)
        on_surface = np.empty(len(out), np.float32)

        def fit(rows: slice) -> None:
            normals.fit(cloud.points, neighbours[rows], out[rows], on_surface[rows])

        _in_blocks(fit, len(out), 2048)
        return out, on_surface

    def describe(self, surface: Surface) -> tuple[Array, Array]:
        out = np.empty((len(surface), layout.DESCRIPTOR), np.float32)
        nonplanarity = np.empty(len(surface), np.float32)
        radius = layout.GRID_REACH * layout.CELL_VOXELS * surface.voxel

        def describe(rows: slice) -> None:
            descriptors.describe(
                surface.grid.points[rows],
                surface.normals[rows],
                radius,
                surface.normals,
                surface.grid,
                descriptors.scratch(),
                out[rows],
                nonplanarity[rows],
            )

        _in_blocks(describe, len(out), 512)
        return out, nonplanarity

    def correspondences(self, source: Surface, target: Surface, *orders: Order) -> list[Array]:
        if len(source) >= len(target):
            forward, backward = _most_similar(source.descriptors, target.descriptors)
        else:
            backward, forward = _most_similar(target.descriptors, source.descriptors)
        i = np.concatenate([np.arange(len(source)), backward])
        j = np.concatenate([forward, np.arange(len(target))])
        n, m = source.normals[i], target.normals[j]
        by_query = np.hstack([source.grid.points[i], n, target.grid.points[j], m])
        has_normals = n.any(axis=1) & m.any(axis=1)
        by_query[~has_normals] = np.nan

        tables = []
        for first, size, step, offset in orders:
            queries = first + (np.arange(size) * step + offset) % size
            tables.append(self.put(by_query[queries].T))
        return tables

    def propose(
        self, table: Array, scales: Array, rule: Compatibility, model: Model
    ) -> tuple[Array, Array]:
        seeds = np.arange(len(scales)) % table.shape[1]
        scales = self.put(scales)

        def grow(part: slice) -> tuple[Array, Array]:
            sums = np.zeros((part.stop - part.start, layout.MOMENTS))
            scratch = hypotheses.scratch(table.shape[1], rule.most)
            hypotheses.grow(
                table, seeds[part], scales[part], rule.tolerance, rule.stretch, scratch, sums
            )
            poses = pose_rows.of_fits(procrustes.solve(sums, model))
            poses[sums[:, layout.WEIGHT] < 3] = np.nan
            _, counts = self._inliers(table, poses, 2 * rule.tolerance, mask_rows=1)
            return poses, counts

        poses, counts = zip(*_in_blocks(grow, len(scales), 256), strict=True)
        return np.concatenate(poses), np.concatenate(counts)

    def inliers(self, table: Array, poses: Array, radius: float) -> Array:
        masks, _ = self._inliers(table, poses, radius, mask_rows=len(poses))
        return masks != 0

    def _inliers(
        self, table: Array, poses: Array, radius: float, mask_rows: int
    ) -> tuple[Array, Array]:
        masks = np.zeros((mask_rows, table.shape[1]), np.int32)
        counts = np.empty(len(poses), np.int32)
        hypotheses.inliers(table, self.put(poses), radius, masks, counts)
        return masks, counts

    def contact(self, source: Surface, target: Surface, poses: Array, stride: int) -> Array:
        def score(pose: Array) -> Array:
            sums = np.zeros(layout.CONTACT)
            hypotheses.consistency(
                source.grid.points,
                source.normals,
                source.on_surface,
                stride,
                pose,
                target.normals,
                target.grid,
                target.voxel,
                sums,
            )
            return sums

        return np.array(in_parallel(score, poses))

    def render(self, points: Array, stride: int, sensor: Array) -> RangeImage:
        image = RangeImage(points, self.put(sensor), np.full(layout.CUBE_PIXELS, -1, np.int32))
        squares = np.full(layout.CUBE_PIXELS, np.inf, np.float32)
        free_space.render(points, stride, image.sensor, squares, image.pixels)
        return image

    def sight(
        self, surface: Surface, image: RangeImage, poses: Array, stride: int, voxel: float
    ) -> Array:
        counts = np.zeros((len(poses), layout.SIGHT), np.int32)
        moving = surface.grid.points, surface.normals, surface.on_surface
        for pose, own in zip(poses, counts, strict=True):
            free_space.sight(*moving, stride, pose, *image, voxel, own)
        return counts

    def begin(self, settings: IcpSettings, poses: Array) -> None:
        self._settings = settings
        self._poses = poses.copy()

    def step(self) -> None:
        running = self._poses[:, layout.POSE_STATUS] == layout.RUNNING
        poses = self._poses[running]
        sums = _icp_passes(self._settings, [(pose, self._settings.method) for pose in poses])
        self._poses[running] = gauss_newton.update(poses, sums, self._settings)

    def poses(self) -> Array:
        return self._poses.copy()

    def _sums(self, settings: IcpSettings, pose: Array, methods: Sequence[int]) -> Array:
        return _icp_passes(settings, [(pose, method) for method in methods])

    def distances(
        self, source: Array, target: Array, pose: Array, radii: list[float]
    ) -> tuple[Array, Array]:
        out = np.full(len(source), np.nan, np.float32)
        spreads = [
            _fill_distances(source, pose, self.grid(target, radius), radius, out)
            for radius in radii
        ]
        return out, np.sum(spreads, axis=0)


def _icp_passes(settings: IcpSettings, passes: list[tuple[Array, int]]) -> Array:
    """A row of `layout.ICP_SUMS` for each (pose, method)."""
    source, target = settings.source, settings.target
    parts = list(blocks(len(source), max(2048, len(source) // 64) * settings.stride))

    def accumulate(task: tuple[Array, int, slice]) -> Array:
        pose, method, rows = task
        sums = np.zeros(layout.ICP_SUMS)
        icp.accumulate(
            source.grid.points[rows],
            source.normals[rows],
            settings.stride,
            pose,
            target.normals,
            target.grid,
            settings.max_distance,
            method,
            settings.loss.code,
            settings.loss.delta_share,
            icp.scratch(),
            sums,
        )
        return sums

    tasks = [(pose, method, rows) for pose, method in passes for rows in parts]
    partials = in_parallel(accumulate, tasks)
    return np.reshape(partials, (len(passes), len(parts), layout.ICP_SUMS)).sum(axis=1)


def _fill_distances(source: Array, pose: Array, target: Grid, radius: float, out: Array) -> Array:
    """Search for the rows that are still NaN in `out`; return the `layout.SPREAD` of the finds."""
    buckets = _buckets(source, pose, target.shape)
    buckets[~np.isnan(out)] = -1
    # In bucket order, the queries read the grid from front to back.
    order, _ = _sort_by_bucket(buckets, 2 * target.shape.rows)

    def search(part: slice) -> Array:
        rows = order[part]
        queries = np.empty((len(rows), 3), np.float32)
        found = np.empty(len(rows), np.float32)
        sums = np.zeros(layout.SPREAD)
        grid.gather(source, rows, queries)
        grid.distances(queries, pose, radius, target, found, sums)
        out[rows] = found
        return sums

    return sum(_in_blocks(search, len(order), 8192), np.zeros(layout.SPREAD))


def _buckets(points: Array, pose: Array, shape: Shape) -> Array:
    """The bucket of each transformed point, or -1 if it is not finite."""
    out = np.empty(len(points), np.int32)

    def locate(rows: slice) -> None:
        grid.locate(points[rows], pose, shape, out[rows])

    _in_blocks(locate, len(out), _LIGHT_BLOCK)
    return out


def _counting_sort(keys: Array, shift: int, values: int) -> tuple[Array, Array]:
    """The rows in the order of `keys >> shift`, and where each of the `values` starts."""
    order = np.empty(len(keys), np.int32)
    starts = np.zeros(values + 2, np.int32)
    grid.sort(keys, shift, starts, order)
    return order[: starts[-1]], starts[:-1]


def _sort_by_bucket(buckets: Array, count: int) -> tuple[Array, Array]:
    """The rows that are in one of `count` buckets, in stable order; and where each bucket starts.

    One pass over a large table would miss the cache at every row, so the rows are first split into
    parts by the high bits, and each part is then sorted on its own.
    """
    if count <= 4 << _PART_BITS:
        return _counting_sort(buckets, 0, count)
    order, part_starts = _counting_sort(buckets, _PART_BITS, count >> _PART_BITS)
    starts = np.full(count + 1, len(order), np.int32)

    def sort_part(part: slice) -> None:
        index = part.start >> _PART_BITS
        first, end = part_starts[index : index + 2]
        rows = order[first:end]
        keys = buckets.take(rows) - part.start
        local_order, local_starts = _counting_sort(keys, 0, 1 << _PART_BITS)
        rows[:] = rows.take(local_order)
        starts[part] = local_starts[:-1] + first

    _in_blocks(sort_part, count, 1 << _PART_BITS)
    return order, starts


def _most_similar(many: Array, few: Array) -> tuple[Array, Array]:
    """For each row of `many`, the row of `few` with the greatest dot product; and the reverse.

    Among equals, the first wins. Threads share out the rows of `many`.
    """
    best_of_many = np.empty(len(many), np.int32)

    def compare(part: slice) -> tuple[Array, Array]:
        best_bits = np.full(len(few), -1, np.int32)
        best_rows = np.zeros(len(few), np.int32)
        products = np.empty((_PRODUCT_ROWS, len(few)), np.float32)
        for first in range(part.start, part.stop, _PRODUCT_ROWS):
            block = many[first : min(first + _PRODUCT_ROWS, part.stop)]
            bits = np.matmul(block, few.T, out=products[: len(block)]).view(np.int32)
            correspondences.keep_best(bits, first, best_of_many[first:], best_bits, best_rows)
        return best_bits, best_rows

    products_per_thread = math.ceil(len(many) / (_PRODUCT_ROWS * thread_count()))
    results = _in_blocks(compare, len(many), _PRODUCT_ROWS * products_per_thread)
    bits_by_part, rows_by_part = zip(*results, strict=True)
    best_part = np.argmax(bits_by_part, axis=0)
    return best_of_many, np.array(rows_by_part)[best_part, np.arange(len(few))]
