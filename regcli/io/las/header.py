"""Everything in a LAS file but its points: the header, the VLRs and the EVLRs.

laspy parses and writes the header, and describes the point records. The variable-length records
(VLRs before the points, extended ones after them) stay as bytes, because laspy does not write them
back as it read them: it shortens full-length names and re-encodes the records that it knows.
"""

from __future__ import annotations

import copy
import io
import struct
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate
from typing import Any

import laspy
import numpy as np

from regcli.core.arrays import Array
from regcli.core.crs import CRS_PART
from regcli.core.errors import InputError
from regcli.io.files import Buffer
from regcli.io.limits import MOST_FIELDS

# A record's user ID and record ID.
LASZIP = (b"laszip encoded", 22204)
EXTRA_BYTES = (b"LASF_Spec", 4)
PROJECTION = b"LASF_Projection"  # the user ID of the coordinate system's records

_HEADER_SIZES = {0: 227, 1: 227, 2: 227, 3: 235, 4: 375, 5: 393}  # by minor version
_VLR_HEADER_SIZE = 54
_EVLR_HEADER_SIZE = 60
_EXTRA_BYTES_ENTRY_SIZE = 192

# Byte positions in the header.
_MAJOR_VERSION = 24
_MINOR_VERSION = 25
_NAMES_AND_DATE = slice(26, 94)  # the system, the software, and the day of creation
_HEADER_SIZE = 94
_POINTS_START = 96
_VLR_COUNT = 100
_POINT_FORMAT = 104
_LEGACY_COUNTS = 107


@dataclass(frozen=True)
class Record:
    """A VLR or an EVLR."""

    header: bytes
    payload: bytes

    def __len__(self) -> int:
        return len(self.header) + len(self.payload)

    def __bytes__(self) -> bytes:
        return self.header + self.payload

    @property
    def id(self) -> tuple[bytes, int]:
        user = self.header[2:18].split(b"\0")[0]
        return user, int.from_bytes(self.header[18:20], "little")

    @property
    def is_spatial_index(self) -> bool:
        """An index holds the positions of points or of their chunks, so a rewrite voids it."""
        return self.id[0] == b"copc" or self.id == (b"LAStools", 30)

    @property
    def is_crs(self) -> bool:
        return self.id[0] == PROJECTION or self.id == (b"liblas", 2112)

    @property
    def title(self) -> str:
        """What a warning calls this record."""
        user, number = self.id
        if self.is_crs:
            return CRS_PART
        if self.is_spatial_index:
            return "the spatial index"
        printable = "".join(chr(byte) if 32 <= byte < 127 else "?" for byte in user)
        return f"the LAS record {printable} {number}"

    def without_ranges(self, names: set[str]) -> Record:
        """This record, with no minimum or maximum claimed for the named extra dimensions."""
        if self.id != EXTRA_BYTES:
            return self
        payload = bytearray(self.payload)
        last_entry = len(payload) - _EXTRA_BYTES_ENTRY_SIZE
        for entry in range(0, last_entry + 1, _EXTRA_BYTES_ENTRY_SIZE):
            data_type, name = struct.unpack_from("<2xBx32s", payload, entry)
            if data_type and name.split(b"\0")[0].decode(errors="replace") in names:
                payload[entry + 3] &= ~0b110  # the options' "has minimum" and "has maximum" bits
        return Record(self.header, bytes(payload))


@dataclass(frozen=True)
class Layout:
    header: Any  # a laspy.LasHeader without VLRs
    stored_header: bytes
    vlrs: list[Record]
    padding: bytes  # between the VLRs and the points
    evlrs: list[Record]
    waveform: Record | None  # the EVLR that holds the waveform samples
    count: int  # of points
    body: slice  # where the points are in the file

    @property
    def format_id(self) -> int:
        return int(self.header.point_format.id)

    @property
    def compressed(self) -> bool:
        return bool(self.stored_header[_POINT_FORMAT] & 0xC0)

    @cached_property
    def record_size(self) -> int:
        return int(self.header.point_format.size)

    @cached_property
    def extra_size(self) -> int:
        return int(self.header.point_format.num_extra_bytes)

    @property
    def records(self) -> list[Record]:
        return self.vlrs + self.evlrs


def damaged(why: str) -> InputError:
    return InputError(f"the LAS file is damaged: {why}; copy or export it again")


