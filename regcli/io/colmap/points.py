"""points3D.bin and points3D.txt: each point's id, position, colour, error and track."""

from __future__ import annotations

import re
import struct

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from regcli.core.arrays import Array
from regcli.core.cloud import Cloud
from regcli.core.errors import InputError
from regcli.io import colmap, text
from regcli.io.colmap import records
from regcli.io.files import Buffer
from regcli.io.hints import Hints

_POINT = np.dtype([("id", "<u8"), ("xyz", "<f8", 3), ("rgb", "u1", 3), ("error", "<f8")])
_TRACK_ITEM_BYTES = 8
_HEAD_BYTES = 1 << 14
_HEADER = re.compile(rb"#\s*POINT3D_ID\W+X\W+Y\W+Z\W+R\W+G\W+B\W+ERROR")
_ROW = re.compile(rb"\s*\d+(?:\s+[-+.\w]+){3}(?:\s+\d{1,3}){3}\s+[-+.\w]+((?:\s+\d+\s+\d+)*)\s*")
_ROW_FORM = "POINT3D_ID X Y Z R G B ERROR, then pairs of IMAGE_ID POINT2D_IDX"


def is_binary(data: Buffer, name: str) -> bool:
    if colmap.named_part(name) == "points3D" and ".bin" in name[-7:].lower():
        return True
    if not records.count_fits(data, _POINT.itemsize + records.COUNT.size):
        return False
    try:
        return bool(_starts(data))
    except InputError:
        return False


def is_text(data: Buffer, name: str) -> bool:
    """Without its header, the rows must fit, and either the name or tracks of unequal length."""
    head = data[:_HEAD_BYTES]
    if _HEADER.search(head):
        return True
    lines = head.removeprefix(b"\xef\xbb\xbf").splitlines()
    if len(data) > _HEAD_BYTES:
        lines.pop()  # it may be cut short
    lines = [line for line in lines if line.lstrip()[:1] not in (b"", b"#")][:50]
    tracks = [match[1].split() for match in map(_ROW.fullmatch, lines) if match]
    if 2 * len(tracks) <= len(lines):
        return False
    return "points3d" in name.lower() or len(set(map(len, tracks))) > 1


def read(data: Buffer, hints: Hints) -> Cloud:
    notes: tuple[str, ...] = ()
    if is_binary(data, hints.name):
        points = _parse_binary(data)
    else:
        content = text.decode(data)
        points = _parse_text(content)
        notes = records.count_notes(content, len(points))
    ids = points["id"]
    fields = {
        **dict(zip(("red", "green", "blue"), points["rgb"].T.copy(), strict=True)),
        "error": points["error"].copy(),
        "point3D_id": ids.astype(np.uint32 if ids.max(initial=0) < 1 << 32 else np.uint64),
    }
    return Cloud(points["xyz"].copy(), fields, "colmap", native_parts=("tracks",), notes=notes)


def _starts(data: Buffer) -> list[int]:
    return records.record_starts(data, _POINT.itemsize, records.COUNT, _TRACK_ITEM_BYTES)


def _parse_binary(data: Buffer) -> Array:
    starts = _starts(data)
    if not starts:
        return np.empty(0, _POINT)
    windows = sliding_window_view(np.frombuffer(data, np.uint8), _POINT.itemsize)
    return np.ascontiguousarray(windows[starts]).view(_POINT)[:, 0]


def _parse_text(content: str) -> Array:
    packer = struct.Struct("<Q3d3Bd")
    packed = bytearray()
    for number, line in records.numbered_rows(content):
        words = line.split()
        try:
            if len(words) % 2 or "_" in line:
                raise ValueError
            position, colour = map(float, words[1:4]), map(int, words[4:7])
            packed += packer.pack(int(words[0]), *position, *colour, float(words[7]))
        except (ValueError, IndexError, struct.error):
            raise InputError(
                f"line {number} is not {_ROW_FORM}; "
                "export the model again with `colmap model_converter`"
            ) from None
    return np.frombuffer(packed, _POINT)
