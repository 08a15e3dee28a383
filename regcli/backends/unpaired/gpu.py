"""Clouds without pairs in Triton kernels. Only poses, counts and small sums return to the host."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from regcli.backends.distances import Distances, from_device
from regcli.backends.paired.base import Data
from regcli.backends.paired.gpu import ceil_div, gather, model_arguments
from regcli.backends.unpaired import poses as pose_rows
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
from regcli.core.arrays import Array, working_type
from regcli.core.procrustes import Model
from regcli_kernels import layout
from regcli_kernels.runtime.device import Argument, DeviceArray, KernelDevice

_ROWS = 128  # to a program, one to a lane
_QUERIES = 32  # to a program of one warp, so that a search waits only for its own longest run
_PREFIX_BLOCK = 2048
_SHORT_PREFIX = 1 << 16  # up to this many values, prefix sums take one launch
_TILE = 64  # descriptors on each side of a matrix product


def _shape_arguments(shape: Shape) -> tuple[Argument, ...]:
    return shape.per_cell, np.int32(shape.rows), np.int32(shape.step_y), np.int32(shape.step_z)


def _grid_arguments(grid: Grid) -> tuple[Argument, ...]:
    return grid.points, grid.starts, *_shape_arguments(grid.shape)


def _surface_arguments(source: Surface, target: Surface, stride: int) -> tuple[Argument, ...]:
    """The first arguments of the kernels that move a source onto a target."""
    target_arguments = *_grid_arguments(target.grid), target.normals
    return *target_arguments, source.grid.points, source.normals, len(source), stride


def prefix_sums(device: KernelDevice, values: DeviceArray) -> DeviceArray:
    """The exclusive prefix sums of int32 values, and then the total."""
    count = len(values)
    out = device.empty(count + 1, np.int32)
    programs = ceil_div(count + 1, _PREFIX_BLOCK)
    if count > _SHORT_PREFIX:
        totals = device.empty(programs, np.int32)
        totals_per_block = 1
        device.launch("grid.block_totals", programs, values, count, totals, BLOCK=_PREFIX_BLOCK)
    else:
        totals = values
        totals_per_block = _PREFIX_BLOCK
    arguments = values, count, totals, totals_per_block, out
    device.launch("grid.prefix_sums", programs, *arguments, BLOCK=_PREFIX_BLOCK)
    return out


class TritonScans(ScanBackend):
    name = "triton"
    steps_per_readback = 5
    _first_slots = 1 << 22

    def __init__(self, device: KernelDevice) -> None:
        self._device = device
        self._unread: list[tuple[DeviceArray, list[Array]]] = []  # each with a place for its copy

    def take(self, data: Data, rows: Array) -> Array:
        return gather(self._device, data, rows)

    def put(self, host: Array) -> DeviceArray:
        return self._device.upload(host, np.float32)

    def later(self, array: DeviceArray) -> Later:
        copy: list[Array] = []
        self._unread.append((array, copy))

        def result() -> Array:
            if not copy:
                self._read_back()
            return copy[0]

        return result

    def _read_back(self) -> None:
        """Everything that has been asked for, with one wait."""
        arrays, copies = zip(*self._unread, strict=True)
        for copy, values in zip(copies, self._device.download_all(arrays), strict=True):
            copy.append(values)
        self._unread.clear()

    def joined(self, clouds: Sequence[DeviceArray], poses: Array) -> DeviceArray:
        rest = out = self._device.empty((sum(map(len, clouds)), 3), np.float32)
        rows = self._device.upload(poses)
        for k, points in enumerate(clouds):
            self._per_row("voxels.move", len(points), points, len(points), rows[k:], rest)
            rest = rest[len(points) :]
        return out

    def load(self, data: Data, origin: Array, unit: float) -> tuple[DeviceArray, Later]:
        device = self._device
        if not isinstance(data, DeviceArray):
            data = device.upload(data, working_type(data.dtype))
        count = len(data)
        out = device.empty(data.shape, np.float32)
        left_out = device.zeros(2, np.int64)
        x, y, z = origin.tolist()
        arguments = data, count, x, y, z, 1 / unit, out, left_out
        self._per_row("voxels.normalise", count, *arguments)
        return out, self.later(left_out)

    def occupancy(self, points: DeviceArray, stride: int, voxel: float) -> Later:
        marks = self._device.zeros(layout.OCTAVES * (1 + layout.OCTAVE_SLOTS // 32), np.int32)
        count = len(points) // stride
        self._per_row("voxels.occupy", count, points, count, stride, np.float32(1 / voxel), marks)
        return self.later(marks[: layout.OCTAVES])

    def _voxel_downsample(
        self, points: DeviceArray, voxel: float, slots: int
    ) -> DeviceArray | None:
        device = self._device
        count = len(points)
        # One zeroed array holds two words per slot, then four sums per slot and an overflow flag.
        table = device.zeros(6 * slots + 1, np.int64)
        sums = table[2 * slots :]
        keys = device.empty(count, np.int64)
        slot_of = device.empty(count, np.int32)
        firsts = device.empty(count + 1, np.int32)
        self._per_row("voxels.keys", count, points, count, np.float32(1 / voxel), keys)
        self._per_row("voxels.insert", count, points, count, keys, table, slots, sums, slot_of)
        self._per_row("voxels.firsts", count + 1, count, table, slots, sums, slot_of, firsts)
        places = prefix_sums(device, firsts)
        out = device.empty((min(count, slots), 3), np.float32)
        self._per_row("voxels.centroids", count, count, sums, slot_of, places, out)
        voxels = int(self.host(places[count + 1 :])[0])
        return out[:voxels] if voxels < slots else None

    def grid(self, points: DeviceArray, cell: float, stable: bool = True) -> Grid:
        device = self._device
        count = len(points)
        shape = Shape.of(count, cell)
        sizes = device.zeros(2 * shape.rows, np.int32)
        places = device.empty((count, 2), np.int32)
        order = device.empty(count, np.int32)
        self._per_row("grid.count", count, points, count, *_shape_arguments(shape), sizes, places)
        starts = prefix_sums(device, sizes)
        out = device.empty((count, 3), np.float32)
        self._per_row("grid.place", count, points, count, places, starts, order, out)
        if stable:
            self._per_row("grid.stabilise", count, points, count, places, starts, order, out)
        return Grid(out, starts, shape)

    def neighbours(self, grid: Grid, radius: float) -> DeviceArray:
        count = len(grid.points)
        out = self._device.empty((count, layout.NEIGHBOURS), np.int32)
        arguments = *_grid_arguments(grid), count, np.float32(radius), out
        self._one_warp("grid.neighbours", ceil_div(count, _QUERIES), *arguments)
        return out

    def normals(self, grid: Grid, neighbours: DeviceArray) -> tuple[DeviceArray, DeviceArray]:
        out = self._device.empty(grid.points.shape, np.float32)
        on_surface = self._device.empty(len(out), np.float32)
        self._per_row("normals.fit", len(out), grid.points, neighbours, len(out), out, on_surface)
        return out, on_surface

    def describe(self, surface: Surface) -> tuple[DeviceArray, DeviceArray]:
        out = self._device.empty((len(surface), layout.DESCRIPTOR), np.float16)
        nonplanarity = self._device.empty(len(surface), np.float32)
        radius = np.float32(layout.GRID_REACH * layout.CELL_VOXELS * surface.voxel)
        arguments = *_grid_arguments(surface.grid), surface.normals, radius, out, nonplanarity
        self._one_warp("descriptors.describe", len(surface), *arguments)
        return out, nonplanarity

    def correspondences(
        self, source: Surface, target: Surface, *orders: Order
    ) -> list[DeviceArray]:
        best = self._device.zeros(len(source) + len(target), np.int64)
        self._most_similar(source.descriptors, target.descriptors, best)
        self._most_similar(target.descriptors, source.descriptors, best[len(source) :])
        sources = source.grid.points, source.normals, len(source)
        targets = target.grid.points, target.normals
        tables = []
        for order in orders:
            table = self._device.empty((layout.MATCH, order.size), np.float32)
            arguments = *sources, *targets, best, *order, table
            self._per_row("correspondences.table", order.size, *arguments)
            tables.append(table)
        return tables

    def _most_similar(self, queries: DeviceArray, others: DeviceArray, best: DeviceArray) -> None:
        part_size = _TILE * max(len(others) // (16 * _TILE), 8)
        programs = ceil_div(len(queries), _TILE) * ceil_div(len(others), part_size)
        arguments = queries, np.int32(len(queries)), others, np.int32(len(others))
        self._device.launch(
            "correspondences.best", programs, *arguments, np.int32(part_size), best, BLOCK=_TILE
        )

    def propose(
        self, table: DeviceArray, scales: Array, rule: Compatibility, model: Model
    ) -> tuple[Array, Array]:
        device = self._device
        seeds = len(scales)
        columns = np.int32(table.shape[1])
        fit_programs = ceil_div(seeds, _QUERIES)
        lists = device.empty((seeds, rule.most), np.int32)
        moments = device.empty((seeds, layout.MOMENTS), np.float64)
        poses = device.zeros((fit_programs * _QUERIES, layout.POSE), np.float64)

        rules = self.put(scales), np.float32(rule.tolerance), np.float32(rule.stretch)
        growing = table, columns, *rules, lists, moments
        device.launch("hypotheses.grow", seeds, *growing, warps=2, MAX_SIZE=rule.most, BLOCK=256)
        fitting = table, columns, moments, seeds, *model_arguments(model), poses
        self._one_warp("hypotheses.fit", fit_programs, *fitting)
        self._inliers(table, poses[:seeds], 2 * rule.tolerance, masks=None)
        found = self.host(poses[:seeds])
        return found, found[:, layout.POSE_STEPS].astype(np.int32)

    def inliers(self, table: DeviceArray, poses: Array, radius: float) -> Later:
        masks = self._device.empty((len(poses), table.shape[1]), np.uint8)
        self._inliers(table, self._device.upload(poses), radius, masks)
        found = self.later(masks)
        return lambda: found().view(bool)

    def _inliers(
        self, table: DeviceArray, poses: DeviceArray, radius: float, masks: DeviceArray | None
    ) -> None:
        """Count each pose's inliers into its `layout.POSE_STEPS`, and mark them in any `masks`."""
        write_masks = masks is not None
        if masks is None:
            masks = DeviceArray(0, (0,), np.uint8, None)  # a null pointer
        arguments = table, np.int32(table.shape[1]), poses, np.float32(radius), masks, write_masks
        self._device.launch("hypotheses.inliers", len(poses), *arguments, BLOCK=512)

    def contact(self, source: Surface, target: Surface, poses: Array, stride: int) -> Later:
        device = self._device
        parts = max(ceil_div(len(source), stride * _QUERIES), 1)
        partials = device.empty((len(poses), parts, layout.CONTACT), np.float32)
        self._one_warp(
            "hypotheses.consistency",
            len(poses) * parts,
            *_surface_arguments(source, target, stride),
            device.upload(poses),
            parts,
            np.float32(target.voxel),
            source.on_surface,
            partials,
        )
        found = self.later(partials)
        return lambda: np.ones(parts) @ found()  # their sum, in float64

    def render(self, points: DeviceArray, stride: int, sensor: Array) -> RangeImage:
        pixels = self._device.zeros(layout.CUBE_PIXELS, np.int64)
        image = RangeImage(points, sensor.astype(np.float32), pixels)
        count = len(points) // stride
        self._per_row("free_space.render", count, points, count, stride, *image.sensor, pixels)
        return image

    def sight(
        self, surface: Surface, image: RangeImage, poses: Array, stride: int, voxel: float
    ) -> Later:
        device = self._device
        counts = device.empty((len(poses), layout.SIGHT), np.int32)
        moving = surface.grid.points, surface.normals, surface.on_surface, len(surface), stride
        seeing = image.points, *image.sensor, image.pixels, np.float32(voxel)
        arguments = *moving, device.upload(poses), *seeing, counts
        device.launch("free_space.sight", len(poses), *arguments, warps=8, BLOCK=512)
        return self.later(counts)

    def begin(self, settings: IcpSettings, poses: Array) -> None:
        device = self._device
        model = settings.model
        self._poses = device.upload(poses)
        partials = self._icp_partials(settings, len(poses))
        self._accumulate = self._icp_pass(settings, self._poses, settings.method, partials)
        limits = model.scale_low, model.scale_high, *settings.widths, settings.tolerance
        self._update = device.bind(
            "icp.update",
            len(poses),
            partials,
            np.int32(partials.shape[1]),
            device.empty((len(poses), layout.ICP_STRIDE), np.float64),
            self._poses,
            np.int32(pose_rows.free_bits(model)),
            *map(float, limits),
            warps=8,
            ROWS=128,
        )

    def step(self) -> None:
        self._accumulate()
        self._update()

    def poses(self) -> Array:
        return self.host(self._poses)

    def _sums(self, settings: IcpSettings, pose: Array, methods: Sequence[int]) -> Later:
        poses = self._device.upload(pose[None])
        partials = self._icp_partials(settings, len(methods))
        for k, method in enumerate(methods):
            launch = self._icp_pass(settings, poses, method, partials[k:])
            launch()
        found = self.later(partials)
        return lambda: np.ones(partials.shape[1]) @ found()[..., : layout.ICP_SUMS]

    def _icp_partials(self, settings: IcpSettings, passes: int) -> DeviceArray:
        """A row of sums for each program of each pass."""
        needed = ceil_div(len(settings.source), settings.stride * _QUERIES)
        parts = max(min(needed, 16 * self._device.multiprocessors), 1)
        return self._device.empty((passes, parts, layout.ICP_STRIDE), np.float32)

    def _icp_pass(
        self, settings: IcpSettings, poses: DeviceArray, method: int, partials: DeviceArray
    ) -> Callable[[], None]:
        parts = partials.shape[1]
        return self._device.bind(
            "icp.accumulate",
            len(poses) * parts,
            *_surface_arguments(settings.source, settings.target, settings.stride),
            poses,
            parts,
            np.float32(settings.max_distance),
            np.int32(method),
            np.int32(settings.loss.code),
            np.float32(settings.loss.delta_share),
            partials,
            warps=1,
            BLOCK=_QUERIES,
        )

    def distances(
        self,
        source: DeviceArray,
        target: Callable[[float], Grid],
        pose: Array,
        radii: list[float],
        unit: float = 1.0,
    ) -> tuple[Distances, Array]:
        device = self._device
        programs = min(ceil_div(len(source), _QUERIES), 32 * device.multiprocessors)
        out = device.empty(len(source), np.float32)
        device.fill_bytes(out, 0xFF)  # a NaN
        partials = device.empty((len(radii), programs, layout.SPREAD), np.float64)
        queries = source, len(source), device.upload(pose)
        for k, radius in enumerate(radii):
            grid = target(radius)
            search = *queries, np.float32(radius), out, partials[k:]
            self._one_warp("grid.distances", programs, *_grid_arguments(grid), *search)
        found = self.later(partials)
        distances = from_device(device, out, unit, self.host)
        spreads = found().reshape(-1, layout.SPREAD)
        return distances, np.ones(len(spreads)) @ spreads

    def _per_row(self, kernel: str, rows: int, *arguments: Argument) -> None:
        """Launch a kernel that has a lane for each row."""
        self._device.launch(kernel, ceil_div(rows, _ROWS), *arguments, BLOCK=_ROWS)

    def _one_warp(self, kernel: str, programs: int, *arguments: Argument) -> None:
        """Launch a kernel whose programs are one warp each."""
        self._device.launch(kernel, programs, *arguments, warps=1, BLOCK=_QUERIES)
