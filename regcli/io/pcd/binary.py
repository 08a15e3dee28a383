"""Binary PCD bodies hold row after row. Compressed ones hold field after field, packed with LZF."""

from __future__ import annotations

import contextlib
import struct
from typing import BinaryIO

import lzf
import numpy as np

from regcli.core.arrays import Array, blocks
from regcli.core.errors import InputError
from regcli.io.files import Buffer
from regcli.io.limits import check_unpacked
from regcli.io.pcd.header import PADDING, Header, too_much_data, truncated

_CHUNK_BYTES = 1 << 22
_COMPRESSED_SIZES = struct.Struct("<II")  # compressed, then uncompressed
_LZF_MAX_RATIO = 88  # three bytes can stand for 264


def view_binary_rows(data: Buffer, start: int, header: Header) -> Array:
    rows_found = (len(data) - start) // header.row_size
    if rows_found < header.points:
        raise truncated(header, rows_found)
    _check_nothing_follows(data, start + header.points * header.row_size)
    return np.frombuffer(data, header.record_type(), header.points, start)


def read_compressed(data: Buffer, start: int, header: Header) -> dict[str, Array]:
    packed_start = start + _COMPRESSED_SIZES.size
    packed_size = size = 0
    if packed_start <= len(data):
        packed_size, size = _COMPRESSED_SIZES.unpack_from(data, start)
    end = packed_start + packed_size
    if end > len(data):
        raise InputError(
            f"the file is truncated: {end - len(data):,} bytes are missing; copy it again"
        )
    _check_nothing_follows(data, end)

    # PCL leaves padding out, and other writers keep it.
    has_padding = size == header.points * header.row_size
    fields = [field for field in header.fields if has_padding or field.name != PADDING]
    field_sizes = [header.points * field.size for field in fields]
    if size != sum(field_sizes):
        raise InputError(
            f"the compressed data holds {size:,} bytes and the header's {header.points:,} points "
            f"need {sum(field_sizes):,}; the file is damaged or truncated, or its header is wrong"
        )
    check_unpacked(size)
    raw = _decompress(np.frombuffer(data, np.uint8, packed_size, packed_start), size)
    parts = np.split(raw, np.cumsum(field_sizes[:-1]))
    return {
        field.name: part.view(field.type).reshape(-1, field.length)
        for field, part in zip(fields, parts, strict=True)
    }


def _decompress(packed: Array, size: int) -> Array:
    raw = None
    if size <= _LZF_MAX_RATIO * len(packed):  # checked first, as the library allocates `size` bytes
        with contextlib.suppress(ValueError):
            raw = lzf.decompress(packed, size)  # None if the data unpacks to more
    if raw is None or len(raw) != size:
        raise InputError(
            f"the compressed data is damaged: it does not unpack to its {size:,} bytes; "
            "copy the file again"
        )
    return np.frombuffer(raw, np.uint8)


def _check_nothing_follows(data: Buffer, end: int) -> None:
    """Allows the zeros that PCL leaves after the data, and an editor's newline."""
    for start in range(end, len(data), _CHUNK_BYTES):
        if data[start : start + _CHUNK_BYTES].strip(b"\0\r\n"):
            raise too_much_data(f"{len(data) - end:,} more bytes")


def write_binary_rows(file: BinaryIO, header: Header, columns: list[Array]) -> None:
    dtype = header.record_type()
    for rows in blocks(header.points, max(_CHUNK_BYTES // header.row_size, 1)):
        records = np.empty(rows.stop - rows.start, dtype)
        for index, column in enumerate(columns):
            records[f"f{index}"] = column[rows]
        file.write(records.view(np.uint8).data)


def compressed_body(header: Header, columns: list[Array]) -> list[bytes]:
    """The two sizes, then LZF streams, which end to end are one stream."""
    size = header.points * header.row_size
    if size + size // 31 >= 1 << 32:
        raise InputError(
            f"a compressed PCD holds about 4 GB, and this is {size / 1e9:.1f} GB; "
            "use --encoding binary"
        )
    streams = []
    for field, column in zip(header.fields, columns, strict=True):
        for rows in blocks(header.points, max(_CHUNK_BYTES // field.size, 1)):
            raw = column[rows].astype(field.type, copy=False).tobytes()
            # Data that does not compress grows by one byte in 32.
            streams.append(lzf.compress(raw, len(raw) + len(raw) // 32 + 16))
    return [_COMPRESSED_SIZES.pack(sum(map(len, streams)), size), *streams]
