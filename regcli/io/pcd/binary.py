"""The body of a binary PCD, row after row, and of a compressed one, field after field."""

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
from regcli.io.pcd.header import PADDING, Header, record_type, too_much_data, truncated

_PIECE = 1 << 22
_LZF_MAX_RATIO = 88  # three bytes can stand for 264
_SIZES = struct.Struct("<II")  # compressed, then not


def read_rows(data: Buffer, at: int, header: Header) -> Array:
    """Records that are a view of `data`."""
    if (found := (len(data) - at) // header.row_size) < header.points:
        raise truncated(header, found)
    _check_rest(data, at + header.points * header.row_size)
    return np.frombuffer(data, record_type(header.fields), header.points, at)


def read_compressed(data: Buffer, at: int, header: Header) -> dict[str, Array]:
    start = at + _SIZES.size
    stored, size = _SIZES.unpack_from(data, at) if start <= len(data) else (0, 0)
    if start + stored > len(data):
        raise InputError(
            f"the file is truncated: {start + stored - len(data):,} bytes are missing; copy it again"
        )
    _check_rest(data, start + stored)
    padded = (
        size == header.points * header.row_size
    )  # PCL leaves padding out, and other writers keep it
    fields = [field for field in header.fields if padded or field.name != PADDING]
    if size != (expected := header.points * sum(field.size for field in fields)):
        raise InputError(
            f"the compressed data holds {size:,} bytes and the header's {header.points:,} points need {expected:,}; "
            "the file is damaged or truncated, or its header is wrong"
        )
    check_unpacked(size)
    raw = _decompress(data[start : start + stored], size)
    parts = np.split(raw, np.cumsum([header.points * field.size for field in fields[:-1]]))
    return {
        f.name: part.view(f.type).reshape(-1, f.length)
        for f, part in zip(fields, parts, strict=True)
    }


def _decompress(packed: bytes, size: int) -> Array:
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


def _check_rest(data: Buffer, end: int) -> None:
    """PCL leaves zeros after the data, and editors a newline."""
    if any(data[at : at + _PIECE].strip(b"\0\r\n") for at in range(end, len(data), _PIECE)):
        raise too_much_data(f"{len(data) - end:,} more bytes")


def write_rows(file: BinaryIO, header: Header, columns: list[Array]) -> None:
    dtype = record_type(header.fields)
    for rows in blocks(header.points, max(_PIECE // header.row_size, 1)):
        records = np.empty(rows.stop - rows.start, dtype)
        for index, column in enumerate(columns):
            records[f"f{index}"] = column[rows]
        file.write(records.view(np.uint8).data)


def compressed(header: Header, columns: list[Array]) -> list[bytes]:
    """The whole body, which starts with its own size."""
    size = header.points * header.row_size
    if size + size // 31 >= 1 << 32:
        raise InputError(
            f"a compressed PCD holds about 4 GB, and this is {size / 1e9:.1f} GB; use --encoding binary"
        )
    pieces = (
        np.ascontiguousarray(column[rows], field.type).reshape(-1).view(np.uint8)
        for field, column in zip(header.fields, columns, strict=True)
        for rows in blocks(header.points, max(_PIECE // field.size, 1))
    )
    # LZF streams can be joined. Data that does not compress grows by one byte in 32.
    parts = [lzf.compress(piece.tobytes(), len(piece) + len(piece) // 32 + 16) for piece in pieces]
    return [_SIZES.pack(sum(map(len, parts)), size), *parts]
