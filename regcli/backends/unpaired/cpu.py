"""Clouds without pairs on all the CPU's cores."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import numpy as np

from regcli.backends.paired.base import Data
from regcli.backends.threads import in_parallel, thread_count
from regcli.backends.unpaired import newton, warm_up
from regcli.backends.unpaired import poses as pose_rows
from regcli.backends.unpaired.base import (
    Compatibility,
    Grid,
    IcpSettings,
    Order,
    ScanBackend,
    Shape,
    Surface,
)
from regcli.core import procrustes
from regcli.core.arrays import Array, blocks, packed
from regcli.core.procrustes import Model
from regcli.core.sim3 import Sim3
from regcli_kernels import layout
from regcli_kernels.cpu import descriptors, grid, groups, icp, matches, normals, scores, voxels
from regcli_kernels.runtime import compiling

R = TypeVar("R")

_UNMOVED = pose_rows.of([Sim3()])[0]
_STREAMED = 1 << 17  # rows that one thread takes at a time, where a row is little work
_PART_BITS = 16  # the counters of this many buckets, and their points, stay in a core's own cache


def _each(work: Callable[[slice], R], count: int, size: int) -> list[R]:
    """Blocks of a fixed size, so that sums have the same bits on any number of threads."""
    return in_parallel(work, blocks(count, size))


class NumbaScans(ScanBackend):
    name = "numba"
    _first_slots = 1 << 19

    def side_by_side(
        self, first: Callable[[], Surface], second: Callable[[], Surface]
    ) -> tuple[Surface, Surface]:
        """Thinning takes one core. The thread is not one of the pool's, which both calls go on to use."""
        if thread_count() == 1:
            return first(), second()
        with ThreadPoolExecutor(1) as other:
            later = other.submit(second)
            return first(), later.result()

    def take(self, data: Data, rows: Array) -> Array:
        assert isinstance(data, np.ndarray)
        return data[rows]

    def load(self, data: Data, origin: Array, unit: float) -> tuple[Array, Callable[[], Array]]:
        assert isinstance(data, np.ndarray)
        out = np.empty(data.shape, np.float32)

        def normalise(rows: slice) -> Array:  # through float64, so that one compiled form serves
            counts = np.empty(2, np.int64)
            voxels.normalise(
                np.asarray(packed(data[rows]), np.float64), origin, 1 / unit, out[rows], counts
            )
            return counts

        with compiling.heard_by(lambda _: warm_up.begin()):  # this is a job's first loop
            left_out = _each(normalise, len(data), 1 << 15)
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
        table, sums = np.zeros((slots, 2), np.int64), np.zeros((slots // 2, 4))
        out, found = np.empty((len(sums), 3), np.float32), np.empty(1, np.int64)
        voxels.thin(
            points, 1 / voxel, table, sums, np.empty((3, voxels.TILE), np.int64), out, found
        )
        return out[: found[0]].copy() if found[0] >= 0 else None

    def grid(self, points: Array, cell: float, stable: bool = True) -> Grid:
        shape = Shape.of(len(points), cell)
        order, starts = _sorted(_buckets(points, _UNMOVED, shape), 2 * shape.rows)
        ordered = np.empty((len(order), 3), np.float32)
        _each(lambda some: grid.gather(points, order[some], ordered[some]), len(order), _STREAMED)
        return Grid(ordered, starts, shape)

    def neighbours(self, of: Grid, radius: float) -> Array:
        out = np.empty((len(of.points), layout.NEIGHBOURS), np.int32)
        _each(
            lambda rows: grid.neighbours(of.points[rows], radius, of, grid.scratch(), out[rows]),
            len(out),
            4096,
        )
        return out

    def normals(self, of: Grid, neighbours: Array) -> Array:
        out = np.empty_like(of.points)
        _each(lambda rows: normals.fit(of.points, neighbours[rows], out[rows]), len(out), 2048)
        return out

    def describe(self, surface: Surface) -> tuple[Array, Array]:
        out, nonplanarity = (
            np.empty((len(surface), layout.DESCRIPTOR), np.float32),
            np.empty(len(surface), np.float32),
        )
        radius, own = layout.GRID_REACH * layout.CELL_VOXELS * surface.voxel, surface.normals

        def describe(rows: slice) -> None:
            queries, scratch = surface.grid.points[rows], descriptors.scratch()
            descriptors.describe(
                queries,
                own[rows],
                radius,
                own,
                surface.grid,
                scratch,
                out[rows],
                nonplanarity[rows],
            )

        _each(describe, len(out), 512)
        return out, nonplanarity

    def match(self, source: Surface, target: Surface, *orders: Order) -> list[Array]:
        if len(source) >= len(target):
            forward, backward = _most_similar(source.descriptors, target.descriptors)
        else:
            backward, forward = _most_similar(target.descriptors, source.descriptors)
        i, j = (
            np.concatenate([np.arange(len(source)), backward]),
            np.concatenate([forward, np.arange(len(target))]),
        )
        table = np.hstack(
            [source.grid.points[i], source.normals[i], target.grid.points[j], target.normals[j]]
        )
        table[~(table[:, 3:6].any(axis=1) & table[:, 9:].any(axis=1))] = np.nan
        return [
            self.put(table[o.first + (np.arange(o.size) * o.step + o.offset) % o.size].T)
            for o in orders
        ]

    def put(self, host: Array) -> Array:
        return np.array(host, np.float32, order="C")

    def host(self, array: Array) -> Array:
        return array

    def propose(
        self, matches: Array, scales: Array, rule: Compatibility, model: Model
    ) -> tuple[Array, Array]:
        seeds, tried = np.arange(len(scales)) % matches.shape[1], self.put(scales)

        def grow(some: slice) -> tuple[Array, Array]:
            sums = np.zeros((some.stop - some.start, layout.MOMENTS))
            scratch = groups.scratch(matches.shape[1], rule.most)
            groups.grow(
                matches, seeds[some], tried[some], rule.tolerance, rule.stretch, scratch, sums
            )
            poses = pose_rows.of_fits(procrustes.solve(sums, model))
            poses[sums[:, layout.WEIGHT] < 3] = np.nan
            return poses, self._agree(matches, poses, 2 * rule.tolerance, 1)[1]

        poses, counts = zip(*_each(grow, len(scales), 256), strict=True)
        return np.concatenate(poses), np.concatenate(counts)

    def agreeing(self, matches: Array, poses: Array, radius: float) -> Array:
        return self._agree(matches, poses, radius, len(poses))[0] != 0

    def _agree(self, matches: Array, poses: Array, radius: float, rows: int) -> tuple[Array, Array]:
        flags, counts = np.zeros((rows, matches.shape[1]), np.int32), np.empty(len(poses), np.int32)
        scores.agreeing(matches, self.put(poses), radius, flags, counts)
        return flags, counts

    def contact(self, source: Surface, target: Surface, poses: Array, stride: int) -> Array:
        nonplanarity = (
            np.empty(0, np.float32) if source.nonplanarity is None else source.nonplanarity
        )

        def meet(pose: Array) -> Array:
            points, onto, sums = source.grid.points, target.grid, np.zeros(layout.CONTACT)
            scores.contact(
                points,
                source.normals,
                nonplanarity,
                stride,
                pose,
                target.normals,
                onto,
                target.voxel,
                sums,
            )
            return sums

        return np.array(in_parallel(meet, poses))

    def begin(self, descent: IcpSettings, poses: Array) -> None:
        self._descent, self._poses = descent, poses.copy()

    def step(self) -> None:
        running = self._poses[:, layout.POSE_STATUS] == layout.RUNNING
        poses, descent = self._poses[running], self._descent
        self._poses[running] = newton.update(
            poses, self._sums(descent, [(p, descent.method) for p in poses]), descent
        )

    def poses(self) -> Array:
        return self._poses.copy()

    def sums(self, descent: IcpSettings, pose: Array, methods: Sequence[int]) -> Array:
        return self._sums(descent, [(pose, method) for method in methods])

    def _sums(self, d: IcpSettings, passes: list[tuple[Array, int]]) -> Array:
        parts = list(blocks(len(d.source), max(2048, len(d.source) // 64) * d.stride))

        def add(task: tuple[Array, int, slice]) -> Array:
            (pose, method, rows), sums = task, np.zeros(layout.ICP_SUMS)
            icp.accumulate(
                d.source.grid.points[rows], d.source.normals[rows], d.stride, pose, d.target.normals, d.target.grid,
                d.max_distance, method, d.loss.code, d.loss.delta_share, icp.scratch(), sums,
            )  # fmt: skip
            return sums

        partials = in_parallel(add, [(*one, part) for one in passes for part in parts])
        return np.reshape(partials, (len(passes), len(parts), layout.ICP_SUMS)).sum(axis=1)

    def distances(
        self, source: Array, target: Array, pose: Array, radii: list[float]
    ) -> tuple[Array, Array]:
        out = np.full(len(source), np.nan, np.float32)

        def search(radius: float) -> Array:
            onto = self.grid(target, radius)
            buckets = _buckets(source, pose, onto.shape)
            buckets[~np.isnan(out)] = -1
            order, _ = _sorted(
                buckets, 2 * onto.shape.rows
            )  # in this order, queries read the grid front to back

            def reach(some: slice) -> Array:
                rows, sums = order[some], np.zeros(layout.SPREAD)
                queries, found = (
                    np.empty((len(rows), 3), np.float32),
                    np.empty(len(rows), np.float32),
                )
                grid.gather(source, rows, queries)
                grid.reach(queries, pose, radius, onto, found, sums)
                out[rows] = found
                return sums

            return sum(_each(reach, len(order), 8192), np.zeros(layout.SPREAD))

        return out, np.sum([search(radius) for radius in radii], axis=0)


def _buckets(points: Array, pose: Array, shape: Shape) -> Array:
    out = np.empty(len(points), np.int32)
    _each(lambda rows: grid.locate(points[rows], pose, shape, out[rows]), len(out), _STREAMED)
    return out


def _sorted(buckets: Array, count: int) -> tuple[Array, Array]:
    """The rows that have one of `count` buckets, by bucket and then by number; and where each bucket starts.

    One pass over a large table would miss the cache at every row, so the rows are first split by the high bits.
    """

    def counted(keys: Array, shift: int, values: int) -> tuple[Array, Array]:
        order, starts = np.empty(len(keys), np.int32), np.zeros(values + 2, np.int32)
        grid.sort(keys, shift, starts, order)
        return order[: starts[-1]], starts[:-1]

    if count <= 4 << _PART_BITS:
        return counted(buckets, 0, count)
    order, edges = counted(buckets, _PART_BITS, count >> _PART_BITS)
    starts = np.full(count + 1, len(order), np.int32)

    def finish(part: slice) -> None:
        first, last = edges[part.start >> _PART_BITS :][:2]
        rows = order[first:last]
        within, own = counted(buckets.take(rows) - part.start, 0, 1 << _PART_BITS)
        rows[:], starts[part] = rows.take(within), own[:-1] + first

    _each(finish, count, 1 << _PART_BITS)
    return order, starts


def _most_similar(many: Array, few: Array) -> tuple[Array, Array]:
    """For each row of one, the row of the other with the greatest dot product; the first, among equals."""
    best = np.empty(len(many), np.int32)

    def compare(share: slice) -> tuple[Array, Array]:
        bits, rows = np.full(len(few), -1, np.int32), np.zeros(len(few), np.int32)
        products = np.empty((256, len(few)), np.float32)
        for first in range(share.start, share.stop, len(products)):
            some = many[first : min(first + len(products), share.stop)]
            similar = np.matmul(some, few.T, out=products[: len(some)])
            matches.keep_best(similar.view(np.int32), first, best[first:], bits, rows)
        return bits, rows

    bits, rows = zip(
        *_each(compare, len(many), 256 * -(-len(many) // (256 * thread_count()))), strict=True
    )
    return best, np.take_along_axis(np.array(rows), np.argmax(bits, axis=0)[None], 0)[0]
