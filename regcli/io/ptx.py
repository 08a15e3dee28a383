"""Leica's PTX: terrestrial scans as text, each a full grid of points under a header.

A header is ten lines: the grid's columns, its rows, the scanner's position, its three axes, and a
4x4 matrix for row vectors. The matrix alone places the points. The position and axes differ from
it where the export had a user coordinate system.
"""

from __future__ import annotations

import codecs
import io
import mmap
from itertools import islice
from typing import NamedTuple

import numpy as np

from regcli.core.arrays import Array
from regcli.core.cloud import Cloud
from regcli.core.errors import InputError
from regcli.io import decimals, text
from regcli.io.files import Buffer
from regcli.io.hints import Hints

_HEADER_WIDTHS = (1, 1, 3, 3, 3, 3, 4, 4, 4, 4)
_BLOCK_LINES = 1 << 15
_RGB = ("red", "green", "blue")
_NORMALS = ("nx", "ny", "nz")
# What follows x, y and z, by the count of numbers in a row.
_FIELDS = {3: (), 4: ("intensity",), 7: ("intensity", *_RGB), 10: ("intensity", *_RGB, *_NORMALS)}
_ROUNDING = 1e-2  # the most by which a printed rotation is off


class _Header(NamedTuple):
    grid: tuple[int, int]  # columns and rows; the points of a column follow each other
    matrix: Array


class _Lines:
    """The lines of a file, counted."""

    def __init__(self, data: Buffer) -> None:
        file = data if isinstance(data, mmap.mmap) else io.BytesIO(data)
        file.seek(len(codecs.BOM_UTF8) if data[:3] == codecs.BOM_UTF8 else 0)
        self._lines = iter(file.readline, b"")
        self.count = 0

    def take(self, count: int) -> list[bytes]:
        lines = list(islice(self._lines, count))
        self.count += len(lines)
        return lines

    def numbers(self) -> list[float]:
        """Those of the next line that is not blank. Empty at the end."""
        while line := self.take(1):
            if numbers := _numbers(line[0], self.count):
                return numbers
        return []


def read(data: Buffer, hints: Hints) -> Cloud:
    lines = _Lines(text.with_line_feeds(data))
    scans = []
    number = 0
    while header := _read_header(lines):
        table = _read_rows(lines, header, number, hints.whole)
        if hints.key in (None, str(number)):
            scans.append(_posed(table, header))
        number += 1
    if not scans:
        raise InputError(
            f"there is no scan {hints.key!r}; it holds {number}, counted from 0"
            if number
            else "there are no points: the PTX holds no scan"
        )
    if len(scans) == 1:
        return scans[0]

    fields = {}
    partial = []
    for name in dict.fromkeys(name for scan in scans for name in scan.fields):
        if not all(name in scan.fields for scan in scans):
            partial.append(name)
        parts = [scan.fields.get(name, np.zeros(len(scan), np.uint8)) for scan in scans]
        fields[name] = np.concatenate(parts)
    if hints.whole:
        numbers = np.arange(number, dtype=np.min_scalar_type(number))
        fields["scan"] = np.repeat(numbers, [len(scan) for scan in scans])
    notes = []
    if partial:
        notes.append(f"only some scans have {', '.join(partial)}; the others are given 0")
    if sum(not scan.native_parts for scan in scans) > 1:
        notes.append(
            f"{number} scans were joined and several have no pose; choose one as FILE.ptx:NUMBER"
        )
    poses = tuple(dict.fromkeys(part for scan in scans for part in scan.native_parts))
    points = np.concatenate([scan.points for scan in scans])
    return Cloud(points, fields, "ptx", native_parts=poses, notes=tuple(notes))


def _numbers(line: bytes, number: int) -> list[float]:
    words = line.strip(b"\x1a").decode("latin-1").split()
    return [text.printf_number(word, number, "PTX") for word in words]


