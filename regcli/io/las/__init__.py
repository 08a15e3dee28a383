"""LAS and LAZ, through laspy. Whatever a move does not touch is written back byte for byte."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any, BinaryIO, NamedTuple

import laspy
import numpy as np

from regcli.core.arrays import Array, blocks, bounds
from regcli.core.cloud import Cloud
from regcli.core.crs import CRS_PART
from regcli.core.errors import InputError
from regcli.core.fields import mapped
from regcli.core.selection import Selection, Sieve
from regcli.core.sim3 import Sim3
from regcli.io.arrays import no_points
from regcli.io.files import Buffer, release_pages
from regcli.io.hints import Hints
from regcli.io.las import dimensions, georeference, header, laz
from regcli.io.las.header import EXTRA_BYTES, LASZIP, Layout, Record
from regcli.io.limits import check_unpacked
from regcli.io.subsets import Kept

_WAVEFORM_DIRECTION = ["x_t", "y_t", "z_t"]
_MOST_STEPS = 2**31 - 2  # a coordinate is stored as an int32 number of steps from an offset


class Original(NamedTuple):
    """A file as it was read. The writer starts from it and stores only what has changed."""

    layout: Layout
    point_format: Any  # laspy's
    records: Array
    points: Array
    fields: dict[str, Array]
    dimension_of: dict[str, str]  # the LAS dimension behind each field

    def subset(self, kept: Kept) -> Original:
        fields = {name: kept.take(values) for name, values in self.fields.items()}
        return self._replace(
            records=kept.take(self.records), points=kept.take(self.points), fields=fields
        )


class _CloudWithWaveforms(Cloud):
    def moved(self, transform: Sim3) -> Cloud:
        """A waveform's direction is a length per picosecond, so it is rotated and scaled."""
        cloud = super().moved(transform)
        if np.array_equal(transform.linear, np.eye(3)):
            return cloud
        fields = dict(cloud.fields)
        for name in _WAVEFORM_DIRECTION:
            fields.setdefault(name, np.zeros(len(cloud), "f4"))
        directions = mapped(fields, _WAVEFORM_DIRECTION, lambda rows: rows @ transform.linear.T)
        return replace(cloud, fields=fields | directions)


def read(data: Buffer, hints: Hints) -> Cloud:
    layout = header.read_layout(data)
    notes = _check_count(layout)
    point_format = header.read_point_format(layout)
    if point_format is None:
        point_format = laspy.PointFormat(layout.format_id)
        notes.append(
            "the description of the extra bytes is damaged, so they are kept as one field, "
            "extra_bytes"
        )
    dtype = header.record_dtype(layout, point_format)
    if hints.selection:
        summarised = _selected_records(data, layout, dtype, hints.selection)
        records = summarised[:-1]
    elif layout.compressed:
        summarised = records = laz.decompress(data, layout).view(dtype)
    else:
        summarised = records = np.frombuffer(data, dtype, layout.count, layout.body.start)

    points = _coordinates(records, layout)
    if layout.compressed and _outside_header_bounds(points, layout):
        notes.append(
            "points lie outside the header's bounds; LAZ has no checksum, so the file may be "
            "damaged"
        )
    cloud = Cloud(
        points,
        format="laz" if layout.compressed else "las",
        notes=tuple(notes),
        crs=georeference.read_crs(layout),
        standard_gps_time=georeference.has_standard_time(layout),
        filtered=layout.count - len(records),
    )
    if not hints.whole:
        return cloud

    fields, dimension_of = dimensions.to_fields(summarised, point_format)
    fields = {name: values[: len(records)] for name, values in fields.items()}
    original = Original(layout, point_format, records, points, dict(fields), dimension_of)
    titles = [record.title for record in layout.records if record.id not in (LASZIP, EXTRA_BYTES)]
    has_directions = any(dimension_of.get(name) == name for name in _WAVEFORM_DIRECTION)
    if point_format.has_waveform_packet and has_directions:
        cloud = _CloudWithWaveforms(**vars(cloud))
    return replace(cloud, fields=fields, native=original, native_parts=tuple(dict.fromkeys(titles)))


def _coordinates(records: Array, layout: Layout) -> Array:
    scales, offsets = layout.header.scales, layout.header.offsets
    points = np.empty((len(records), 3))
    for rows in blocks(len(records)):
        for axis, name in enumerate("XYZ"):
            points[rows, axis] = records[name][rows] * scales[axis] + offsets[axis]
    return points


