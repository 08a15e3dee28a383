"""LZF's two loops, which also run as plain Python on memory views. Each leaves its count of bytes in `made[0]`.

A stream is a series of items. A first byte under 32 is followed by that many literal bytes and one more. Any other
starts a copy of earlier output: 3 bits of length - 2 (7 means that the next byte adds to it), 13 of distance - 1.
"""

from __future__ import annotations

from typing import Any

from regcli_kernels.runtime.cpu_loop import loop, routine

SLOTS = 1 << 14
FARTHEST = 1 << 13
_LONGEST = 264


@loop
def unpack(source: Any, out: Any, made: Any) -> None:
    made[0] = _unpack(source, out)


@loop
def pack(source: Any, out: Any, last_seen: Any, made: Any) -> None:
    made[0] = _pack(source, out, last_seen)


@routine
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


@routine
def _pack(source: Any, out: Any, last_seen: Any) -> int:
    """Greedy matching against the last place where the next three bytes' hash was seen. Returns the bytes made."""
    at, made, literals, end = 0, 0, 0, len(source)
    while at < end:
        length, distance = 0, 0
        if at + 2 < end:
            slot = (
                (source[at] * 65536 + source[at + 1] * 256 + source[at + 2]) * 2654435761 >> 18
            ) & (SLOTS - 1)
            distance = at - last_seen[slot]
            last_seen[slot] = at
            if distance <= FARTHEST:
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