def _read_header(lines: _Lines) -> _Header | None:
    """None at the end of the file."""
    rows: list[list[float]] = []
    for width in _HEADER_WIDTHS:
        row = lines.numbers()
        if not row and not rows:
            return None
        if not row:
            raise InputError("the file is truncated within a scan's header; copy it again")
        if len(row) != width:
            raise InputError(
                f"line {lines.count} has {len(row)} numbers, where a scan's header has {width}; "
                "check the header, and the counts of any scan before it"
            )
        if width == 1 and not (row[0].is_integer() and row[0] >= 0):
            raise InputError(f"line {lines.count}: {row[0]:g} is no count of columns or rows")
        rows.append(row)
    matrix = np.array(rows[6:])
    linear = matrix[:3, :3]
    with np.errstate(all="ignore"):
        gram = 3 * linear @ linear.T / (linear**2).sum()
        is_pose = np.abs(gram - np.eye(3)).max() < _ROUNDING and np.linalg.det(linear) > 0
    if not (is_pose and np.isfinite(matrix).all() and np.allclose(matrix[:, 3], (0, 0, 0, 1))):
        raise InputError(
            f"the matrix that ends on line {lines.count} is not a pose; PTX has three rows of a "
            "rotation and 0, then the translation and 1"
        )
    return _Header((int(rows[0][0]), int(rows[1][0])), matrix)


def _read_rows(lines: _Lines, header: _Header, scan: int, whole: bool) -> Array:
    """A scan's numbers, or without `whole` only x, y and z."""
    total = header.grid[0] * header.grid[1]
    width = 0  # of the rows that have a return. Some programs cut the others short.
    blocks = []
    count = 0
    while count < total:
        first_line = lines.count + 1
        block = lines.take(min(total - count, _BLOCK_LINES))
        if not block:
            raise InputError(
                f"the file is truncated: scan {scan} has {count:,} of its {total:,} points; "
                "copy it again"
            )
        try:
            rows = decimals.table(b"".join(block))
            if rows.shape[1] not in _FIELDS or width not in (0, rows.shape[1]):
                raise ValueError
        except ValueError:
            rows = _line_by_line(block, first_line, width)
        if rows[:, :3].any():
            width = rows.shape[1]
        blocks.append(rows if whole else rows[:, :3].copy())
        count += len(rows)
    width = max(width if whole else 0, 3)
    padded = [
        np.pad(rows[:, :width], ((0, 0), (0, max(width - rows.shape[1], 0)))) for rows in blocks
    ]
    return np.concatenate([np.empty((0, width)), *padded])


def _line_by_line(block: list[bytes], first_line: int, width: int) -> Array:
    rows = []
    for number, line in enumerate(block, first_line):
        row = _numbers(line, number)
        if not row:
            continue
        has_return = any(row[:3])
        if len(row) not in _FIELDS or (has_return and width not in (0, len(row))):
            raise InputError(
                f"line {number} has {len(row)} numbers, where a point has {width or '4 or 7'}; "
                "check that row, and the counts in its scan's header"
            )
        if has_return:
            width = len(row)
        rows.append(row)
    width = width or 3
    return np.array([(row + [0.0] * width)[:width] for row in rows]).reshape(-1, width)


def _posed(table: Array, header: _Header) -> Cloud:
    """A cell of the grid with no return holds (0, 0, 0), which must not move to the scanner."""
    linear = header.matrix[:3, :3]
    points = table[:, :3] @ linear + header.matrix[3, :3]
    points[~table[:, :3].any(axis=1)] = np.nan
    if table.shape[1] == 10:
        table[:, 7:] = table[:, 7:] @ linear / np.cbrt(np.linalg.det(linear))
    fields = dict(zip(_FIELDS[table.shape[1]], table[:, 3:].T.copy(), strict=True))
    colours = table[:, 4:7]
    if colours.size and np.array_equal(colours, colours.round().clip(0, 255)):
        fields |= {name: fields[name].astype(np.uint8) for name in _RGB}
    parts = () if np.array_equal(header.matrix, np.eye(4)) else ("the scans' poses",)
    return Cloud(points, fields, "ptx", header.grid, native_parts=parts)
