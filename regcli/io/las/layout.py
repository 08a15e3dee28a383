"""The parts of a LAS file around its points, kept as bytes so that they are written back exactly as they came."""

from __future__ import annotations

import io
import struct
from dataclasses import dataclass
from typing import Any

import numpy as np

from regcli.core.arrays import Array
from regcli.core.errors import InputError
from regcli.io.files import Buffer
from regcli.io.limits import MOST_FIELDS

LASZIP = (b"laszip encoded", 22204)
EXTRA_BYTES = (b"LASF_Spec", 4)
_HEADER_SIZES = {0: 227, 1: 227, 2: 227, 3: 235, 4: 375, 5: 393}  # by minor version
_RECORD_SIZES = (20, 28, 26, 34, 57, 63, 30, 36, 38, 59, 67)  # by point format


@dataclass(frozen=True)
class Layout:
    header: bytes
    vlrs: list[bytes]  # each with its own 54-byte header
    padding: bytes  # between the VLRs and the points
    evlrs: list[bytes]  # each with its own 60-byte header
    waveform: int | None  # which EVLR holds the waveform samples
    count: int
    body: slice  # where the points are in the file

    @property
    def minor(self) -> int:
        return self.header[25]

    @property
    def format_id(self) -> int:
        return self.header[104] & 0x3F

    @property
    def compressed(self) -> bool:
        return bool(self.header[104] & 0xC0)

    @property
    def record_size(self) -> int:
        return int.from_bytes(self.header[105:107], "little")

    @property
    def extra_size(self) -> int:
        return self.record_size - _RECORD_SIZES[self.format_id]

    @property
    def scales(self) -> Array:
        return np.frombuffer(self.header, "<f8", 3, 131)

    @property
    def offsets(self) -> Array:
        return np.frombuffer(self.header, "<f8", 3, 155)


def damaged(why: str) -> InputError:
    return InputError(f"the LAS file is damaged: {why}; copy or export it again")


def truncated(why: str) -> InputError:
    return InputError(f"the file is truncated: {why}; copy it again")


def identity(record: bytes) -> tuple[bytes, int]:
    """The user and the number of a VLR or EVLR."""
    return record[2:18].split(b"\0")[0], int.from_bytes(record[18:20], "little")


def parse(data: Buffer) -> Layout:
    if len(data) < _HEADER_SIZES[0]:
        raise truncated("it ends inside the LAS header")
    if data[24] != 1 or (minor := data[25]) not in _HEADER_SIZES:
        raise InputError(
            f"the header gives LAS version {data[24]}.{data[25]}; export the file as LAS 1.0 to 1.5"
        )
    size, start, vlr_count, format_id, record_size, count = struct.unpack_from("<HIIBHI", data, 94)
    if not _HEADER_SIZES[minor] <= size <= start:
        raise damaged(f"its header has {size} bytes and its points start at byte {start:,}")
    if start > len(data):
        raise truncated(f"the points start at byte {start:,} of {len(data):,}")
    if format_id & 0x3F >= len(_RECORD_SIZES) or record_size < _RECORD_SIZES[format_id & 0x3F]:
        raise damaged(
            f"there is no point format {format_id & 0x3F} with records of {record_size} bytes"
        )
    vlrs = _records(data, size, start, vlr_count, extended=False)
    waveform_at = struct.unpack_from("<Q", data, 227)[0] if minor >= 3 and data[6] & 2 else 0
    end, evlr_count = waveform_at, int(waveform_at > 0)
    if minor >= 4:
        evlr_at, listed, long_count = struct.unpack_from("<QIQ", data, 235)
        if count and long_count and count != long_count:
            raise damaged(f"its two point counts are {count:,} and {long_count:,}")
        count = long_count or count
        if listed:
            end, evlr_count = evlr_at, listed
    if evlr_count and end < start:
        raise damaged("its extended records start before its points")
    evlrs = _records(data, end, len(data), evlr_count, extended=True)
    starts = [end + at for at in np.cumsum([0, *map(len, evlrs)]).tolist()[:-1]]
    layout = Layout(
        data[:size],
        vlrs,
        data[size + sum(map(len, vlrs)) : start],
        evlrs,
        starts.index(waveform_at) if waveform_at in starts else None,
        count,
        slice(start, end if evlrs else len(data)),
    )
    if not (
        (np.abs([layout.scales, layout.offsets]) < 1e100).all()
        and (np.abs(layout.scales) > 1e-100).all()
    ):
        raise damaged(
            f"its scales are {layout.scales.tolist()} and its offsets {layout.offsets.tolist()}"
        )
    return layout


