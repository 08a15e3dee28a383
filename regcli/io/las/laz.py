"""LAZ through lazrs, laspy's compressor.

lazrs allocates whatever sizes a file declares, and a failed allocation aborts the process. laspy's
reader passes those sizes on unchecked, so lazrs is called from here, once they have been checked.
"""

from __future__ import annotations

import io
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np

from regcli.core.arrays import Array
from regcli.core.errors import InputError
from regcli.io.files import Buffer
from regcli.io.las.header import LASZIP, Layout, Record, damaged, truncated
from regcli.io.limits import check_unpacked

_MOST_POINTS_PER_BYTE = 10_000  # far more than identical points compress to
_LAYERS = {6: 9, 7: 10, 8: 11, 9: 10, 10: 12}  # by point format; each extra byte adds one
_TABLE_POINTER_SIZE = 8  # the compressed data starts with the position of the chunk table
_CHUNKS_PER_CALL = 64  # bounds the copy of compressed data that lazrs is given
_CHUNKS_PER_PART = 16  # a chunk is usually 50,000 points, and has a thread to itself
_UNDECODABLE = "its compressed points cannot be decoded"


class _Chunk(NamedTuple):
    points: int
    size: int  # in bytes, compressed


@contextmanager
def _lazrs() -> Iterator[Any]:
    """The lazrs module, with its errors and its Rust panics raised as `InputError`."""
    try:
        import lazrs
    except ImportError:
        raise InputError("LAZ needs a decompressor; run `pip install 'laspy[lazrs]'`") from None
    try:
        yield lazrs
    except BaseException as error:
        if isinstance(error, lazrs.LazrsError) or type(error).__name__ == "PanicException":
            raise damaged(_UNDECODABLE) from None
        raise


def laszip_record(layout: Layout) -> Record:
    """The VLR that describes how lazrs compresses this point format."""
    with _lazrs() as lazrs:
        vlr = lazrs.LazVlr.new_for_compression(layout.format_id, layout.extra_size)
    payload = vlr.record_data()
    return Record(struct.pack("<2x16sHH32s", *LASZIP, len(payload), b"lazrs"), payload)


def compress(records: Array, laszip: Record, start: int) -> memoryview:
    """The compressed points. They hold a position in the file, so they must go at `start`."""
    stream = io.BytesIO()
    stream.seek(start)
    with _lazrs() as lazrs:
        compressor = lazrs.ParLasZipCompressor(stream, lazrs.LazVlr(laszip.payload))
        compressor.compress_many(records.view("u1"))
        compressor.done()
    return stream.getbuffer()[start:]


def decompress(data: Buffer, layout: Layout) -> Array:
    """The point records, as bytes."""
    laszip, chunks = _checked_chunks(data, layout)
    check_unpacked(layout.count * layout.record_size)
    records = np.empty(layout.count * layout.record_size, "u1")
    target = 0
    for packed, batch, size in _batches(data, layout, chunks, _CHUNKS_PER_CALL):
        _unpack(packed, laszip, batch, records[target : target + size])
        target += size
    return records


def decompress_in_parts(data: Buffer, layout: Layout) -> Iterator[Array]:
    """The same bytes, a few chunks at a time."""
    laszip, chunks = _checked_chunks(data, layout)
    for packed, batch, size in _batches(data, layout, chunks, _CHUNKS_PER_PART):
        check_unpacked(size)
        records = np.empty(size, "u1")
        _unpack(packed, laszip, batch, records)
        yield records


def _batches(
    data: Buffer, layout: Layout, chunks: list[_Chunk], count: int
) -> Iterator[tuple[bytes, list[_Chunk], int]]:
    """`count` chunks at a time: their bytes, their entries, and the size that they unpack to."""
    start = layout.body.start + _TABLE_POINTER_SIZE
    for first in range(0, len(chunks), count):
        batch = chunks[first : first + count]
        end = start + sum(chunk.size for chunk in batch)
        yield data[start:end], batch, sum(chunk.points for chunk in batch) * layout.record_size
        start = end


def _unpack(packed: bytes, laszip: bytes, batch: list[_Chunk], records: Array) -> None:
    with _lazrs() as lazrs:
        lazrs.decompress_points_with_chunk_table(packed, laszip, records, batch)


