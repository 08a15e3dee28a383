"""The vertices and faces of OBJ, OFF and STL.

The three text formats share one parser of vertex lines, because trimesh repeats an OBJ's vertices,
drops an OFF's colours and normals, and refuses decimal commas. Binary STL is one array of records,
and importing trimesh for it would take four times as long as the rest of a command.
"""

from __future__ import annotations

import re
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from regcli.core.arrays import Array
from regcli.core.cloud import Cloud
from regcli.core.errors import InputError
from regcli.core.sim3 import Sim3
from regcli.io import faces
from regcli.io.files import Buffer
from regcli.io.mesh.subsets import obj_lines, off_lines
from regcli.io.subsets import Kept
from regcli.io.text import decode

_MOST_COLUMNS = 12  # position, normal, RGBA and a texture coordinate
_FURTHER_VALUES = "further values of vertices"
_NO_VERTICES = "there are no points: the mesh has no vertices; check the export"
OBJ_VERTEX = rb"\n[ \t]*v(?![^\s])"
OBJ_NORMAL = rb"\n[ \t]*vn[ \t]"
_OBJ_FACE = rb"\n[ \t]*f[ \t]"
_OBJ_PARTS = {
    b"f": "faces",
    b"l": "lines",
    b"vt": "texture coordinates",
    b"vn": "normals",
    b"usemtl": "materials",
}
_OFF_HEADER = re.compile(
    rb"(?:(?P<texture>ST)?(?P<colour>C)?(?P<normal>N)?OFF\s*)?"
    rb"(?P<vertices>\d{1,18})[ \t]+(?P<faces>\d{1,18})\b.*"
)
_STL_HEADER_SIZE = 84  # it ends with the number of triangles
STL_TRIANGLE = np.dtype([("normal", "<f4", 3), ("corners", "<f4", (3, 3)), ("attribute", "<u2")])


@dataclass(frozen=True, eq=False)
class ObjText:
    """All of an OBJ, so that a moved copy keeps its groups, materials and texture coordinates."""

    text: bytes  # with a newline before each line
    field_names: tuple[str, ...]  # the cloud's fields that the text holds
    polygons: faces.Polygons | None = None
    transform: Sim3 = field(default_factory=Sim3)  # since it was read

    def moved(self, transform: Sim3) -> ObjText:
        return replace(self, transform=transform @ self.transform)

    def subset(self, kept: Kept) -> ObjText:
        text = b"\n".join(obj_lines(self.text, kept, own_normals="nx" in self.field_names))
        return replace(self, text=text, polygons=self.polygons and kept.faces[1])


class OffFaces(NamedTuple):
    lines: list[bytes]  # each may end with a colour
    polygons: faces.Polygons

    def subset(self, kept: Kept) -> OffFaces:
        whole, polygons = kept.whole(self.polygons)
        return OffFaces(list(off_lines(self.lines, whole, polygons)), polygons)


class StlColours(NamedTuple):
    title: bytes  # the header, which may hold a default colour
    attributes: Array

    def subset(self, kept: Kept) -> StlColours:
        return self._replace(attributes=self.attributes[kept.faces[0]])


def colour_fields(table: Array) -> dict[str, Array]:
    """RGB or RGBA from 0 to 1 or from 0 to 255, as 8 bits; as 16 where 8 would lose levels."""
    white = 255 if (table > 1.001).any() else 1
    unit = np.nan_to_num(table / white).clip(0, 1)
    fits_8_bits = np.abs(unit * 255 - np.rint(unit * 255)).max() < 0.15
    dtype = np.dtype("u1" if fits_8_bits else "u2")
    channels = np.rint(unit * np.iinfo(dtype).max).astype(dtype).T
    return dict(zip(("red", "green", "blue", "alpha"), channels, strict=False))


def normal_fields(table: Array) -> dict[str, Array]:
    return dict(zip(("nx", "ny", "nz"), table.T, strict=True))


def parse_lines(lines: list[bytes], what: str = "vertex") -> tuple[Array, bool]:
    """The columns that every line has, and whether some lines have more."""
    if not lines:
        raise InputError(_NO_VERTICES)
    if all(map(bytes.strip, lines)) and len(lines[0].split()) <= _MOST_COLUMNS:
        with suppress(ValueError):
            table = np.loadtxt(lines, comments=None, ndmin=2, encoding="latin-1")
            if table.shape[1] >= 3 and len(table) == len(lines):
                return table, False

    # The slow way copes with lines of unequal length and decimal commas, and names a bad line.
    widths = [len(line.split(None, _MOST_COLUMNS)) for line in lines]
    width = min(max(min(widths), 3), _MOST_COLUMNS)
    table = np.empty((len(lines), width))
    for row, line in enumerate(lines):
        try:
            numbers = [float(word) for word in line.replace(b",", b".").split()[:width]]
        except ValueError:
            numbers = []
        if len(numbers) < width:
            shown = decode(line.replace(b"\0", b" ").strip()[:60])
            raise InputError(
                f"{what} {row + 1:,} is not three numbers: {shown!r}; the file is damaged or "
                "truncated"
            )
        table[row] = numbers
    return table, max(widths) > width


