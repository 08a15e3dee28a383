"""LZF, the compression in PCD files. Small data goes through plain Python, which spares a first run the compiling."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import numpy as np

from regcli.core.arrays import Array
from regcli.core.errors import InputError
from regcli_kernels.cpu import lzf

COMPILED_FROM_BYTES = 1 << 21
MOST_GROWTH = 88  # three bytes can stand for 264


def decompress(packed: Array, size: int) -> Array:
    """`size` bytes, from an array of bytes."""
    if size <= MOST_GROWTH * len(packed):
        out = np.empty(size, np.uint8)
        if _run(lzf.unpack, size >= COMPILED_FROM_BYTES, packed, out) == size:
            return out
    raise InputError(
        f"the compressed data is damaged: it does not unpack to its {size:,} bytes; copy the file again"
    )


def compress(pieces: Iterable[Array], size: int) -> list[bytes]:
    """One stream, in parts, for arrays of bytes that have `size` in all."""
    parts = []
    for piece in pieces:
        out = np.empty(len(piece) + len(piece) // 32 + 2, np.uint8)
        used = _run(
            lzf.pack,
            size >= COMPILED_FROM_BYTES // 2,
            piece,
            out,
            np.full(lzf.SLOTS, -lzf.FARTHEST - 1),
        )
        parts.append(out[:used].tobytes())
    return parts


def _run(loop: Any, compiled: bool, *arrays: Array) -> int:
    made = np.zeros(1, np.int64)
    if compiled:
        loop(*arrays, made)
    else:
        loop.__wrapped__(*(array.data for array in arrays), made)
    return int(made[0])
