"""LAZ through lazrs, laspy's decompressor. It allocates whatever a file declares, so sizes are checked first."""

from __future__ import annotations

import io
import os
import struct
import tempfile
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import numpy as np

from regcli.core.arrays import Array
from regcli.core.errors import InputError
from regcli.io.files import Buffer
from regcli.io.las.layout import LASZIP, Layout, damaged, identity, truncated
from regcli.io.limits import check_unpacked

_POINTS_PER_BYTE = 10_000  # far more than identical points reach
_LAYERS = {6: 9, 7: 10, 8: 11, 9: 10, 10: 12}  # by point format; each extra byte adds one
_STDERR = threading.Lock()


@contextmanager
def _lazrs() -> Iterator[Any]:
    try:
        import lazrs
    except ImportError:
        raise InputError("LAZ needs a decompressor; run `pip install 'laspy[lazrs]'`") from None
    try:
        yield lazrs
    except BaseException as error:
        if isinstance(error, lazrs.LazrsError) or type(error).__name__ == "PanicException":
            raise damaged("its compressed points cannot be decoded") from None
        raise


@contextmanager
def _panics_unprinted() -> Iterator[None]:
    """Rust prints a panic before it raises. Standard error is held back, and passed on only if none came."""
    with _STDERR, ExitStack() as stack:
        try:
            stack.callback(os.close, real := os.dup(2))
            held = stack.enter_context(tempfile.TemporaryFile())
        except OSError:  # no standard error, or no temporary folder
            held = None
        if held is None:
            yield
            return
        os.dup2(held.fileno(), 2)
        try:
            yield
        finally:
            os.dup2(real, 2)
        held.seek(0)
        if text := held.read():
            with suppress(OSError):
                os.write(2, text)


def _items(description: bytes) -> list[bytes]:
    """The type and size of each part of a record, without the coder's version."""
    return [
        description[32:34],
        *(description[at : at + 4] for at in range(34, len(description), 6)),
    ]


def decompress(data: Buffer, layout: Layout) -> Array:
    description = next((v[54:] for v in layout.vlrs if identity(v) == LASZIP), None)
    if description is None:
        raise damaged("it is marked as compressed and has no LASzip record")
    start, end = layout.body.start, layout.body.stop
    if layout.count > _POINTS_PER_BYTE * (end - start):
        raise truncated(f"{end - start:,} bytes cannot hold {layout.count:,} points")
    with _lazrs() as lazrs:
        usual = lazrs.LazVlr.new_for_compression(layout.format_id, layout.extra_size).record_data()
        if _items(description) != _items(usual):
            raise damaged("its LASzip record does not match its point format")
        if description[:2] != usual[:2]:
            raise InputError(
                "this LAZ is damaged, or from before LASzip 2.0; unpack it with laszip"
            )
        chunks = _chunks(data, layout, lazrs, description)
        check_unpacked(layout.count * layout.record_size)
        unpacked = np.empty(layout.count * layout.record_size, "u1")
        source, target = start + 8, 0
        for first in range(0, len(chunks), 64):
            batch = chunks[first : first + 64]
            size, length = sum(c[0] for c in batch) * layout.record_size, sum(c[1] for c in batch)
            output = unpacked[target : target + size]
            with _panics_unprinted():
                lazrs.decompress_points_with_chunk_table(
                    data[source : source + length], description, output, batch
                )
            source, target = source + length, target + size
    return unpacked


def _chunks(data: Buffer, layout: Layout, lazrs: Any, description: bytes) -> list[tuple[int, int]]:
    """The number of points and of bytes in each chunk."""
    start, end = layout.body.start, layout.body.stop
    table = int.from_bytes(data[start : start + 8], "little", signed=True)
    if table == -1:  # written to a pipe
        table = int.from_bytes(data[-8:], "little", signed=True)
    if not start + 8 <= table <= end - 8:
        raise truncated("the table of compressed chunks at its end is missing")
    if struct.unpack_from("<I", data, table + 4)[0] > (table - start) // layout.record_size + 1:
        raise damaged("it declares more compressed chunks than it has room for")
    vlr = lazrs.LazVlr(description)
    try:
        with _panics_unprinted():
            chunks = lazrs.read_chunk_table_only(io.BytesIO(data[table:end]), vlr)
    except lazrs.LazrsError:
        raise truncated("the table of compressed chunks at its end is incomplete") from None
    if not vlr.uses_variable_size_chunks():
        size = vlr.chunk_size()
        chunks = [
            (min(size, layout.count - i * size), length) for i, (_, length) in enumerate(chunks)
        ]
    while (
        chunks and chunks[-1][0] == 0 and chunks[-1][1] < layout.record_size
    ):  # some writers close an empty one
        chunks.pop()
    if sum(c[0] for c in chunks) != layout.count or any(
        c[0] <= 0 or c[1] < layout.record_size for c in chunks
    ):
        raise damaged(
            f"its compressed chunks do not hold the {layout.count:,} points that it declares"
        )
    if sum(c[1] for c in chunks) > table - start - 8:
        raise damaged("its compressed chunks are longer than the file")
    if layout.format_id in _LAYERS:
        at, words = start + 8, 1 + _LAYERS[layout.format_id] + layout.extra_size
        for count, length in chunks:
            room = length - layout.record_size - 4 * words
            sizes = (
                struct.unpack_from(f"<{words}I", data, at + layout.record_size)
                if room >= 0
                else (0,)
            )
            if sizes[0] != count or sum(sizes[1:]) > room:
                raise damaged("a compressed chunk disagrees with the table of chunks")
            at += length
    return chunks


def laszip_record(layout: Layout) -> bytes:
    with _lazrs() as lazrs:
        description = lazrs.LazVlr.new_for_compression(
            layout.format_id, layout.extra_size
        ).record_data()
    return struct.pack("<2x16sHH32s", *LASZIP, len(description), b"lazrs") + description


def compress(records: Array, vlr: bytes, start: int) -> memoryview:
    """The bytes that belong at `start`; they hold a position in the file."""
    stream = io.BytesIO()
    stream.seek(start)
    with _lazrs() as lazrs:
        compressor = lazrs.ParLasZipCompressor(stream, lazrs.LazVlr(vlr[54:]))
        compressor.compress_many(records.view("u1"))
        compressor.done()
    return stream.getbuffer()[start:]