def truncated(why: str) -> InputError:
    return InputError(f"the file is truncated: {why}; copy it again")


def read_layout(data: Buffer) -> Layout:
    """Parse a file's header and records, and check that they lie inside the file."""
    if len(data) < _HEADER_SIZES[0]:
        raise truncated("it ends inside the LAS header")
    major, minor = data[_MAJOR_VERSION], data[_MINOR_VERSION]
    if major != 1 or minor not in _HEADER_SIZES:
        raise InputError(
            f"the header gives LAS version {major}.{minor}; export the file as LAS 1.0 to 1.5"
        )
    size, start, vlr_count = struct.unpack_from("<HII", data, _HEADER_SIZE)
    if not _HEADER_SIZES[minor] <= size <= start:
        raise damaged(f"its header has {size} bytes and its points start at byte {start:,}")
    if start > len(data):
        raise truncated(f"the points start at byte {start:,} of {len(data):,}")

    stored_header = data[:size]
    header = _parse_header(stored_header)
    vlrs = _read_records(data, size, start, vlr_count, extended=False)
    padding = data[size + sum(map(len, vlrs)) : start]
    count = _point_count(header, stored_header)
    end, evlrs, waveform = _read_evlrs(data, header, start)

    scales, offsets = header.scales, header.offsets
    if not ((np.abs([scales, offsets]) < 1e100).all() and (np.abs(scales) > 1e-100).all()):
        raise damaged(f"its scales are {scales.tolist()} and its offsets {offsets.tolist()}")
    return Layout(header, stored_header, vlrs, padding, evlrs, waveform, count, slice(start, end))


def _parse_header(stored: bytes) -> Any:
    """laspy's view of the header alone. `header_bytes` restores what is hidden from it here."""
    plain = bytearray(stored)
    # laspy cannot write 1.0, which is laid out as 1.1; 1.5 only appends fields to 1.4.
    plain[_MINOR_VERSION] = min(max(stored[_MINOR_VERSION], 1), 4)
    # laspy fails on names that are not ASCII, and on dates such as day 0 of year 1.
    plain[_NAMES_AND_DATE] = bytes(len(stored[_NAMES_AND_DATE]))
    struct.pack_into("<II", plain, _POINTS_START, len(plain), 0)  # no VLRs follow
    try:
        return laspy.LasHeader.read_from(io.BytesIO(plain))
    except laspy.LaspyException:
        format_id, record_size = struct.unpack_from("<BH", stored, _POINT_FORMAT)
        raise damaged(
            f"there is no point format {format_id & 0x3F} with records of {record_size} bytes"
        ) from None


def _legacy_count(stored_header: bytes) -> int:
    """The 32-bit point count. From LAS 1.4 there is a 64-bit one too, and laspy reads only that."""
    return int.from_bytes(stored_header[_LEGACY_COUNTS : _LEGACY_COUNTS + 4], "little")


def _point_count(header: Any, stored_header: bytes) -> int:
    legacy, count = _legacy_count(stored_header), int(header.point_count)
    if legacy and count and legacy != count:
        raise damaged(f"its two point counts are {legacy:,} and {count:,}")
    return count or legacy


def _read_evlrs(
    data: Buffer, header: Any, points_start: int
) -> tuple[int, list[Record], Record | None]:
    """Where the points end, the EVLRs that follow them, and the one with the waveform samples."""
    waveform_start = 0
    if header.global_encoding.waveform_data_packets_internal:
        waveform_start = header.start_of_waveform_data_packet_record
    if header.number_of_evlrs:
        start, count = header.start_of_first_evlr, header.number_of_evlrs
    elif waveform_start:  # LAS 1.3 has this one EVLR, and no count
        start, count = waveform_start, 1
    else:
        return len(data), [], None
    if start < points_start:
        raise damaged("its extended records start before its points")
    evlrs = _read_records(data, start, len(data), count, extended=True)
    starts = accumulate(map(len, evlrs), initial=start)
    return start, evlrs, dict(zip(starts, evlrs, strict=False)).get(waveform_start)


