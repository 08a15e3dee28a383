"""The PLY header, and the elements that it declares."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from regcli.core.arrays import Array
from regcli.core.cloud import moved_fields
from regcli.core.errors import InputError
from regcli.core.fields import mapped, vectors
from regcli.core.sim3 import Sim3
from regcli.io.files import Buffer
from regcli.io.limits import LONGEST_HEADER

ENCODINGS = {"ascii": "ascii", "binary": "binary_little_endian", "big-endian": "binary_big_endian"}
_CLASSIC = {
    "char": "i1",
    "uchar": "u1",
    "short": "i2",
    "ushort": "u2",
    "int": "i4",
    "uint": "u4",
    "float": "f4",
    "double": "f8",
}
TYPE_NAMES = {np.dtype(code): name for name, code in _CLASSIC.items()}
_TYPES = {name: np.dtype(code) for name, code in _CLASSIC.items()}
_TYPES |= {
    dtype.name: dtype for dtype in (*TYPE_NAMES, np.dtype("i8"), np.dtype("u8"), np.dtype("f2"))
}


class Property(NamedTuple):
    name: str
    type: np.dtype[Any]
    length_type: np.dtype[Any] | None = None  # for a list


class Lists(NamedTuple):
    """A list property: every row's length, and all the items end to end."""

    lengths: Array
    items: Array


@dataclass(eq=False)
class Element:
    name: str
    count: int
    properties: list[Property] = field(default_factory=list)
    scalars: dict[str, Array] = field(default_factory=dict)
    lists: dict[str, Lists] = field(default_factory=dict)
    records: Array | None = (
        None  # the structured array that `scalars` are views of, if there is one
    )


@dataclass
class Header:
    encoding: str
    notes: list[bytes]  # comment and obj_info lines, in whatever encoding they had
    elements: list[Element]
    lines: int = 0

    @property
    def order(self) -> Any:
        return ">" if self.encoding == "binary_big_endian" else "<"

    def moved(self, transform: Sim3) -> Header:
        """Other elements follow the vertices: faces' normals, and the camera that PCL writes."""
        elements = []
        for element in self.elements:
            scalars = element.scalars
            if element.count and element.name.lower() not in ("vertex", "vertices"):
                scalars, _ = moved_fields(scalars, transform)
                for stem in ("viewp", "xaxis", "yaxis", "zaxis"):
                    motion = transform if stem == "viewp" else Sim3(rotation=transform.rotation)
                    for names in vectors(scalars, stem, "xyz"):
                        scalars = scalars | mapped(scalars, names, motion.apply)
            changed = {
                name: v.dtype.newbyteorder("=")
                for name, v in scalars.items()
                if v is not element.scalars[name]
            }
            properties = [p._replace(type=changed.get(p.name, p.type)) for p in element.properties]
            elements.append(
                Element(element.name, element.count, properties, scalars, element.lists)
            )
        return Header(self.encoding, self.notes, elements, self.lines)


def parse_header(data: Buffer) -> tuple[Header, int]:
    """The header, and where the body starts."""
    head, header = data[:LONGEST_HEADER], Header("", [], [], 1)
    newline = b"\r" if b"\rformat" in head[:32] else b"\n"
    at = head.find(newline) + 1
    while (end := head.find(newline, at)) >= 0 or (
        end := len(head) if head[at:].strip() == b"end_header" else -1
    ) >= 0:
        line, at = head[at:end].strip(), end + 1
        header.lines += 1
        words = [word.decode("latin-1") for word in line.split()]
        if words and words[0].lower() == "end_header":
            if header.encoding not in ENCODINGS.values():
                raise InputError(
                    f"the header's format is {header.encoding or 'missing'}; expected ascii or binary_*_endian"
                )
            return header, min(at, len(data))
        if words and words[0].lower().startswith(("comment", "obj_info")):
            header.notes.append(line)
        elif words and not _declare(header, words[0].lower(), words[1:]):
            raise InputError(
                f"line {header.lines} of the header makes no sense before end_header: {line[:60]!r}"
            )
    cause = "the file is truncated" if len(data) <= LONGEST_HEADER else "none in the first MiB"
    raise InputError(f"the header has no end_header line ({cause}); copy the file again")


def _declare(header: Header, keyword: str, words: list[str]) -> bool:
    match keyword, words:
        case "format", [encoding, *_]:
            header.encoding = encoding.lower()
        case "element", [name, count] if count.isascii() and count.isdecimal() and len(count) < 40:
            header.elements.append(Element(name, int(count)))
        case "property", [*kinds, name] if header.elements:
            types = [_TYPES.get(kind.lower()) for kind in kinds]
            properties = header.elements[-1].properties
            if any(name == other.name for other in properties):
                raise InputError(f"the header declares the property {name!r} twice")
            match types:
                case [np.dtype() as item]:
                    properties.append(Property(name, item))
                case [_, np.dtype(kind="i" | "u") as length, np.dtype() as item] if (
                    kinds[0].lower() == "list"
                ):
                    properties.append(Property(name, item, length))
                case _:
                    return False
        case _:
            return False
    return True


def format_header(header: Header) -> bytes:
    lines = [b"ply", f"format {header.encoding} 1.0".encode(), *header.notes]
    for element in header.elements:
        lines.append(f"element {element.name} {element.count}".encode("latin-1"))
        for p in element.properties:
            kinds = [
                TYPE_NAMES.get(kind, kind.name)
                for kind in (p.length_type, p.type)
                if kind is not None
            ]
            lines.append(
                " ".join(["property", *["list"] * (len(kinds) - 1), *kinds, p.name]).encode(
                    "latin-1"
                )
            )
    return b"\n".join([*lines, b"end_header\n"])


def truncated(element: Element, found: int) -> InputError:
    return InputError(
        f"the file is truncated: the header declares {element.count:,} rows of {element.name} and there is data for "
        f"{found:,}; copy it again, or mend the count"
    )


def too_much_data(extra: str) -> InputError:
    return InputError(
        f"there is more data than the header declares ({extra}); check its counts and its property types"
    )


def positions(starts: Array, lengths: Array, step: int = 1) -> Array:
    """start, start + step, ... for each list, end to end."""
    return np.repeat(starts - step * (np.cumsum(lengths) - lengths), lengths) + step * np.arange(
        lengths.sum()
    )