def _checked_chunks(data: Buffer, layout: Layout) -> tuple[bytes, list[_Chunk]]:
    """The content of the LASzip record, and the chunks."""
    laszip = next((vlr.payload for vlr in layout.vlrs if vlr.id == LASZIP), None)
    if laszip is None:
        raise damaged("it is marked as compressed and has no LASzip record")
    size = layout.body.stop - layout.body.start
    if layout.count > _MOST_POINTS_PER_BYTE * size:
        raise truncated(f"{size:,} bytes cannot hold {layout.count:,} points")
    expected = laszip_record(layout).payload
    if _items(laszip) != _items(expected):
        raise damaged("its LASzip record does not match its point format")
    if laszip[:2] != expected[:2]:  # the kind of compressor
        raise InputError("this LAZ is damaged, or from before LASzip 2.0; unpack it with laszip")

    with _lazrs() as lazrs:
        chunks = _read_chunk_table(data, layout, lazrs, laszip)
    _check_chunks(data, layout, chunks)
    return laszip, chunks


def _items(laszip: bytes) -> list[bytes]:
    """The number of items in a point record, then each one's type and size (not its version)."""
    return [laszip[32:34], *(laszip[item : item + 4] for item in range(34, len(laszip), 6))]


def _read_chunk_table(data: Buffer, layout: Layout, lazrs: Any, laszip: bytes) -> list[_Chunk]:
    """The chunks, checked against the header's point count and the file's size."""
    first_chunk, end = layout.body.start + _TABLE_POINTER_SIZE, layout.body.stop
    table = int.from_bytes(data[layout.body.start : first_chunk], "little", signed=True)
    if table == -1:  # a writer that cannot seek puts the position at the end of the file
        table = int.from_bytes(data[-_TABLE_POINTER_SIZE:], "little", signed=True)
    if not first_chunk <= table <= end - 8:
        raise truncated("the table of compressed chunks at its end is missing")
    _version, chunk_count = struct.unpack_from("<II", data, table)
    # Every chunk starts with one uncompressed record.
    if chunk_count > (table - layout.body.start) // layout.record_size + 1:
        raise damaged("it declares more compressed chunks than it has room for")
    _check_stream(data, table + 8)

    vlr = lazrs.LazVlr(laszip)
    try:
        entries = lazrs.read_chunk_table_only(io.BytesIO(data[table:end]), vlr)
    except lazrs.LazrsError:
        raise truncated("the table of compressed chunks at its end is incomplete") from None
    chunks = [_Chunk(*entry) for entry in entries]
    if not vlr.uses_variable_size_chunks():  # the table then has only the sizes in bytes
        full = vlr.chunk_size()
        chunks = [
            _Chunk(min(full, layout.count - index * full), chunk.size)
            for index, chunk in enumerate(chunks)
        ]
    while chunks and chunks[-1].points == 0 and chunks[-1].size < layout.record_size:
        chunks.pop()  # some writers end with an empty chunk

    any_empty = any(chunk.points <= 0 or chunk.size < layout.record_size for chunk in chunks)
    if any_empty or sum(chunk.points for chunk in chunks) != layout.count:
        raise damaged(
            f"its compressed chunks do not hold the {layout.count:,} points that it declares"
        )
    if sum(chunk.size for chunk in chunks) > table - first_chunk:
        raise damaged("its compressed chunks are longer than the file")
    return chunks


def _check_chunks(data: Buffer, layout: Layout, chunks: list[_Chunk]) -> None:
    """A chunk has one uncompressed record, and then one coded stream or several layers."""
    start = layout.body.start + _TABLE_POINTER_SIZE
    for chunk in chunks:
        if layout.format_id in _LAYERS:
            _check_layers(data, start + layout.record_size, layout, chunk)
        else:
            _check_stream(data, start + layout.record_size)
        start += chunk.size


def _check_layers(data: Buffer, start: int, layout: Layout, chunk: _Chunk) -> None:
    """The layers, each a coded stream, follow the chunk's point count and their own sizes."""
    counts = struct.Struct(f"<{1 + _LAYERS[layout.format_id] + layout.extra_size}I")
    mismatch = "a compressed chunk disagrees with the table of chunks"
    room = chunk.size - layout.record_size - counts.size
    if room < 0:
        raise damaged(mismatch)
    points, *layer_sizes = counts.unpack_from(data, start)
    if points != chunk.points or sum(layer_sizes) > room:
        raise damaged(mismatch)
    start += counts.size
    for size in filter(None, layer_sizes):
        _check_stream(data, start)
        start += size


def _check_stream(data: Buffer, start: int) -> None:
    """No arithmetic coder starts with 32 set bits. On them lazrs panics, and Rust prints that."""
    if data[start : start + 4] == b"\xff\xff\xff\xff":
        raise damaged(_UNDECODABLE)
