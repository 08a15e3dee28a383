"""The vertex lists of OBJ, OFF and STL, in file order and at full precision."""

from __future__ import annotations

import re
from dataclasses import replace

import numpy as np

from regcli.core.arrays import Array
from regcli.core.cloud import Cloud
from regcli.core.errors import InputError
from regcli.io.files import Buffer

_COLOURS = ("red", "green", "blue")
_TRIANGLE = np.dtype([("normal", "<f4", 3), ("corners", "<f4", (3, 3)), ("attribute", "<u2")])
_MOST_COLUMNS = 12  # position, normal, RGBA and a texture coordinate


def _table(lines: list[bytes], what: str = "vertex") -> tuple[Array, bool]:
    """The columns that every line has, and whether some lines have more."""
    if not lines:
        raise InputError("there are no points: the mesh has no vertices; check the export")
    try:
        if all(map(bytes.strip, lines)) and len(lines[0].split()) <= _MOST_COLUMNS:
            table = np.loadtxt(lines, comments=None, ndmin=2, encoding="latin-1")
            if table.shape[1] >= 3 and len(table) == len(lines):
                return table, False
    except ValueError:
        pass
    widths = [len(line.split(None, _MOST_COLUMNS)) for line in lines]
    table = np.empty((len(lines), min(max(min(widths), 3), _MOST_COLUMNS)))
    for row, line in enumerate(lines):
        try:
            if widths[row] < 3:
                raise ValueError
            table[row] = [
                float(word) for word in line.replace(b",", b".").split()[: table.shape[1]]
            ]
        except ValueError:
            shown = line.strip()[:60].decode("latin-1")
            raise InputError(
                f"{what} {row + 1:,} is not three numbers: {shown!r}; the file is damaged or truncated"
            ) from None
    return table, max(widths) > table.shape[1]


def colour_fields(table: Array) -> dict[str, Array]:
    """From 0 to 1 or from 0 to 255, as 8 bits; 16 where 8 would lose levels."""
    unit = np.nan_to_num(table / (1 if not (table > 1.001).any() else 255)).clip(0, 1)
    top = 255 if np.abs(unit * 255 - np.rint(unit * 255)).max() < 0.15 else 65535
    return dict(
        zip(
            (*_COLOURS, "alpha"),
            np.rint(unit * top).astype(np.min_scalar_type(top)).T,
            strict=False,
        )
    )


def obj(text: bytes) -> Cloud:
    text = b"\n" + text.replace(b"\\\n", b" ")
    table, ragged = _table(re.findall(rb"\n[ \t]*v(?![^\s])([^\n#]*)", text))
    fields = colour_fields(table[:, 3:7]) if table.shape[1] >= 6 else {}
    kinds = {
        b"f": "faces",
        b"l": "lines",
        b"vt": "texture coordinates",
        b"vn": "normals",
        b"usemtl": "materials",
    }
    present = [
        name for word, name in kinds.items() if re.search(rb"\n[ \t]*" + word + rb"[ \t]", text)
    ]
    faces = re.findall(rb"\n[ \t]*f[ \t]([^\n#]*)", text) if "normals" in present else []
    # Normals belong to a face's corners. They are the vertices' own only where the two lists run in step.
    normals = re.findall(rb"\n[ \t]*vn[ \t]([^\n#]*)", text)
    if len(normals) == len(table) and not re.search(
        rb"\s(-?\d+)/-?\d*/(?!\1\b)", b" " + b" ".join(faces)
    ):
        with np.errstate(over="ignore"):
            fields |= zip(
                ("nx", "ny", "nz"), _table(normals, "normal")[0][:, :3].T.astype("f4"), strict=True
            )
        present.remove("normals")
    if ragged or table.shape[1] not in (3, 6, 7):
        present.append("further values of vertices")
    return Cloud(table[:, :3], fields, "obj", native_parts=tuple(present))


def off(text: bytes) -> Cloud:
    text = re.sub(rb"#.*", b"", text).lstrip()
    header = re.match(rb"(?:(ST)?(C)?(N)?OFF\s*)?(\d{1,18})[ \t]+(\d{1,18})\b.*", text)
    if not header:
        raise InputError(
            "the OFF header has no counts of vertices and faces; export the mesh again, as text in 3D"
        )
    count, faces = int(header[4]), int(header[5])
    lines = [line for line in text[header.end() :].split(b"\n") if line.strip()]
    if len(lines) < count + faces:
        raise InputError(
            f"the file is truncated: it has {len(lines):,} lines for {count:,} vertices and {faces:,} faces; "
            "copy it again"
        )
    table, ragged = _table(lines[:count])
    fields, rest = {}, table[:, 3:]
    if header[3] and rest.shape[1] >= 3:
        fields, rest = dict(zip(("nx", "ny", "nz"), rest[:, :3].T, strict=True)), rest[:, 3:]
    if header[2] and (width := rest.shape[1] - 2 * bool(header[1])) in (3, 4):
        fields, rest = fields | colour_fields(rest[:, :width]), rest[:, width:]
    parts = ("faces",) * (faces > 0) + ("further values of vertices",) * (ragged or rest.size > 0)
    spare = len(lines) - count - faces
    notes = (f"{spare:,} more lines than the header declares were not read; check its counts",) * (
        spare > 0
    )
    return Cloud(table[:, :3], fields, "off", native_parts=parts, notes=notes)


def text_stl(text: bytes) -> Cloud:
    text = text.lower()
    if (
        b"endsolid" not in text[max(text.rfind(b"vertex "), 0) :]
        and b"end solid" not in text[-200:]
    ):
        raise InputError("the file is truncated: the STL has no endsolid; copy it again")
    corners = _table(re.findall(rb"\n[ \t]*vertex(?![^\s])(.*)", text))[0][:, :3]
    if len(corners) % 3:
        raise InputError(
            f"the STL is damaged: {len(corners):,} corners are not whole triangles; export it again"
        )
    return _merged(corners)


def binary_stl(data: Buffer) -> Cloud:
    count = int.from_bytes(data[80:84], "little")
    if (spare := len(data) - 84 - 50 * count) < 0:
        raise InputError(
            f"the file is truncated, or not a mesh: a binary STL of {count:,} triangles has {84 + 50 * count:,} bytes "
            f"and this has {len(data):,}; copy it again"
        )
    if spare >= 50:
        raise InputError(f"there is more data than the STL's {count:,} triangles; export it again")
    if count == 0:
        raise InputError("there are no points: the mesh has no vertices; check the export")
    return replace(
        _merged(np.frombuffer(data, _TRIANGLE, count, 84)["corners"].reshape(-1, 3)), single=True
    )


def _merged(corners: Array) -> Cloud:
    """STL repeats a vertex in each of its triangles. Each is kept where it first appears."""
    with np.errstate(invalid="ignore"):
        keys = np.ascontiguousarray(corners + 0)  # adding zero makes -0 and 0 the same bytes
    first = np.unique(keys.view(f"V{3 * keys.itemsize}").ravel(), return_index=True)[1]
    return Cloud(keys[np.sort(first)], format="stl", native_parts=("faces",))