def _read_records(data: Buffer, start: int, end: int, count: int, extended: bool) -> list[Record]:
    header_size = _EVLR_HEADER_SIZE if extended else _VLR_HEADER_SIZE
    records: list[Record] = []
    for _ in range(count):
        header = data[start : start + header_size]
        payload_size = int.from_bytes(header[20:-32], "little")  # a 32-byte description follows
        stop = start + header_size + payload_size
        if stop > end and extended:
            raise truncated("it ends before its extended records do")
        if stop > end:
            raise damaged("a VLR is too long")
        if len(records) == 16 * MOST_FIELDS:
            raise damaged(f"it declares {count:,} header records")
        records.append(Record(header, data[start + header_size : stop]))
        start = stop
    return records


def read_point_format(layout: Layout) -> Any | None:
    """laspy's point format with the extra dimensions; None if their description is damaged."""
    point_format = laspy.PointFormat(layout.format_id)
    description = next((record for record in layout.records if record.id == EXTRA_BYTES), None)
    if description is None or not layout.extra_size:
        return point_format
    try:
        vlr = laspy.vlrs.known.ExtraBytesVlr()
        vlr.parse_record_data(description.payload)
        for entry in vlr.extra_bytes_structs:
            entry.description = b""  # laspy insists on UTF-8 here
        for entry, dimension in zip(vlr.extra_bytes_structs, vlr.type_of_extra_dims(), strict=True):
            if entry.data_type == 0:
                # For raw bytes, `options` is their number. laspy also reads it as flags.
                dimension.scales = dimension.offsets = None
            point_format.add_extra_dimension(dimension)
        fits = point_format.dtype().itemsize == point_format.size <= layout.record_size
    except Exception:  # laspy raises many kinds on a bad type or name
        return None
    return point_format if fits else None


def record_dtype(layout: Layout, point_format: Any) -> np.dtype[Any]:
    """The type of a point record. Bytes that nothing describes become one last field."""
    described = point_format.dtype()
    members: list[Any] = [(name, described[name]) for name in described.names]
    undescribed = layout.record_size - described.itemsize
    if undescribed > 0:
        name = "extra_bytes"
        while name in described.names:
            name += "_"
        members.append((name, "u1", (undescribed,)))
    return np.dtype(members)


def new_layout(point_format: Any) -> Layout:
    """LAS 1.4, for points that came from another format."""
    header = laspy.LasHeader(version="1.4", point_format=point_format)
    header.generating_software = "regcli"
    header.global_encoding.wkt = True  # point formats 6 and up require the bit
    stream = io.BytesIO()
    header.write_to(stream)
    return read_layout(stream.getvalue())


def header_bytes(layout: Layout, records: Array, scales: Array, offsets: Array) -> bytes:
    """The header and the VLRs, with the counts, bounds and positions that these points have."""
    header = copy.copy(layout.header)
    minor, count = layout.stored_header[_MINOR_VERSION], len(records)
    if count > header.max_point_count():
        raise InputError(f"LAS 1.{minor} cannot hold {count:,} points; write PLY")

    return_numbers = records["bit_fields"] & (0b1111 if layout.format_id >= 6 else 0b111)
    by_return = np.bincount(return_numbers, minlength=16)[1:]
    header.point_count = count
    header.number_of_points_by_return = by_return
    header.scales = scales
    header.offsets = offsets
    extremes = np.array([[records[axis].min(), records[axis].max()] for axis in "XYZ"]).T
    header.mins, header.maxs = np.sort(extremes * scales + offsets, axis=0)  # a scale may be < 0
    header.are_points_compressed = any(vlr.id == LASZIP for vlr in layout.vlrs)
    header.extra_vlr_bytes = b"".join(map(bytes, layout.vlrs)) + layout.padding
    header.number_of_evlrs = len(layout.evlrs)
    header.start_of_first_evlr = layout.body.stop if layout.evlrs else 0
    if layout.waveform in layout.evlrs:
        before = layout.evlrs[: layout.evlrs.index(layout.waveform)]
        header.start_of_waveform_data_packet_record = layout.body.stop + sum(map(len, before))
    stream = io.BytesIO()
    header.write_to(stream)

    written = bytearray(stream.getvalue())
    written[:_HEADER_SIZE] = layout.stored_header[:_HEADER_SIZE]  # version, date, IDs and names
    struct.pack_into("<I", written, _VLR_COUNT, len(layout.vlrs))
    # laspy zeroes LAS 1.4's legacy counts, which older readers need.
    if _legacy_count(layout.stored_header) and layout.format_id < 6 and count < 1 << 32:
        struct.pack_into("<6I", written, _LEGACY_COUNTS, count, *by_return[:5])
    return bytes(written)
