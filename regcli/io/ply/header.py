"""A PLY's header, and the elements that it declares.

Names are read and written as Latin-1, so their bytes are kept in any encoding.
"""

from __future__ import annotations

import re
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple

import numpy as np

from regcli.core.arrays import Array
from regcli.core.cloud import moved_fields
from regcli.core.errors import InputError
from regcli.core.fields import mapped, vectors
from regcli.core.sim3 import Sim3
from regcli.io.arrays import coordinate_names
from regcli.io.faces import Polygons
from regcli.io.files import Buffer
from regcli.io.limits import LONGEST_HEADER

ByteOrder = Literal["<", ">"]
# The header's word for each value of --encoding.
ENCODINGS = {"ascii": "ascii", "binary": "binary_little_endian", "big-endian": "binary_big_endian"}
_STANDARD_TYPES: dict[str, np.dtype[Any]] = {
    "char": np.dtype("i1"),
    "uchar": np.dtype("u1"),
    "short": np.dtype("i2"),
    "ushort": np.dtype("u2"),
    "int": np.dtype("i4"),
    "uint": np.dtype("u4"),
    "float": np.dtype("f4"),
    "double": np.dtype("f8"),
}
TYPE_NAMES = {dtype: name for name, dtype in _STANDARD_TYPES.items()}
# Many writers use NumPy's names, such as float32, and three types that the standard lacks.
_TYPES = _STANDARD_TYPES | {
    dtype.name: dtype for dtype in (*TYPE_NAMES, np.dtype("i8"), np.dtype("u8"), np.dtype("f2"))
}


class Property(NamedTuple):
    name: str
    type: np.dtype[Any]
    length_type: np.dtype[Any] | None = None  # set for a list

    @property
    def length_key(self) -> str:
        """A name for the column of a list's lengths. No property's name holds a space."""
        return f" {self.name}"


class Lists(NamedTuple):
    """The values of a list property: every row's length, and all the items end to end."""

    lengths: Array
    items: Array


@dataclass(eq=False)
class Element:
    name: str
    count: int
    properties: list[Property] = field(default_factory=list)
    scalars: dict[str, Array] = field(default_factory=dict)
    lists: dict[str, Lists] = field(default_factory=dict)
    records: Array | None = None  # the structured array that `scalars` are views of, if any

    @property
    def is_vertex(self) -> bool:
        return self.name.lower() in ("vertex", "vertices")

    @property
    def list_properties(self) -> list[Property]:
        return [prop for prop in self.properties if prop.length_type is not None]

    @property
    def corners(self) -> Lists | None:
        """The vertices' rows, in an element of faces or strips."""
        lists = {name.lower(): values for name, values in self.lists.items()}
        return lists.get("vertex_indices") or lists.get("vertex_index")

    def coordinate_names(self) -> list[str]:
        return coordinate_names([prop.name for prop in self.properties if prop.length_type is None])

    def _is_identity_camera(self) -> bool:
        """PCL writes this where there is no viewpoint, and its viewer applies it to the points."""
        names = [stem + axis for stem in ("view_p", "x_axis", "y_axis", "z_axis") for axis in "xyz"]
        if self.count != 1 or not self.scalars.keys() >= set(names):
            return False
        return [self.scalars[name][0] for name in names] == [0, 0, 0, *np.eye(3).flat]

    def moved(self, transform: Sim3) -> Element:
        """Moves what follows the vertices: faces' normals, and the camera that PCL writes."""
        scalars = self.scalars
        if self.count and not self.is_vertex and not self._is_identity_camera():
            scalars, _ = moved_fields(scalars, transform)
            rotation = Sim3(rotation=transform.rotation)
            motions = {"viewp": transform, "xaxis": rotation, "yaxis": rotation, "zaxis": rotation}
            for stem, motion in motions.items():
                for names in vectors(scalars, stem, "xyz"):
                    scalars = scalars | mapped(scalars, names, motion.apply)
        new_types = {
            name: values.dtype.newbyteorder("=")
            for name, values in scalars.items()
            if values is not self.scalars[name]
        }
        properties = [
            prop._replace(type=new_types.get(prop.name, prop.type)) for prop in self.properties
        ]
        return Element(self.name, self.count, properties, scalars, self.lists)