def _records(data: Buffer, at: int, end: int, count: int, extended: bool) -> list[bytes]:
    records: list[bytes] = []
    head, width = (60, 8) if extended else (54, 2)
    for _ in range(count):
        if (
            at + head > end
            or (stop := at + head + int.from_bytes(data[at + 20 : at + 20 + width], "little")) > end
        ):
            raise (
                truncated("it ends before its extended records do")
                if extended
                else damaged("a VLR is too long")
            )
        if len(records) == 16 * MOST_FIELDS:
            raise damaged(f"it declares {count:,} header records")
        records.append(data[at:stop])
        at = stop
    return records


def point_format(layout: Layout) -> tuple[Any, bool]:
    """laspy's description of a record, and whether the extra bytes' own description could be used."""
    import laspy

    result = laspy.PointFormat(layout.format_id)
    described = [v[54:] for v in layout.vlrs if identity(v) == EXTRA_BYTES]
    described += [v[60:] for v in layout.evlrs if identity(v) == EXTRA_BYTES]
    understood = True
    if described and layout.extra_size:
        try:
            vlr = laspy.vlrs.known.ExtraBytesVlr()
            vlr.parse_record_data(described[0])
            for entry in vlr.extra_bytes_structs:
                entry.description = b""  # laspy insists on UTF-8 here
            for entry, dimension in zip(
                vlr.extra_bytes_structs, vlr.type_of_extra_dims(), strict=True
            ):
                if (
                    entry.data_type == 0
                ):  # its options are a count of bytes, which laspy reads as flags too
                    dimension.scales = dimension.offsets = None
                result.add_extra_dimension(dimension)
            understood = result.dtype().itemsize == result.size <= layout.record_size
        except Exception:  # laspy raises many kinds on a bad type or name
            understood = False
        if not understood:
            result = laspy.PointFormat(layout.format_id)
    return result, understood


def record_type(layout: Layout, described: Any) -> np.dtype[Any]:
    """Bytes that nothing describes become one last field."""
    known = described.dtype()
    name = "extra_bytes"
    while name in known.names:
        name += "_"
    rest = layout.record_size - known.itemsize
    return np.dtype([(n, known[n]) for n in known.names] + [(name, "u1", (rest,))] * (rest > 0))


def fresh(described: Any) -> Layout:
    """LAS 1.4 around points that came from another format."""
    import laspy

    header = laspy.LasHeader(version="1.4", point_format=described)
    header.generating_software = "regcli"
    header.global_encoding.wkt = True  # point formats 6 and up require the bit
    header.write_to(stream := io.BytesIO())
    return parse(stream.getvalue())


def without_ranges(record: bytes, names: set[str], head: int) -> bytes:
    """An extra-bytes record that no longer claims a minimum and a maximum for these fields."""
    if identity(record) != EXTRA_BYTES:
        return record
    edited = bytearray(record)
    for at in range(head, len(record) - 191, 192):
        if (
            record[at + 2]
            and record[at + 4 : at + 36].split(b"\0")[0].decode(errors="replace") in names
        ):
            edited[at + 3] &= ~0b110
    return bytes(edited)


def header_for(layout: Layout, records: Array, scales: Array, offsets: Array) -> bytes:
    """The header, with everything that depends on the points or on the place of a part brought up to date."""
    header, count, start = bytearray(layout.header), len(records), layout.body.start
    if layout.minor < 4 and count >= 1 << 32:
        raise InputError(f"LAS 1.{layout.minor} cannot hold {count:,} points; write PLY")
    struct.pack_into("<IIB", header, 96, start, len(layout.vlrs), layout.format_id)
    header[104] |= 0x80 * any(identity(v) == LASZIP for v in layout.vlrs)
    returns = np.bincount(
        records["bit_fields"] & (15 if layout.format_id >= 6 else 7), minlength=16
    )[1:].tolist()
    legacy = layout.minor < 4 or (any(header[107:111]) and layout.format_id < 6 and count < 1 << 32)
    struct.pack_into("<6I", header, 107, *([count, *returns[:5]] if legacy else [0] * 6))
    ends = (
        np.array([[records[axis].max(), records[axis].min()] for axis in "XYZ"]) * scales[:, None]
        + offsets[:, None]
    )
    struct.pack_into("<12d", header, 131, *scales, *offsets, *np.sort(ends)[:, ::-1].ravel())
    if layout.waveform is not None:
        struct.pack_into(
            "<Q", header, 227, layout.body.stop + sum(map(len, layout.evlrs[: layout.waveform]))
        )
    if layout.minor >= 4:
        first = layout.body.stop if layout.evlrs else 0
        struct.pack_into("<QI16Q", header, 235, first, len(layout.evlrs), count, *returns)
    return bytes(header)