def read_obj(text: bytes) -> Cloud:
    text = b"\n" + text.replace(b"\\\n", b" ")  # a backslash continues a line
    table, ragged = parse_lines(re.findall(OBJ_VERTEX + rb"([^\n#]*)", text))
    face_lines = re.findall(_OBJ_FACE + rb"([^\n#]*)", text)
    fields = colour_fields(table[:, 3:7]) if table.shape[1] >= 6 else {}
    parts = [
        name
        for keyword, name in _OBJ_PARTS.items()
        if re.search(rb"\n[ \t]*" + keyword + rb"[ \t]", text)
    ]
    # Normals belong to the corners of faces. They are the vertices' own only if there is one for
    # each vertex, and every corner uses the same index for both.
    normal_lines = re.findall(OBJ_NORMAL + rb"([^\n#]*)", text)
    if len(normal_lines) == len(table):
        corners = b" " + b" ".join(face_lines)
        if not re.search(rb"\s(-?\d+)/-?\d*/(?!\1\b)", corners):
            normals, _ = parse_lines(normal_lines, "normal")
            with np.errstate(over="ignore"):
                fields |= normal_fields(normals[:, :3].astype("f4"))
            parts.remove("normals")
    if ragged or table.shape[1] not in (3, 6, 7):
        parts.append(_FURTHER_VALUES)
    source = ObjText(text, tuple(fields))
    cloud = Cloud(table[:, :3], fields, "obj", native=source, native_parts=tuple(parts))
    if not face_lines:
        return cloud
    try:
        polygons = faces.Polygons(*_obj_polygons(face_lines, text))
    except (ValueError, OverflowError):
        return faces.without_faces(cloud)
    return faces.with_polygons(replace(cloud, native=replace(source, polygons=polygons)), *polygons)


def _obj_polygons(face_lines: list[bytes], text: bytes) -> tuple[Array, Array]:
    """The faces' sizes, and their corners end to end."""
    lines = re.sub(rb"/\S*", b"", b"\n".join(face_lines)).split(b"\n")
    table = _uniform_integers(lines)
    if table is None:
        sizes = np.array([len(line.split()) for line in lines])
        numbers = np.array([int(word) for line in lines for word in line.split()], np.int64)
    else:
        sizes, numbers = np.full(len(table), table.shape[1]), table.ravel()
    if (numbers >= 0).all():
        return sizes, numbers - 1
    # A negative number counts back from the last vertex before its face.
    keywords = re.findall(OBJ_VERTEX + b"|" + _OBJ_FACE, text)
    is_vertex = np.array([keyword.endswith(b"v") for keyword in keywords])
    vertices_before = np.repeat(np.cumsum(is_vertex)[~is_vertex], sizes)
    return sizes, np.where(numbers < 0, vertices_before + numbers, numbers - 1)


def _uniform_integers(lines: list[bytes]) -> Array | None:
    """The fast way to parse faces. None unless all lines hold equally many whole numbers."""
    if all(map(bytes.strip, lines)):
        with suppress(ValueError):
            table = np.loadtxt(lines, comments=None, ndmin=2, encoding="latin-1")
            if len(table) == len(lines) and (np.abs(table) < 2**53).all() and not (table % 1).any():
                return table.astype(np.int64)
    return None