@dataclass
class Header:
    """Reading the body fills in the elements' values."""

    encoding: str = ""
    comments: list[bytes] = field(default_factory=list)  # with obj_info lines, and not decoded
    elements: list[Element] = field(default_factory=list)
    line_count: int = 0

    @property
    def byte_order(self) -> ByteOrder:
        return ">" if self.encoding == "binary_big_endian" else "<"

    @property
    def surface(self) -> Element | None:
        """The element of faces or of triangle strips."""
        for element in self.elements:
            names_faces = element.name.lower() in ("face", "faces", "tristrips")
            if names_faces and element.count and element.corners:
                return element
        return None

    @property
    def polygons(self) -> Polygons | None:
        """None for strips."""
        surface = self.surface
        if not surface or not surface.corners or surface.name.lower() == "tristrips":
            return None
        return Polygons(*surface.corners)

    def vertex(self) -> Element:
        for element in self.elements:
            if element.is_vertex:
                return element
        raise InputError("there are no points: the header declares no vertex element")

    def moved(self, transform: Sim3) -> Header:
        return replace(self, elements=[element.moved(transform) for element in self.elements])


def truncated(element: Element, rows_found: int) -> InputError:
    return InputError(
        f"the file is truncated: the header declares {element.count:,} rows of {element.name} "
        f"and there is data for {rows_found:,}; copy it again, or mend the count"
    )


def too_much_data(extra: str) -> InputError:
    return InputError(
        f"there is more data than the header declares ({extra}); "
        "check its counts and its property types"
    )


def parse_header(data: Buffer) -> tuple[Header, int]:
    """The header, and where the body starts."""
    head = data[:LONGEST_HEADER]
    newline = b"\r" if b"\rformat" in head[:32] else b"\n"
    header = Header(line_count=1)
    start = head.find(newline) + 1  # after "ply"
    while True:
        end = head.find(newline, start)
        if end < 0:
            if head[start:].strip() != b"end_header":
                break
            end = len(head)
        line = head[start:end].strip()
        start = end + 1
        header.line_count += 1
        if not line:
            continue
        keyword, *words = (word.decode("latin-1") for word in line.split())
        keyword = keyword.lower()
        if keyword == "end_header":
            if header.encoding not in ENCODINGS.values():
                raise InputError(
                    f"the header's format is {header.encoding or 'missing'}; "
                    "expected ascii or binary_*_endian"
                )
            return header, min(start, len(data))
        if keyword.startswith(("comment", "obj_info")):
            header.comments.append(line)
        elif not _add_declaration(header, keyword, words):
            raise InputError(
                f"line {header.line_count} of the header makes no sense before end_header: "
                f"{line[:60]!r}"
            )
    cause = "the file is truncated" if len(data) <= LONGEST_HEADER else "none in the first MiB"
    raise InputError(f"the header has no end_header line ({cause}); copy the file again")


def _add_declaration(header: Header, keyword: str, words: list[str]) -> bool:
    """False if the line is not a valid declaration."""
    match keyword, words:
        case "format", [encoding, *_]:
            header.encoding = encoding.lower()
        case "element", [name, count] if re.fullmatch(r"[0-9]{1,39}", count):
            header.elements.append(Element(name, int(count)))
        case "property", [*type_names, name] if header.elements:
            properties = header.elements[-1].properties
            if any(name == other.name for other in properties):
                raise InputError(f"the header declares the property {name!r} twice")
            prop = _parse_property(name, [word.lower() for word in type_names])
            if prop is None:
                return False
            properties.append(prop)
        case _:
            return False
    return True


def _parse_property(name: str, type_names: list[str]) -> Property | None:
    match type_names:
        case [item] if item in _TYPES:
            return Property(name, _TYPES[item])
        case ["list", length, item] if length in _TYPES and item in _TYPES:
            if _TYPES[length].kind in "iu":
                return Property(name, _TYPES[item], _TYPES[length])
    return None


def format_header(header: Header) -> bytes:
    def type_name(dtype: np.dtype[Any]) -> str:
        return TYPE_NAMES.get(dtype, dtype.name)

    declarations = []
    for element in header.elements:
        declarations.append(f"element {element.name} {element.count}")
        for prop in element.properties:
            kind = type_name(prop.type)
            if prop.length_type is not None:
                kind = f"list {type_name(prop.length_type)} {kind}"
            declarations.append(f"property {kind} {prop.name}")
    lines = [b"ply", f"format {header.encoding} 1.0".encode(), *header.comments]
    lines += [line.encode("latin-1") for line in declarations]
    return b"\n".join([*lines, b"end_header\n"])
