"""Clouds without pairs in Triton kernels. Only poses, counts and small sums come back to the host."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from regcli.backends.paired.base import Data
from regcli.backends.paired.gpu import gather, model_arguments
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
from regcli.core.arrays import Array, working_type
from regcli.core.procrustes import Model
from regcli_kernels import layout
from regcli_kernels.runtime.device import Argument, DeviceArray, KernelDevice

_ROWS = 128  # to a program, one to a lane
_QUERIES = (
    32  # to a program of one warp, so that a search waits only for its own warp's longest run
)
_PREFIX, _SHORT_PREFIX = 2048, 1 << 16
_TILE = 64


def _parts(count: int, size: int) -> int:
    return -(-count // size)


def _spelled_out(grid: Grid) -> tuple[Argument, ...]:
    return grid.points, grid.starts, grid.shape.per_cell, *map(np.int32, grid.shape[1:])


class TritonScans(ScanBackend):
    name = "triton"
    steps_per_readback = 5
    _first_slots = 1 << 22

    def __init__(self, device: KernelDevice) -> None:
        self._device = device

    def take(self, data: Data, rows: Array) -> Array:
        return gather(self._device, data, rows)

    def load(
        self, data: Data, origin: Array, unit: float
    ) -> tuple[DeviceArray, Callable[[], Array]]:
        device = self._device
        raw = (
            data if isinstance(data, DeviceArray) else device.upload(data, working_type(data.dtype))
        )
        out, left_out = device.empty(data.shape, np.float32), device.zeros(2, np.int64)
        self._per_row(
            "voxels.normalise", len(raw), raw, len(raw), *origin.tolist(), 1 / unit, out, left_out
        )
        return out, lambda: device.download(left_out)

    def occupancy(self, points: DeviceArray, stride: int, voxel: float) -> Array:
        marks, count = (
            self._device.zeros(layout.OCTAVES * (1 + layout.OCTAVE_SLOTS // 32), "i4"),
            len(points) // stride,
        )
        self._per_row("voxels.occupy", count, points, count, stride, np.float32(1 / voxel), marks)
        return self._device.download(marks[: layout.OCTAVES])

    def _voxel_downsample(
        self, points: DeviceArray, voxel: float, slots: int
    ) -> DeviceArray | None:
        device, count = self._device, len(points)
        table, keys = device.zeros(6 * slots + 1, "i8"), device.empty(count, "i8")
        sums, slot_of, firsts = (
            table[2 * slots :],
            device.empty(count, "i4"),
            device.empty(count + 1, "i4"),
        )
        self._per_row("voxels.keys", count, points, count, np.float32(1 / voxel), keys)
        self._per_row("voxels.claim", count, points, count, keys, table, slots, sums, slot_of)
        self._per_row("voxels.firsts", count + 1, count, table, slots, sums, slot_of, firsts)
        places, out = self._prefix_sums(firsts), device.empty((min(count, slots), 3), "f4")
        self._per_row("voxels.centroids", count, count, sums, slot_of, places, out)
        voxels = int(device.download(places[count + 1 :])[0])
        return out[:voxels] if voxels < slots else None

    def grid(self, points: DeviceArray, cell: float, stable: bool = True) -> Grid:
        device, count, shape = self._device, len(points), Shape.of(len(points), cell)
        sizes, tickets, order = (
            device.zeros(2 * shape.rows, "i4"),
            device.empty((count, 2), "i4"),
            device.empty(count, "i4"),
        )
        self._per_row(
            "grid.count",
            count,
            points,
            count,
            shape.per_cell,
            *map(np.int32, shape[1:]),
            sizes,
            tickets,
        )
        starts, out = self._prefix_sums(sizes), device.empty((count, 3), "f4")
        for kernel in ("grid.place", "grid.settle")[: 1 + stable]:
            self._per_row(kernel, count, points, count, tickets, starts, order, out)
        return Grid(out, starts, shape)

    def neighbours(self, grid: Grid, radius: float) -> DeviceArray:
        count = len(grid.points)
        out = self._device.empty((count, layout.NEIGHBOURS), "i4")
        self._search(
            "search.neighbours", _parts(count, _QUERIES), grid, count, np.float32(radius), out
        )
        return out

    def normals(self, grid: Grid, neighbours: DeviceArray) -> DeviceArray:
        out = self._device.empty(grid.points.shape, "f4")
        self._per_row("normals.fit", len(out), grid.points, neighbours, len(out), out)
        return out

    def describe(self, surface: Surface) -> tuple[DeviceArray, DeviceArray]:
        out, nonplanarity = (
            self._device.empty((len(surface), layout.DESCRIPTOR), "f2"),
            self._device.empty(len(surface), "f4"),
        )
        radius = np.float32(layout.GRID_REACH * layout.CELL_VOXELS * surface.voxel)
        self._search(
            "descriptors.describe",
            len(surface),
            surface.grid,
            surface.normals,
            radius,
            out,
            nonplanarity,
        )
        return out, nonplanarity

    def match(self, source: Surface, target: Surface, *orders: Order) -> list[DeviceArray]:
        device, descriptors = self._device, (source.descriptors, target.descriptors)
        best = device.zeros(len(source) + len(target), "i8")
        for first, queries, others in ((0, *descriptors), (len(source), *descriptors[::-1])):
            share = _TILE * max(len(others) // (16 * _TILE), 8)
            programs = _parts(len(queries), _TILE) * _parts(len(others), share)
            sizes = np.int32(len(queries)), others, np.int32(len(others)), np.int32(share)
            device.launch("matches.best", programs, queries, *sizes, best[first:], BLOCK=_TILE)
        surfaces = (
            source.grid.points,
            source.normals,
            len(source),
            target.grid.points,
            target.normals,
        )
        tables = [device.empty((layout.MATCH, order.size), "f4") for order in orders]
        for order, table in zip(orders, tables, strict=True):
            self._per_row("matches.table", order.size, *surfaces, best, *order, table)
        return tables

    def put(self, host: Array) -> DeviceArray:
        return self._device.upload(host, "f4")

    def host(self, array: DeviceArray) -> Array:
        return self._device.download(array)

    def propose(
        self, matches: DeviceArray, scales: Array, rule: Compatibility, model: Model
    ) -> tuple[Array, Array]:
        device, seeds, table = self._device, len(scales), (matches, np.int32(matches.shape[1]))
        lists, moments = (
            device.empty((seeds, rule.most), "i4"),
            device.empty((seeds, layout.MOMENTS), "f8"),
        )
        poses = device.zeros((_parts(seeds, _QUERIES) * _QUERIES, layout.POSE), "f8")
        device.launch(
            "groups.grow", seeds, *table, self.put(scales), np.float32(rule.tolerance), np.float32(rule.stretch),
            lists, moments, warps=2, MOST=rule.most, BLOCK=256,
        )  # fmt: skip
        fitting = *table, moments, seeds, *model_arguments(model), poses
        device.launch("groups.fit", _parts(seeds, _QUERIES), *fitting, warps=1, BLOCK=_QUERIES)
        self._agree(matches, poses[:seeds], 2 * rule.tolerance, None)
        found = device.download(poses[:seeds])
        return found, found[:, layout.POSE_STEPS].astype(np.int32)

    def agreeing(self, matches: DeviceArray, poses: Array, radius: float) -> Array:
        flags = self._device.empty((len(poses), matches.shape[1]), "u1")
        self._agree(matches, self._device.upload(poses), radius, flags)
        return self._device.download(flags).view(bool)

    def _agree(
        self, matches: DeviceArray, poses: DeviceArray, radius: float, flags: DeviceArray | None
    ) -> None:
        marks = (DeviceArray(0, (0,), "u1", None), False) if flags is None else (flags, True)
        arguments = matches, np.int32(matches.shape[1]), poses, np.float32(radius), *marks
        self._device.launch("scores.agreeing", len(poses), *arguments, BLOCK=512)

    def contact(self, source: Surface, target: Surface, poses: Array, stride: int) -> Array:
        device, parts = self._device, max(_parts(len(source), stride * _QUERIES), 1)
        partials = device.empty((len(poses), parts, layout.CONTACT), "f4")
        nonplanarity = source.normals[:0] if source.nonplanarity is None else source.nonplanarity
        self._search(
            "scores.contact", len(poses) * parts, target.grid, target.normals, source.grid.points, source.normals,
            len(source), stride, device.upload(poses), parts, np.float32(target.voxel), nonplanarity, len(nonplanarity), partials,
        )  # fmt: skip
        return np.ones(parts) @ device.download(partials)

    def begin(self, descent: IcpSettings, poses: Array) -> None:
        device, model = self._device, descent.model
        self._poses, partials = device.upload(poses), self._partials(descent, len(poses))
        self._accumulate = self._icp_pass(descent, self._poses, descent.method, partials)
        free = np.int32(pose_rows.free_unknowns(model) @ (1 << np.arange(layout.UNKNOWNS)))
        limits = map(float, (model.scale_low, model.scale_high, *descent.widths, descent.tolerance))
        self._update = device.bind(
            "newton.update", len(poses), partials, np.int32(partials.shape[1]),
            device.empty((len(poses), layout.ICP_STRIDE), "f8"), self._poses, free, *limits, warps=8, ROWS=128,
        )  # fmt: skip

    def _partials(self, descent: IcpSettings, passes: int) -> DeviceArray:
        parts = min(
            _parts(len(descent.source), descent.stride * _QUERIES),
            16 * self._device.multiprocessors,
        )
        return self._device.empty((passes, max(parts, 1), layout.ICP_STRIDE), "f4")

    def _icp_pass(
        self, d: IcpSettings, poses: DeviceArray, method: int, partials: DeviceArray
    ) -> Callable[[], None]:
        parts = partials.shape[1]
        return self._device.bind(
            "icp.accumulate", len(poses) * parts, *_spelled_out(d.target.grid), d.target.normals, d.source.grid.points,
            d.source.normals, len(d.source), d.stride, poses, parts, np.float32(d.max_distance), np.int32(method),
            np.int32(d.loss.code), np.float32(d.loss.delta_share), partials, warps=1, BLOCK=_QUERIES,
        )  # fmt: skip

    def step(self) -> None:
        self._accumulate()
        self._update()

    def poses(self) -> Array:
        return self._device.download(self._poses)

    def sums(self, descent: IcpSettings, pose: Array, methods: Sequence[int]) -> Array:
        poses, partials = self._device.upload(pose[None]), self._partials(descent, len(methods))
        for k, method in enumerate(methods):
            self._icp_pass(descent, poses, method, partials[k:])()
        return self._device.download(partials)[..., : layout.ICP_SUMS].sum(axis=1, dtype=np.float64)

    def distances(
        self, source: DeviceArray, target: DeviceArray, pose: Array, radii: list[float]
    ) -> tuple[Array, Array]:
        device = self._device
        programs, out = (
            min(_parts(len(source), _QUERIES), 32 * device.multiprocessors),
            self._all_ones(len(source), "f4"),
        )
        partials, moved = (
            device.empty((len(radii), programs, layout.SPREAD), "f8"),
            device.upload(pose),
        )
        for k, radius in enumerate(radii):
            onto = self.grid(target, radius, stable=False)
            self._search(
                "search.reach",
                programs,
                onto,
                source,
                len(source),
                moved,
                np.float32(radius),
                out,
                partials[k:],
            )
        return device.download(out), np.ones(len(radii) * programs) @ device.download(
            partials
        ).reshape(-1, layout.SPREAD)

    def _all_ones(self, shape: int | tuple[int, ...], dtype: str) -> DeviceArray:
        """Every bit set: -1, or a NaN."""
        array = self._device.empty(shape, dtype)
        self._device.fill_bytes(array, 0xFF)
        return array

    def _prefix_sums(self, values: DeviceArray) -> DeviceArray:
        device, count = self._device, len(values)
        out, programs, totals = device.empty(count + 1, "i4"), _parts(count + 1, _PREFIX), values
        if count > _SHORT_PREFIX:
            totals = device.empty(programs, "i4")
            device.launch("prefix.totals", programs, values, count, totals, BLOCK=_PREFIX)
        device.launch(
            "prefix.sums",
            programs,
            values,
            count,
            totals,
            _PREFIX if totals is values else 1,
            out,
            BLOCK=_PREFIX,
        )
        return out

    def _per_row(self, kernel: str, rows: int, *arguments: Argument) -> None:
        self._device.launch(kernel, _parts(rows, _ROWS), *arguments, BLOCK=_ROWS)

    def _search(self, kernel: str, programs: int, grid: Grid, *arguments: Argument) -> None:
        self._device.launch(
            kernel, programs, *_spelled_out(grid), *arguments, warps=1, BLOCK=_QUERIES
        )
