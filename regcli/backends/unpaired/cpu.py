"""Clouds without pairs on all the CPU's cores."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from regcli.backends.distances import Distances, HostDistances
from regcli.backends.paired.base import Data
from regcli.backends.threads import in_parallel, thread_count
from regcli.backends.unpaired import poses as pose_rows
from regcli.backends.unpaired import warm_up
from regcli.backends.unpaired.base import (
    Compatibility,
    Grid,
    IcpSettings,
    Later,
    Order,
    RangeImage,
    ScanBackend,
    Shape,
    Surface,
)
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
from regcli_kernels.cpu.vec3 import empty_tile
from regcli_kernels.runtime import compiling
from regcli_kernels.runtime.cpu_lanes import WIDTH

_IDENTITY = pose_rows.of([Sim3()])[0]
_PART_BITS = 16  # the counters of 2^16 buckets, and their points, stay in a core's own cache
_NO_ROWS = np.empty((0, 3), np.float32)
_NO_WORDS = np.empty((0, 0), np.uint16)

# Rows to a task. They do not depend on the number of threads, and so no sum's bits do.
_LIGHT_ROWS = 4096  # where a row takes a few nanoseconds
_SEARCH_ROWS = grid.TILE
_DESCRIBED_ROWS = 64
_SEEDS = 32
_MOST_PARTS = 256  # of one pass, each with a row of sums
_MATCHING_TASKS = 64  # each has a result for every column


def _tasks(count: int, size: int) -> tuple[int, int]:
    """The first arguments of a parallel loop over `count` rows."""
    return -(-count // size), size


def _parts(surface: Surface, stride: int) -> tuple[int, int]:
    """How many tasks share one pass over every `stride`-th point, and the points of each."""
    count = -(-len(surface) // stride)
    return _tasks(max(count, 1), max(_SEARCH_ROWS, count // _MOST_PARTS))


def _searched(cloud: Grid) -> tuple[Any, ...]:
    """As the loops take a grid."""
    return cloud.columns, cloud.starts, tuple(cloud.shape)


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

    def later(self, array: Array) -> Later:
        return lambda: array

    def joined(self, clouds: Sequence[Array], poses: Array) -> Array:
        out = np.empty((sum(map(len, clouds)), 3), np.float32)
        rest = out
        for points, pose in zip(clouds, poses, strict=True):
            voxels.move(*_tasks(len(points), _LIGHT_ROWS), points, pose, rest)
            rest = rest[len(points) :]
        return out

    def load(self, data: Data, origin: Array, unit: float) -> tuple[Array, Later]:
        assert isinstance(data, np.ndarray)
        out = np.empty(data.shape, np.float32)
        left_out = np.zeros(2, np.int64)
        # This is a job's first loop. If it has to be compiled, so will the later ones.
        with compiling.on_compile(lambda _: warm_up.begin()):
            for rows in blocks(len(data), 1 << 19):  # some layouts have to be copied
                tasks, size = _tasks(rows.stop - rows.start, _LIGHT_ROWS)
                counts = np.empty((tasks, 2), np.int64)
                voxels.normalise(
                    tasks, size, packed(data[rows]), origin, 1 / unit, out[rows], counts
                )
                left_out += counts.sum(axis=0)
        return out, self.later(left_out)

    def occupancy(self, points: Array, stride: int, voxel: float) -> Later:
        marked = np.empty(layout.OCTAVES, np.int32)
        voxels.occupy(layout.OCTAVES, points, stride, 1 / voxel, marked)
        return self.later(marked)

    def _voxel_downsample(self, points: Array, voxel: float, slots: int) -> Array | None:
        table = np.zeros((slots, 2), np.int64)
        sums = np.empty((slots // 2, 4))
        out = np.empty((slots // 2, 3), np.float32)
        found = np.empty(2, np.int64)
        voxels.downsample(points, 1 / voxel, table, sums, out, found)
        return out[: found[0]].copy() if found[0] >= 0 else None

    def grid(self, points: Array, cell: float, stable: bool = True) -> Grid:
        return _grid(points, cell, with_rows=True)

    def search_grid(self, points: Array, cell: float) -> Grid:
        return _grid(points, cell, with_rows=False)

    def neighbours(self, cloud: Grid, radius: float) -> Array:
        out = np.empty((len(cloud.points), layout.NEIGHBOURS), np.int32)
        grid.neighbours(*_tasks(len(out), _SEARCH_ROWS // 2), radius, _searched(cloud), out)
        return out

    def normals(self, cloud: Grid, neighbours: Array) -> tuple[Array, Array]:
        out = np.empty_like(cloud.points)
        on_surface = np.empty(len(out), np.float32)
        tasks, _ = _tasks(len(out), normals.ROWS)
        normals.fit(tasks, cloud.points, neighbours, out, on_surface)
        return out, on_surface

    def describe(self, surface: Surface) -> tuple[Array, Array]:
        out = np.empty((len(surface), layout.DESCRIPTOR), np.float32)
        nonplanarity = np.empty(len(surface), np.float32)
        radius = layout.GRID_REACH * layout.CELL_VOXELS * surface.voxel
        arguments = radius, surface.normals, _searched(surface.grid), out, nonplanarity
        descriptors.describe(*_tasks(len(out), _DESCRIBED_ROWS), *arguments)
        return out, nonplanarity

    def correspondences(self, source: Surface, target: Surface, *orders: Order) -> list[Array]:
        if len(source) >= len(target):
            forward, backward = _most_similar(source.descriptors, target.descriptors)
        else:
            backward, forward = _most_similar(target.descriptors, source.descriptors)
        sources = source.grid.points, source.normals, forward
        targets = target.grid.points, target.normals, backward
        tables = [np.empty((layout.MATCH, order.size), np.float32) for order in orders]
        for order, table in zip(orders, tables, strict=True):
            tasks = _tasks(order.size, 2 * _SEARCH_ROWS)
            correspondences.table(*tasks, sources, targets, tuple(order), table)
        return tables

    def propose(
        self, table: Array, scales: Array, rule: Compatibility, model: Model
    ) -> tuple[Array, Array]:
        lists = np.empty((len(scales), rule.most + WIDTH), np.int32)
        counts = np.zeros(len(scales), np.int32)
        poses = np.empty((len(scales), layout.POSE))
        groups = table, self.put(scales), float(rule.tolerance), float(rule.stretch), lists, counts
        up = -1 if model.up is None else model.up
        allowed = float(model.scale_low), float(model.scale_high), model.umeyama, up
        hypotheses.list_neighbours(*_tasks(len(scales), _SEEDS), *groups)
        hypotheses.grow(*_tasks(len(scales), _SEEDS // 2), *groups, allowed, poses)
        return poses, self._inliers(table, poses, 2 * rule.tolerance, _SEEDS, _NO_WORDS)

    def inliers(self, table: Array, poses: Array, radius: float) -> Later:
        words = np.zeros((len(poses), -(-table.shape[1] // WIDTH)), "<u2")
        self._inliers(table, poses, radius, 2, words)
        masks = np.unpackbits(words.view(np.uint8), 1, table.shape[1], "little")
        return self.later(masks.view(bool))

    def _inliers(self, table: Array, poses: Array, radius: float, size: int, words: Array) -> Array:
        counts = np.zeros(len(poses), np.int32)
        tasks = _tasks(len(poses), size)
        hypotheses.inliers(*tasks, table, self.put(poses), float(radius), words, counts)
        return counts

    def contact(self, source: Surface, target: Surface, poses: Array, stride: int) -> Later:
        parts, size = _parts(source, stride)
        partials = np.empty((len(poses), parts, layout.CONTACT))
        moving = source.grid.points, source.normals, source.on_surface, stride, poses
        fixed = target.normals, _searched(target.grid), target.voxel
        hypotheses.consistency(len(poses) * parts, size, *moving, *fixed, partials)
        return self.later(partials.sum(axis=1))

    def render(self, points: Array, stride: int, sensor: Array) -> RangeImage:
        image = RangeImage(points, self.put(sensor), np.full(layout.CUBE_PIXELS, -1, np.int32))
        squares = np.full(layout.CUBE_PIXELS, np.inf, np.float32)
        free_space.render(points, stride, image.sensor, squares, image.pixels)
        return image

    def sight(
        self, surface: Surface, image: RangeImage, poses: Array, stride: int, voxel: float
    ) -> Later:
        parts, size = _parts(surface, stride)
        counts = np.empty((len(poses), parts, layout.SIGHT), np.int32)
        moving = surface.grid.points, surface.normals, surface.on_surface, stride, poses
        free_space.sight(len(poses) * parts, size, *moving, *image, voxel, counts)
        return self.later(counts.sum(axis=1))

    def begin(self, settings: IcpSettings, poses: Array) -> None:
        model = settings.model
        self._poses = poses.copy()
        self._accumulate, partials = _icp_pass(
            settings, self._poses, [settings.method] * len(poses)
        )
        scales = float(model.scale_low), float(model.scale_high)
        widths = tuple(map(float, settings.widths))
        limits = pose_rows.free_bits(model), scales, widths, float(settings.tolerance)
        self._update = icp.update.bind(len(poses), partials, self._poses, *limits)

    def step(self) -> None:
        self._accumulate()
        self._update()

    def poses(self) -> Array:
        return self._poses.copy()

    def _sums(self, settings: IcpSettings, pose: Array, methods: Sequence[int]) -> Later:
        accumulate, partials = _icp_pass(settings, np.array([pose] * len(methods)), methods)
        accumulate()
        return self.later(partials.sum(axis=1))

    def distances(
        self,
        source: Array,
        target: Callable[[float], Grid],
        pose: Array,
        radii: list[float],
        unit: float = 1.0,
    ) -> tuple[Distances, Array]:
        out = np.full(len(source), np.nan, np.float32)
        spreads = [_fill_distances(source, pose, target(radius), radius, out) for radius in radii]
        return HostDistances(out, unit), np.sum(spreads, axis=0)


def _icp_pass(
    settings: IcpSettings, poses: Array, methods: Sequence[int]
) -> tuple[Callable[[], None], Array]:
    """The loop that sums each pose by its method, and the array that it fills."""
    source, target, loss = settings.source, settings.target, settings.loss
    parts, size = _parts(source, settings.stride)
    partials = np.empty((len(poses), parts, layout.ICP_SUMS))
    moving = source.grid.points, source.normals, settings.stride, poses, np.array(methods)
    fixed = target.normals, _searched(target.grid), float(settings.max_distance)
    arguments = *moving, *fixed, loss.code, loss.delta_share, partials
    return icp.accumulate.bind(len(poses) * parts, size, *arguments), partials


def _grid(points: Array, cell: float, with_rows: bool) -> Grid:
    """A search reads only the columns."""
    shape = Shape.of(len(points), cell)
    order, starts = _sort_by_bucket(_buckets(points, _IDENTITY, shape), 2 * shape.rows)
    ordered = np.empty((len(order), 3), np.float32) if with_rows else _NO_ROWS
    columns = np.empty((3, len(order) + WIDTH), np.float32)
    columns[:, len(order) :] = np.inf
    grid.gather(*_tasks(len(order), _LIGHT_ROWS), points, order, ordered, columns)
    return Grid(ordered, starts, shape, columns)


def _fill_distances(source: Array, pose: Array, target: Grid, radius: float, out: Array) -> Array:
    """Search for the rows that are still NaN in `out`; return the `layout.SPREAD` of the finds."""
    buckets = _buckets(source, pose, target.shape)
    buckets[~np.isnan(out)] = -1
    # In bucket order, the queries read the grid from front to back.
    order, _ = _sort_by_bucket(buckets, 2 * target.shape.rows)
    tasks, size = _tasks(len(order), 2 * _SEARCH_ROWS)
    sums = np.empty((tasks, layout.SPREAD))
    grid.distances(tasks, size, source, order, pose, float(radius), _searched(target), out, sums)
    return sums.sum(axis=0)


def _buckets(points: Array, pose: Array, shape: Shape) -> Array:
    """The bucket of each transformed point, or -1 if it is not finite."""
    out = np.empty(len(points), np.int32)
    grid.locate(*_tasks(len(out), _LIGHT_ROWS), points, pose, tuple(shape), out)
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

    in_parallel(sort_part, blocks(count, 1 << _PART_BITS))
    return order, starts


def _most_similar(many: Array, few: Array) -> tuple[Array, Array]:
    """For each row of `many`, the nearest row of `few`; and the reverse. Both end in padding."""
    rows, columns = _as_bytes(many), _as_bytes(few)
    of_many, of_few = (np.empty(len(halves), np.int32) for _, halves in (rows, columns))
    groups = len(of_many) // correspondences.GROUP
    tasks, size = _tasks(len(of_many), correspondences.GROUP * (groups // _MATCHING_TASKS + 1))
    by_task = np.empty((tasks, 2, len(of_few)), np.int32)
    correspondences.best(tasks, size, rows, columns, of_many, by_task)
    correspondences.best_of_tasks(*_tasks(len(of_few), 16 * WIDTH), by_task, of_few)
    return of_many, of_few


def _as_bytes(values: Array) -> correspondences.Packed:
    count = -(-len(values) // correspondences.GROUP) * correspondences.GROUP
    words = empty_tile(count * correspondences.WORDS, np.int32)
    result = words.reshape(-1, correspondences.WORDS, WIDTH), np.empty(count, np.int32)
    correspondences.pack(*_tasks(count, 8 * WIDTH), values, result)
    return result
