"""A PCD's header."""

from __future__ import annotations

import codecs
import math
import re
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from regcli.core.errors import InputError
from regcli.core.sim3 import Sim3
from regcli.core.splats import turned_quaternions
from regcli.io.arrays import coordinate_names
from regcli.io.attributes import RGB
from regcli.io.files import Buffer
from regcli.io.limits import LONGEST_HEADER, MOST_FIELDS
from regcli.io.text import number

# The header's word for each value of --encoding.
ENCODINGS = {"ascii": "ascii", "binary": "binary", "compressed": "binary_compressed"}
_KEYWORDS = (
    "VERSION",
    "FIELDS",
    "SIZE",
    "TYPE",
    "COUNT",
    "WIDTH",
    "HEIGHT",
    "VIEWPOINT",
    "POINTS",
    "DATA",
)
_TYPES = ("i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8", "f2", "f4", "f8")  # TYPE, then SIZE
_TITLE = b"# .PCD v0.7 - Point Cloud Data file format"
_ANY_TITLE = re.compile(rb"(?i)#\s*\.PCD v\.?[\d.]+( - Point Cloud Data file format)?")
MAX_VALUES_PER_POINT = 1 << 15  # PCL's longest descriptor has 1,980
PADDING = "_"  # the name of any field that only fills space
_IDENTITY_VIEWPOINT = (0.0, 0.0, 0.0, 1.0, 0.0, 0.0, 0.0)
NORMALS = {"normal_x": "nx", "normal_y": "ny", "normal_z": "nz"}  # PCL's names, and a Cloud's


class Field(NamedTuple):
    name: str
    type: np.dtype[Any]
    length: int = 1  # COUNT

    @property
    def size(self) -> int:
        return self.type.itemsize * self.length


@dataclass(frozen=True)
class Header:
    fields: tuple[Field, ...] = ()
    points: int = 0
    width: int = 0
    height: int = 1
    encoding: str = "binary"
    viewpoint: tuple[float, ...] = _IDENTITY_VIEWPOINT  # the sensor's pose: tx ty tz qw qx qy qz
    comments: tuple[bytes, ...] = ()
    line_count: int = 0
    constant_alpha: int = 0  # the fourth byte of a packed rgb, where every point has the same

    @property
    def row_size(self) -> int:
        return sum(field.size for field in self.fields)

    def record_type(self) -> np.dtype[Any]:
        """A row. Its members are named f0, f1, ..., as padding repeats one name."""
        return np.dtype([("", field.type, (field.length,)) for field in self.fields])

    def coordinate_names(self) -> list[str]:
        axes = coordinate_names([field.name for field in self.fields])
        if any(field.length != 1 for field in self.fields if field.name in axes):
            raise InputError("x, y and z must each have a COUNT of 1; mend the header")
        return axes

    def packed_colour(self) -> Field | None:
        """The field to split into channels: four bytes, 0xAARRGGBB, as one float or one integer.

        None if other fields have the channels' names.
        """
        if any(field.name in (*RGB, "alpha") for field in self.fields):
            return None
        for field in self.fields:
            if field.name.lower() in ("rgb", "rgba") and field.size == field.type.itemsize == 4:
                return field
        return None

    @property
    def has_viewpoint(self) -> bool:
        """False for the identity, which writers put where there is none, and for all zeros."""
        return any(self.viewpoint[:3]) or any(self.viewpoint[4:])

    def moved(self, transform: Sim3) -> Header:
        """An identity viewpoint stays, as viewers apply the viewpoint to the points."""
        if not self.has_viewpoint:
            return self
        position = transform.apply(self.viewpoint[:3])
        orientation = turned_quaternions(np.array(self.viewpoint[3:]), transform)
        return replace(self, viewpoint=(*position.tolist(), *orientation.tolist()))


def truncated(header: Header, rows_found: int) -> InputError:
    return InputError(
        f"the file is truncated: the header declares {header.points:,} points "
        f"and there is data for {rows_found:,}; copy it again, or mend POINTS"
    )


def too_much_data(extra: str) -> InputError:
    return InputError(
        f"there is more data than the header declares ({extra}); check its POINTS, SIZE and COUNT"
    )


