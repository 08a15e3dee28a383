"""The text of an OBJ and an OFF's faces, for some of their vertices."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import compress, islice

from regcli.core.arrays import Array
from regcli.io.faces import Polygons
from regcli.io.subsets import Kept


def obj_lines(text: bytes, kept: Kept, own_normals: bool) -> Iterator[bytes]:
    """`own_normals` says that normal i belongs to vertex i, and so goes with it."""
    new_rows = dict(zip(kept.rows.tolist(), range(len(kept.rows)), strict=True))
    seen = {b"v": 0, b"vn": 0} if own_normals else {b"v": 0}
    for line in text.split(b"\n"):
        keyword, *words = line.partition(b"#")[0].split() or [b""]
        if keyword in seen:
            if seen[keyword] in new_rows:
                yield line
            seen[keyword] += 1
        elif keyword in (b"f", b"l", b"p"):
            corners = [_corner(word, new_rows, seen[b"v"], own_normals) for word in words]
            if all(corners):
                yield b" ".join([keyword, *corners])
        else:
            yield line


def _corner(word: bytes, new_rows: dict[int, int], vertices: int, own_normals: bool) -> bytes:
    """`v/vt/vn` with the vertex's new number; empty if it is gone. Negative ones count back."""
    numbers = word.split(b"/")
    try:
        number = int(numbers[0])
        numbers[0] = b"%d" % (new_rows[number - 1 if number > 0 else vertices + number] + 1)
    except (KeyError, ValueError):
        return b""
    if own_normals and len(numbers) == 3 and numbers[2]:
        numbers[2] = numbers[0]
    return b"/".join(numbers)


def off_lines(lines: list[bytes], whole: Array, polygons: Polygons) -> Iterator[bytes]:
    """The lines of the faces that stay, each with its new corners and its own colour."""
    corners = iter(polygons.corners.tolist())
    for line, size in zip(compress(lines, whole), polygons.sizes.tolist(), strict=True):
        rows = (b"%d" % row for row in (size, *islice(corners, size)))
        yield b" ".join([*rows, *line.split()[1 + size :]])