def _selected_records(
    data: Buffer, layout: Layout, dtype: np.dtype[Any], selection: Selection
) -> Array:
    """Reads a part at a time. One more record at the end has every bit that any in the file has.

    It tells which dimensions are in use and how colours are stored, so that every part of a file
    gets the same fields.
    """
    size = layout.record_size
    if layout.compressed:
        parts = laz.decompress_in_parts(data, layout)
    else:
        body = np.frombuffer(data, "u1", layout.count * size, layout.body.start)
        parts = (body[block] for block in blocks(len(body), size << 18))
    sieve = Sieve(selection)
    kept = bytearray()
    summary = np.zeros(size, "u1")
    for part in parts:
        rows = sieve.passing(_coordinates(part.view(dtype), layout))
        table = part.reshape(-1, size)
        kept += table.take(rows, axis=0).tobytes()
        summary |= np.bitwise_or.reduce(table, axis=0)
        if layout.compressed:
            check_unpacked(len(kept))
        release_pages(data)
    sieve.check()
    kept += summary.tobytes()
    return np.frombuffer(kept, dtype)


def _check_count(layout: Layout) -> list[str]:
    """Compare the header's point count with the data. Returns a warning if there is more data."""
    stored = layout.count  # LAZ's count is checked against its chunk table
    if not layout.compressed:
        stored = (layout.body.stop - layout.body.start) // layout.record_size
    if layout.count == 0 and stored:
        raise header.damaged(f"its header declares no points, though there is data for {stored:,}")
    if layout.count == 0:
        raise no_points()
    if stored < layout.count:
        raise header.truncated(
            f"it holds {stored:,} of the {layout.count:,} points that it declares"
        )
    if stored > layout.count:
        return [
            f"data for {stored - layout.count:,} more points than the header declares was not "
            "read; export the file again"
        ]
    return []


def _outside_header_bounds(points: Array, layout: Layout) -> bool:
    mins, maxs = layout.header.mins, layout.header.maxs
    if not (mins < maxs).any():  # the writer did not fill them in
        return False
    low, high, _ = bounds(points)
    slack = 2 * np.abs(layout.header.scales) + 0.01 * (high - low)
    return bool(((low + slack < mins) | (high - slack > maxs)).any())


def write(file: BinaryIO, cloud: Cloud, variant: str | None) -> list[str]:
    """`variant` is "las" or "laz"."""
    storable = np.concatenate([_storable(cloud.points[rows]) for rows in blocks(len(cloud))])
    if not storable.any():
        raise InputError(
            "LAS cannot hold NaN, Inf or values from 1e30 up, and every row has one; "
            "write PLY or NPY"
        )
    kept = slice(None) if storable.all() else storable
    points = cloud.points[kept]
    low, high, _ = bounds(points)

    original = cloud.native
    if isinstance(original, Original) and len(original.records) == len(cloud):
        layout = original.layout
        records, changed, lost_fields = _updated_records(original, cloud, kept)
        wanted_scales = _scales_after_move(layout.header.scales, original.points, cloud.points)
    else:
        fields = {name: values[kept] for name, values in cloud.fields.items()}
        layout, records, changed, lost_fields = _new_records(fields, len(points))
        layout = georeference.with_standard_time(layout, bool(cloud.standard_gps_time))
        held = [CRS_PART] if cloud.crs else []
        lost_fields += [part for part in cloud.native_parts if part not in held]
        wanted_scales = _new_scales(low, high)

    scales, offsets = _fit_to_int32(wanted_scales, layout.header.offsets, low, high)
    for rows in blocks(len(points)):
        steps = np.rint((points[rows] - offsets) / scales)
        for axis, name in enumerate("XYZ"):
            records[name][rows] = steps[:, axis]

    layout, lost = georeference.with_crs(layout, cloud)
    dropped = len(cloud) - len(points)
    if dropped:
        lost.append(f"{dropped:,} of {len(cloud):,} rows (NaN or Inf; later rows move up)")
    if (scales != wanted_scales).any():
        step = np.abs(scales).max()
        lost.append(f"detail finer than {step:g} (the points span too much for 32 bits)")
    lost += lost_fields
    if any(record.is_spatial_index for record in layout.records):
        lost.append("the spatial index")

    vlrs = [vlr for vlr in _still_valid(layout.vlrs, changed) if vlr.id != LASZIP]
    layout = replace(layout, vlrs=vlrs, evlrs=_still_valid(layout.evlrs, changed))
    _write_file(file, layout, records, scales, offsets, compressed=variant == "laz")
    return lost


def _storable(points: Array) -> Array:
    """Which rows LAS can hold."""
    return np.asarray((np.abs(points.astype("f8")) < 1e30).all(axis=1))