def parse_header(data: Buffer) -> tuple[Header, int]:
    """The header, and where the body starts."""
    head = data[:LONGEST_HEADER]
    is_whole_file = len(head) == len(data)
    newline = b"\r" if re.match(rb"[^\r\n]*\r+[^\r\n]", head) else b"\n"
    start = len(codecs.BOM_UTF8) if head.startswith(codecs.BOM_UTF8) else 0
    line_count = 0
    entries: dict[str, list[str]] = {}
    comments = []
    while "DATA" not in entries:
        end = head.find(newline, start)
        if end < 0:
            if not is_whole_file or head[start:].upper().split()[:1] != [b"DATA"]:
                cause = "the file is truncated" if is_whole_file else "none in the first MiB"
                raise InputError(f"the header has no DATA line ({cause}); copy the file again")
            end = len(head)
        line = head[start:end].strip()
        start = end + 1
        line_count += 1
        if line.startswith(b"#"):
            if not _ANY_TITLE.fullmatch(line):
                comments.append(line)
        elif line:
            before_comment = re.split(rb"\s#", line)[0]
            keyword, *words = (word.decode("utf-8", "replace") for word in before_comment.split())
            keyword = keyword.upper().replace("COLUMNS", "FIELDS")  # the name in old versions
            if keyword not in _KEYWORDS or keyword in entries:
                raise InputError(
                    f"line {line_count} of the header makes no sense before DATA: "
                    f"{line[:60]!r}; mend it"
                )
            entries[keyword] = words

    encoding = " ".join(entries["DATA"]).lower()
    if encoding not in ENCODINGS.values():
        raise InputError(
            f"the header's DATA is {encoding[:40]!r}, so the file is damaged or truncated; "
            "expected ascii, binary or binary_compressed"
        )
    if "POINTS" not in entries and "WIDTH" not in entries:
        raise InputError("the header has neither POINTS nor WIDTH; add the number of points")
    (height,) = _parse_integers(entries, "HEIGHT", default=[1])
    (width,) = _parse_integers(entries, "WIDTH", default=[0])
    (points,) = _parse_integers(entries, "POINTS", default=[width * height])
    header = Header(
        fields=_parse_fields(entries),
        points=points,
        width=width,
        height=height,
        encoding=encoding,
        viewpoint=_parse_viewpoint(entries),
        comments=tuple(comments),
        line_count=line_count,
    )
    return header, min(start, len(data))


def _parse_integers(entries: dict[str, list[str]], keyword: str, default: list[int]) -> list[int]:
    """The entry must have as many numbers as `default`."""
    words = entries.get(keyword)
    if words is None:
        return default
    if len(words) == len(default) and all(re.fullmatch(r"[0-9]{1,19}", word) for word in words):
        return [int(word) for word in words]
    wanted = "one whole number"
    if len(default) > 1:
        wanted = f"{len(default)} whole numbers, one for each field"
    raise InputError(
        f"the header's {keyword} is {' '.join(words)[:60]!r}, and must be {wanted}; mend it"
    )


def _parse_fields(entries: dict[str, list[str]]) -> tuple[Field, ...]:
    names = entries.get("FIELDS")
    if not names:
        raise InputError("the header has no FIELDS, so there is no x, y, z; mend it")
    if len(names) > MOST_FIELDS:
        raise InputError(
            f"the header declares {len(names):,} fields, and the limit is {MOST_FIELDS:,}"
        )
    sizes = _parse_integers(entries, "SIZE", default=[4] * len(names))
    lengths = _parse_integers(entries, "COUNT", default=[1] * len(names))
    kinds = entries.get("TYPE", ["F"] * len(names))
    if len(kinds) != len(names):
        raise InputError(
            f"the header has {len(names)} FIELDS and {len(kinds)} letters in TYPE; mend it"
        )
    if sum(lengths) > MAX_VALUES_PER_POINT:
        raise InputError(
            f"the header declares {sum(lengths):,} values to a point, "
            f"and the limit is {MAX_VALUES_PER_POINT:,}"
        )

    fields = []
    seen = set()
    for name, kind, size, length in zip(names, kinds, sizes, lengths, strict=True):
        code = f"{kind.lower()}{size}"
        if code not in _TYPES:
            raise InputError(
                f"the field {name[:40]!r} has TYPE {kind[:8]!r} and SIZE {size}, "
                "which is no PCD type"
            )
        if name in seen and name != PADDING:
            raise InputError(f"the header declares the field {name[:40]!r} twice; rename one")
        seen.add(name)
        if length:
            fields.append(Field(name, np.dtype(f"<{code}"), length))
    return tuple(fields)


def _parse_viewpoint(entries: dict[str, list[str]]) -> tuple[float, ...]:
    words = entries.get("VIEWPOINT")
    if words is None:
        return _IDENTITY_VIEWPOINT
    values = [value for value in map(number, words) if value is not None and not math.isinf(value)]
    if not len(values) == len(words) == 7:
        raise InputError(
            f"the header's VIEWPOINT is {' '.join(words)[:60]!r}; expected tx ty tz qw qx qy qz"
        )
    return tuple(values)


def format_header(header: Header) -> bytes:
    entries: dict[str, list[Any]] = {
        "VERSION": ["0.7"],
        "FIELDS": [field.name for field in header.fields],
        "SIZE": [field.type.itemsize for field in header.fields],
        "TYPE": [field.type.kind.upper() for field in header.fields],
        "COUNT": [field.length for field in header.fields],
        "WIDTH": [header.width],
        "HEIGHT": [header.height],
        # Adding zero turns -0.0 into 0.0.
        "VIEWPOINT": [repr(value + 0.0).removesuffix(".0") for value in header.viewpoint],
        "POINTS": [header.points],
        "DATA": [header.encoding],
    }
    lines = [" ".join([keyword, *map(str, words)]).encode() for keyword, words in entries.items()]
    return b"\n".join([_TITLE, *header.comments, *lines, b""])