def read_off(text: bytes) -> Cloud:
    text = re.sub(rb"#.*", b"", text).lstrip()
    header = _OFF_HEADER.match(text)
    if not header:
        raise InputError(
            "the OFF header has no counts of vertices and faces; export the mesh again, as text "
            "in 3D"
        )
    vertex_count, face_count = int(header["vertices"]), int(header["faces"])
    lines = [line for line in text[header.end() :].split(b"\n") if line.strip()]
    spare_lines = len(lines) - vertex_count - face_count
    if spare_lines < 0:
        raise InputError(
            f"the file is truncated: it has {len(lines):,} lines for {vertex_count:,} vertices "
            f"and {face_count:,} faces; copy it again"
        )

    # A line has the position, then the normal, the colour and the texture coordinate.
    table, ragged = parse_lines(lines[:vertex_count])
    fields: dict[str, Array] = {}
    rest = table[:, 3:]
    if header["normal"] and rest.shape[1] >= 3:
        fields |= normal_fields(rest[:, :3])
        rest = rest[:, 3:]
    channels = rest.shape[1] - (2 if header["texture"] else 0)
    if header["colour"] and channels in (3, 4):
        fields |= colour_fields(rest[:, :channels])
        rest = rest[:, channels:]

    parts = ["faces"] if face_count else []
    if ragged or rest.size:
        parts.append(_FURTHER_VALUES)
    notes = []
    if spare_lines:
        notes.append(
            f"{spare_lines:,} more lines than the header declares were not read; check its counts"
        )
    cloud = Cloud(table[:, :3], fields, "off", native_parts=tuple(parts), notes=tuple(notes))
    face_lines = lines[vertex_count : vertex_count + face_count]
    if not face_lines:
        return cloud
    try:
        polygons = faces.Polygons(*_off_polygons(face_lines))
    except (ValueError, OverflowError):
        return faces.without_faces(cloud)
    if len(face_lines[0].split()) > polygons.sizes[0] + 1:
        parts.append(faces.FURTHER_VALUES)
    cloud = replace(cloud, native=OffFaces(face_lines, polygons), native_parts=tuple(parts))
    return faces.with_polygons(cloud, *polygons)


def _off_polygons(lines: list[bytes]) -> tuple[Array, Array]:
    """A face's line has its size, its corners, and perhaps a colour."""
    table = _uniform_integers(lines)
    if table is not None and (table[:, 0] == table.shape[1] - 1).all():
        return table[:, 0], table[:, 1:].ravel()
    sizes: list[int] = []
    corners: list[int] = []
    for line in lines:
        size, *words = line.split()
        sizes.append(int(size))
        if not 0 <= sizes[-1] <= len(words):
            raise ValueError("a face lacks corners")
        corners += map(int, words[: sizes[-1]])
    return np.array(sizes), np.array(corners, np.int64)


def read_text_stl(text: bytes) -> Cloud:
    text = text.lower()
    last_vertex = max(text.rfind(b"vertex "), 0)
    if b"endsolid" not in text[last_vertex:] and b"end solid" not in text[-200:]:
        raise InputError("the file is truncated: the STL has no endsolid; copy it again")
    table, _ = parse_lines(re.findall(rb"\n[ \t]*vertex(?![^\s])(.*)", text))
    if len(table) % 3:
        raise InputError(
            f"the STL is damaged: {len(table):,} corners are not whole triangles; export it again"
        )
    return _stl_mesh(table[:, :3], single=False)


def _triangle_count(data: Buffer) -> int:
    return int.from_bytes(data[_STL_HEADER_SIZE - 4 : _STL_HEADER_SIZE], "little")


def binary_stl_size(data: Buffer) -> int:
    """The size that `data` declares, if it is a binary STL. The format has no signature."""
    return _STL_HEADER_SIZE + STL_TRIANGLE.itemsize * _triangle_count(data)


def read_binary_stl(data: Buffer) -> Cloud:
    count, size = _triangle_count(data), binary_stl_size(data)
    if len(data) < size:
        raise InputError(
            f"the file is truncated, or not a mesh: a binary STL of {count:,} triangles has "
            f"{size:,} bytes and this has {len(data):,}; copy it again"
        )
    if len(data) >= size + STL_TRIANGLE.itemsize:
        raise InputError(f"there is more data than the STL's {count:,} triangles; export it again")
    if count == 0:
        raise InputError(_NO_VERTICES)
    triangles = np.frombuffer(data, STL_TRIANGLE, count, _STL_HEADER_SIZE)
    cloud = _stl_mesh(triangles["corners"].reshape(-1, 3), single=True)
    if not triangles["attribute"].any():
        return cloud
    colours = StlColours(data[: _STL_HEADER_SIZE - 4], triangles["attribute"])
    return replace(cloud, native=colours, native_parts=("faces", faces.FURTHER_VALUES))


def _stl_mesh(corners: Array, single: bool) -> Cloud:
    """STL repeats a vertex in each of its triangles. Keep each where it first appears."""
    with np.errstate(invalid="ignore"):
        corners = np.ascontiguousarray(corners + 0)  # adding zero gives -0 the bytes of 0
    rows_as_bytes = corners.view(f"V{3 * corners.itemsize}").ravel()
    _, first_rows, distinct = np.unique(rows_as_bytes, return_index=True, return_inverse=True)
    order = np.argsort(first_rows)
    vertex_rows = np.empty_like(order)
    vertex_rows[order] = np.arange(len(order))
    vertices, triangles = corners[first_rows[order]], vertex_rows[distinct].reshape(-1, 3)
    return Cloud(vertices, format="stl", single=single, native_parts=("faces",), faces=triangles)
