"""LZF, the compression in PCD files.

A stream is a series of items. A first byte under 32 is followed by that many literal bytes and one more. Any other
starts a copy of earlier output: 3 bits of length - 2 (7 means that the next byte adds to it), 13 of distance - 1.

Each loop runs as plain Python on small data, and through Numba where that repays loading it.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from functools import cache
from typing import Any

import numpy as np

from regcli.core.arrays import Array
from regcli.core.errors import InputError

COMPILED_FROM_BYTES = 1 << 21
MOST_GROWTH = 88  # three bytes can stand for 264
_SLOTS = 1 << 14
_FARTHEST = 1 << 13
_LONGEST = 264


def decompress(packed: Array, size: int) -> Array:
    """`size` bytes, from an array of bytes."""
    if size <= MOST_GROWTH * len(packed):
        out = np.empty(size, np.uint8)
        if _run(_unpack, size >= COMPILED_FROM_BYTES, packed, out) == size:
            return out
    raise InputError(f"the compressed data is damaged: it does not unpack to its {size:,} bytes; copy the file again")


def compress(pieces: Iterable[Array], size: int) -> list[bytes]:
    """One stream, in parts, for arrays of bytes that have `size` in all."""
    parts = []
    for piece in pieces:
        out = np.empty(len(piece) + len(piece) // 32 + 2, np.uint8)
        used = _run(_pack, size >= COMPILED_FROM_BYTES // 2, piece, out, np.full(_SLOTS, -_FARTHEST - 1))
        parts.append(out[:used].tobytes())
    return parts


def _run(loop: Callable[..., int], compiled: bool, source: Array, *others: Array) -> int:
    if not compiled:
        return loop(source.data, *(array.data for array in others))
    source = source.view()
    source.flags.writeable = False  # Numba would compile again for a writable one
    return _compiled(loop)(source, *others)


@cache
def _compiled(loop: Callable[..., int]) -> Any:
    import numba

    try:
        return numba.njit(cache=True, nogil=True)(loop)
    except RuntimeError:  # no folder to keep it in
        return numba.njit(nogil=True)(loop)


def _unpack(source: Any, out: Any) -> int:
    """How many bytes were made; -1 if an item reaches outside either array."""
    at, made, end, room = 0, 0, len(source), len(out)
    while at < end:
        first = source[at] + 0  # the sum is a signed 64-bit number in Numba
        at += 1
        if first < 32:
            length = first + 1
            if at + length > end or made + length > room:
                return -1
            for i in range(length):
                out[made + i] = source[at + i]
            at += length
        else:
            length = (first >> 5) + 2
            if length == 9 and at < end:
                length += source[at]
                at += 1
            if at >= end:
                return -1
            start = made - ((first & 31) << 8) - source[at] - 1
            at += 1
            if start < 0 or made + length > room:
                return -1
            for i in range(length):  # byte by byte, as a copy may overlap its own output
                out[made + i] = out[start + i]
        made += length
    return made


def _pack(source: Any, out: Any, last_seen: Any) -> int:
    """Greedy matching against the last place where the next three bytes' hash was seen. Returns the bytes made."""
    at, made, literals, end = 0, 0, 0, len(source)
    while at < end:
        length, distance = 0, 0
        if at + 2 < end:
            slot = ((source[at] * 65536 + source[at + 1] * 256 + source[at + 2]) * 2654435761 >> 18) & (_SLOTS - 1)
            distance = at - last_seen[slot]
            last_seen[slot] = at
            if distance <= _FARTHEST:
                longest = min(_LONGEST, end - at)
                while length < longest and source[at + length] == source[at + length - distance]:
                    length += 1
        if length >= 3:
            out[made] = min(length - 2, 7) << 5 | (distance - 1) >> 8
            if length >= 9:
                made += 1
                out[made] = length - 9
            out[made + 1] = (distance - 1) & 255
            at, made, literals = at + length, made + 2, 0
        else:
            if literals == 0:
                made += 1
            out[made] = source[at]
            out[made - literals - 1] = literals
            at, made, literals = at + 1, made + 1, (literals + 1) & 31
    return made
