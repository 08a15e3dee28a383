"""LAS and LAZ as a `Cloud`. laspy describes the records; all that a move does not touch is kept byte for byte."""

from __future__ import annotations

from dataclasses import replace
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from regcli.core.arrays import Array, blocks, bounds
from regcli.core.cloud import Cloud
from regcli.core.errors import InputError
from regcli.core.fields import mapped
from regcli.core.sim3 import Sim3
from regcli.io.arrays import no_points
from regcli.io.files import Buffer
from regcli.io.hints import Hints
from regcli.io.las import dimensions, laz, steps
from regcli.io.las import layout as parts
from regcli.io.las.layout import EXTRA_BYTES, LASZIP, Layout, identity

_WAVEFORM_DIRECTION = ["x_t", "y_t", "z_t"]


class Original(NamedTuple):
    layout: Layout
    described: Any  # laspy's point format
    records: Array
    points: Array
    fields: dict[str, Array]  # as read, to tell which have changed
    sources: dict[str, str]  # the dimension behind each


class _WithWaveforms(Cloud):
    def moved(self, transform: Sim3) -> Cloud:
        """A waveform's direction is a length per picosecond, so it turns and grows."""
        cloud = super().moved(transform)
        if np.array_equal(transform.linear, np.eye(3)):
            return cloud
        fields = dict(cloud.fields)
        for name in _WAVEFORM_DIRECTION:
            fields.setdefault(name, np.zeros(len(cloud), "f4"))
        turned = mapped(fields, _WAVEFORM_DIRECTION, lambda rows: rows @ transform.linear.T)
        return replace(cloud, fields=fields | turned)


def read(data: Buffer, hints: Hints) -> Cloud:
    layout = parts.parse(data)
    room, notes = layout.body.stop - layout.body.start, []
    spare = 0 if layout.compressed else room // layout.record_size - layout.count
    if layout.count == 0:
        if spare:
            raise parts.damaged(
                f"its header declares no points, though there is data for {spare:,}"
            )
        raise no_points()
    if spare < 0:
        raise parts.truncated(
            f"it holds {layout.count + spare:,} of the {layout.count:,} points that it declares"
        )
    if spare:
        notes.append(
            f"data for {spare:,} more points than the header declares was not read; export the file again"
        )
    described, understood = parts.point_format(layout)
    if not understood:
        notes.append(
            "the description of the extra bytes is damaged, so they are kept as one field, extra_bytes"
        )
    dtype = parts.record_type(layout, described)
    if layout.compressed:
        records = laz.decompress(data, layout).view(dtype)
    else:
        records = np.frombuffer(data, dtype, layout.count, layout.body.start)
    points = np.empty((layout.count, 3))
    for rows in blocks(layout.count):
        for axis, name in enumerate("XYZ"):
            points[rows, axis] = records[name][rows] * layout.scales[axis] + layout.offsets[axis]
    if layout.compressed and _outside_its_box(points, layout):
        notes.append(
            "points lie outside the header's bounds; LAZ has no checksum, so the file may be damaged"
        )
    cloud = Cloud(points, format="laz" if layout.compressed else "las", notes=tuple(notes))
    if not hints.whole:
        return cloud
    fields, sources = dimensions.decode(records, described)
    names = [
        _name(v) for v in layout.vlrs + layout.evlrs if identity(v) not in (LASZIP, EXTRA_BYTES)
    ]
    original = Original(layout, described, records, points, dict(fields), sources)
    if described.has_waveform_packet and any(
        sources.get(name) == name for name in _WAVEFORM_DIRECTION
    ):
        cloud = _WithWaveforms(**vars(cloud))
    return replace(cloud, fields=fields, native=original, native_parts=tuple(dict.fromkeys(names)))


def _outside_its_box(points: Array, layout: Layout) -> bool:
    high, low = np.frombuffer(layout.header, "<f8", 6, 179).reshape(3, 2).T
    least, most, _ = bounds(points)
    slack = 2 * np.abs(layout.scales) + 0.01 * (most - least)
    return bool((low < high).any() and ((least + slack < low) | (most - slack > high)).any())


def _is_index(record: bytes) -> bool:
    """These point into the compressed data or describe where points were, so a rewrite makes them wrong."""
    return identity(record)[0] == b"copc" or identity(record) == (b"LAStools", 30)