def _updated_records(
    original: Original, cloud: Cloud, kept: slice | Array
) -> tuple[Array, set[str], list[str]]:
    """The file's records with the cloud's fields; the dimensions that changed; the fields lost."""
    records = original.records[kept].copy()
    changed = set()
    lost = []
    for name, values in cloud.fields.items():
        if values is original.fields.get(name):
            continue
        dimension = original.dimension_of.get(name, name)
        changed.add(dimension)
        if not dimensions.store(records, original.point_format, dimension, values[kept]):
            was_read = name in original.fields
            lost.append(f"the new {name} (the old values stay)" if was_read else name)
    return records, changed, lost


def _new_records(fields: dict[str, Array], count: int) -> tuple[Layout, Array, set[str], list[str]]:
    """For another format's fields: a layout, records, the dimensions set, and the fields lost."""
    point_format, values, lost = dimensions.from_fields(fields)
    records = np.zeros(count, point_format.dtype())
    records["bit_fields"] = 0x11  # return 1 of 1
    for name, column in values.items():
        if not dimensions.store(records, point_format, name, column):
            lost.append(name)
    return header.new_layout(point_format), records, set(values), lost


def _still_valid(records: list[Record], changed: set[str]) -> list[Record]:
    """Without spatial indexes, and without the value ranges of the changed dimensions."""
    return [record.without_ranges(changed) for record in records if not record.is_spatial_index]


def _write_file(
    file: BinaryIO, layout: Layout, records: Array, scales: Array, offsets: Array, compressed: bool
) -> None:
    """Write from front to back, which also works on a pipe; laspy's writer needs to seek."""
    vlrs = [*layout.vlrs, laz.laszip_record(layout)] if compressed else layout.vlrs
    start = len(layout.stored_header) + sum(map(len, vlrs)) + len(layout.padding)
    body = laz.compress(records, vlrs[-1], start) if compressed else records.view("u1").data
    layout = replace(layout, vlrs=vlrs, count=len(records), body=slice(start, start + len(body)))
    head = header.header_bytes(layout, records, scales, offsets)
    # lazrs garbles the waveform packets of formats 9 and 10 when the scanner channel changes.
    if compressed and layout.format_id >= 9:
        read_back = laz.decompress(head + body, layout)
        if not np.array_equal(read_back, records.view("u1")):
            raise InputError(
                "the LAZ compressor would damage these points' waveform packets; write LAS"
            )
    file.write(head)
    for block in blocks(len(body), 1 << 24):
        file.write(body[block])
    for evlr in layout.evlrs:
        file.write(bytes(evlr))


def _new_scales(low: Array, high: Array) -> Array:
    """A power of ten: at most a ten-millionth of the box's longest side, and at most 0.0001."""
    side = max(float((high - low).max()), 1e-20) if (high > low).any() else 1.0
    exponent = min(math.floor(math.log10(side)) - 7, -4)
    return np.full(3, 10.0**exponent)


def _scales_after_move(scales: Array, before: Array, after: Array) -> Array:
    """The file's own scales, unless the move would lose detail that they held."""
    stride = max(len(before) // 10_000, 1)
    storable = _storable(after[::stride])
    before = before[::stride][storable]
    after = after[::stride][storable]
    if len(before) == 0:
        return scales
    before = before - before[0]
    after = after - after[0]
    axis_unchanged = (np.abs(after - before) <= np.abs(scales) / 2).all(axis=0)
    if axis_unchanged.all() or not before.any() or not after.any():
        return scales

    # Axes that rotate into each other need the finest of their steps.
    mixed = slice(2 if axis_unchanged[2] else 3)
    finer = np.abs(scales)
    finer[mixed] = finer[mixed].min()
    size_ratio = np.linalg.norm(after) / np.linalg.norm(before)
    if 1e-30 < size_ratio < 0.5:
        finer *= 10.0 ** math.floor(math.log10(size_ratio) + 1e-3)
    return finer


def _fit_to_int32(scales: Array, offsets: Array, low: Array, high: Array) -> tuple[Array, Array]:
    """Where the box does not fit, try a round offset near its centre, and then a coarser scale."""
    scales, offsets = scales.copy(), offsets.copy()
    for axis in range(3):
        ends = np.array([low[axis], high[axis]])
        while _overflows(ends, scales[axis], offsets[axis]):
            unit = abs(scales[axis]) * 1e6
            offsets[axis] = float(f"{round(ends.mean() / unit) * unit:.15g}")
            if _overflows(ends, scales[axis], offsets[axis]):
                scales[axis] = float(f"{scales[axis] * 10:.15g}")
    return scales, offsets


def _overflows(values: Array, scale: float, offset: float) -> bool:
    return bool(np.abs(values - offset).max() > _MOST_STEPS * abs(scale))