def _name(record: bytes) -> str:
    user, number = identity(record)
    if user == b"LASF_Projection" or (user, number) == (b"liblas", 2112):
        return "the coordinate reference system"
    printable = "".join(chr(c) if 32 <= c < 127 else "?" for c in user)
    return "the spatial index" if _is_index(record) else f"the LAS record {printable} {number}"


def write(file: BinaryIO, cloud: Cloud, encoding: str | None) -> list[str]:
    held = np.concatenate(
        [(np.abs(cloud.points[r].astype("f8")) < 1e30).all(axis=1) for r in blocks(len(cloud))]
    )
    if not held.any():
        raise InputError(
            "LAS cannot hold NaN, Inf or values from 1e30 up, and every row has one; write PLY or NPY"
        )
    kept = slice(None) if held.all() else held
    points, fields = (
        cloud.points[kept],
        {name: values[kept] for name, values in cloud.fields.items()},
    )
    low, high, _ = bounds(points)
    own = cloud.native
    if isinstance(own, Original) and len(own.records) == len(cloud):
        layout, records = own.layout, own.records[kept].copy()
        changed = [
            name for name, values in cloud.fields.items() if values is not own.fields.get(name)
        ]
        lost = [
            n
            for n in changed
            if not dimensions.store(records, own.described, own.sources.get(n, n), fields[n])
        ]
        lost = [
            f"the new {name} (the old values stay)" if name in own.fields else name for name in lost
        ]
        stale = {own.sources.get(name, name) for name in changed}
        wanted = steps.moved_scales(layout.scales, own.points, cloud.points)
    else:
        described, values, lost = dimensions.plan(fields)
        layout, records, stale = (
            parts.fresh(described),
            np.zeros(len(points), described.dtype()),
            set(values),
        )
        records["bit_fields"] = 0x11  # the first of one return
        lost += [
            name
            for name, column in values.items()
            if not dimensions.store(records, described, name, column)
        ]
        lost += cloud.native_parts
        wanted = steps.fresh_scales(low, high)
    scales, offsets = steps.fitted(wanted, layout.offsets, low, high)
    for rows in blocks(len(points)):
        for name, column in zip("XYZ", np.rint((points[rows] - offsets) / scales).T, strict=True):
            records[name][rows] = column
    if (scales != wanted).any():
        lost.insert(
            0, f"detail finer than {np.abs(scales).max():g} (the points span too much for 32 bits)"
        )
    if dropped := len(cloud) - len(points):
        lost.insert(0, f"{dropped:,} of {len(cloud):,} rows (NaN or Inf; later rows move up)")
    if any(map(_is_index, layout.vlrs + layout.evlrs)):
        lost.append("the spatial index")
    _write_parts(file, _current(layout, stale), records, scales, offsets, encoding == "laz")
    return lost


def _current(layout: Layout, stale: set[str]) -> Layout:
    """Without the records that no longer hold."""
    vlrs = [
        parts.without_ranges(v, stale, 54)
        for v in layout.vlrs
        if identity(v) != LASZIP and not _is_index(v)
    ]
    kept = [i for i, record in enumerate(layout.evlrs) if not _is_index(record)]
    evlrs = [parts.without_ranges(layout.evlrs[i], stale, 60) for i in kept]
    waveform = next((place for place, i in enumerate(kept) if i == layout.waveform), None)
    return replace(layout, vlrs=vlrs, evlrs=evlrs, waveform=waveform)


def _write_parts(
    file: BinaryIO, layout: Layout, records: Array, scales: Array, offsets: Array, packed: bool
) -> None:
    vlrs = [*layout.vlrs, laz.laszip_record(layout)] if packed else layout.vlrs
    start = len(layout.header) + sum(map(len, vlrs)) + len(layout.padding)
    body = laz.compress(records, vlrs[-1], start) if packed else records.view("u1").data
    layout = replace(layout, vlrs=vlrs, body=slice(start, start + len(body)))
    head = b"".join([parts.header_for(layout, records, scales, offsets), *vlrs, layout.padding])
    # lazrs garbles the waveform packets of these formats when the scanner channel changes.
    if (
        packed
        and layout.format_id >= 9
        and not np.array_equal(
            laz.decompress(head + body, replace(layout, count=len(records))), records.view("u1")
        )
    ):
        raise InputError(
            "the LAZ compressor would damage these points' waveform packets; write LAS"
        )
    file.write(head)
    for some in blocks(len(body), 1 << 24):
        file.write(body[some])
    file.write(b"".join(layout.evlrs))
