"""The PCD header."""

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
from regcli.io.files import Buffer
from regcli.io.limits import LONGEST_HEADER, MOST_FIELDS
from regcli.io.text import number

ENCODINGS = {"ascii": "ascii", "binary": "binary", "compressed": "binary_compressed"}
MOST_VALUES = 1 << 15  # to a point; PCL's longest descriptor has 1,980
PADDING = "_"
AT_ORIGIN = (0.0, 0.0, 0.0, 1.0, 0.0, 0.0, 0.0)
_TYPES = {
    f"{kind}{size}": np.dtype(f"<{kind}{size}")
    for kind in "iuf"
    for size in (1, 2, 4, 8)
    if kind + str(size) != "f1"
}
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
_TITLE = b"# .PCD v0.7 - Point Cloud Data file format"
_ANY_TITLE = re.compile(rb"(?i)#\s*\.PCD v\.?[\d.]+( - Point Cloud Data file format)?")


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
    viewpoint: tuple[float, ...] = AT_ORIGIN  # the sensor's pose: tx ty tz qw qx qy qz
    comments: tuple[bytes, ...] = ()
    lines: int = 0
    colour_top: int = 0  # the fourth byte of a packed rgb, where every point has the same

    @property
    def row_size(self) -> int:
        return sum(field.size for field in self.fields)

    def moved(self, transform: Sim3) -> Header:
        position = transform.apply(self.viewpoint[:3])
        orientation = turned_quaternions(np.array(self.viewpoint[3:]), transform)
        return replace(self, viewpoint=(*position.tolist(), *orientation.tolist()))


def record_type(fields: tuple[Field, ...]) -> np.dtype[Any]:
    """A row, with its members named by position, as padding repeats one name."""
    return np.dtype(
        [(f"f{index}", field.type, (field.length,)) for index, field in enumerate(fields)]
    )


def parse_header(data: Buffer) -> tuple[Header, int]:
    """The header, and where the body starts."""
    head = data[:LONGEST_HEADER]
    newline = b"\r" if re.match(rb"[^\r\n]*\r+[^\r\n]", head) else b"\n"
    at, lines = 3 * head.startswith(codecs.BOM_UTF8), 0
    entries: dict[str, list[str]] = {}
    comments = []
    while "DATA" not in entries:
        end = head.find(newline, at)
        if end < 0 and not (len(data) == len(head) and head[at:].upper().split()[:1] == [b"DATA"]):
            cause = "the file is truncated" if len(data) == len(head) else "none in the first MiB"
            raise InputError(f"the header has no DATA line ({cause}); copy the file again")
        end = len(head) if end < 0 else end
        line, at, lines = head[at:end].strip(), end + 1, lines + 1
        if line.startswith(b"#"):
            comments += [] if _ANY_TITLE.fullmatch(line) else [line]
        elif line:
            keyword, *words = (
                word.decode("utf-8", "replace") for word in re.split(rb"\s#", line)[0].split()
            )
            keyword = keyword.upper().replace("COLUMNS", "FIELDS")
            if keyword not in _KEYWORDS or keyword in entries:
                raise InputError(
                    f"line {lines} of the header makes no sense before DATA: {line[:60]!r}; mend it"
                )
            entries[keyword] = words
    if (encoding := " ".join(entries["DATA"]).lower()) not in ENCODINGS.values():
        raise InputError(
            f"the header's DATA is {encoding[:40]!r}, so the file is damaged or truncated; "
            "expected ascii, binary or binary_compressed"
        )
    if "POINTS" not in entries and "WIDTH" not in entries:
        raise InputError("the header has neither POINTS nor WIDTH; add the number of points")
    (height,) = _whole_numbers(entries, "HEIGHT", [1])
    (width,) = _whole_numbers(entries, "WIDTH", [0])
    (points,) = _whole_numbers(entries, "POINTS", [width * height])
    header = Header(
        _fields(entries),
        points,
        width,
        height,
        encoding,
        _viewpoint(entries),
        tuple(comments),
        lines,
    )
    return header, min(at, len(data))


def _whole_numbers(entries: dict[str, list[str]], keyword: str, default: list[int]) -> list[int]:
    if (words := entries.get(keyword)) is None:
        return default
    if len(words) != len(default) or not all(re.fullmatch(r"[0-9]{1,19}", word) for word in words):
        wanted = (
            f"{len(default)} whole numbers, one for each field"
            if len(default) > 1
            else "one whole number"
        )
        raise InputError(
            f"the header's {keyword} is {' '.join(words)[:60]!r}, and must be {wanted}; mend it"
        )
    return [int(word) for word in words]


def _fields(entries: dict[str, list[str]]) -> tuple[Field, ...]:
    if not (names := entries.get("FIELDS")):
        raise InputError("the header has no FIELDS, so there is no x, y, z; mend it")
    if len(names) > MOST_FIELDS:
        raise InputError(
            f"the header declares {len(names):,} fields, and the limit is {MOST_FIELDS:,}"
        )
    sizes, lengths = (
        _whole_numbers(entries, "SIZE", [4] * len(names)),
        _whole_numbers(entries, "COUNT", [1] * len(names)),
    )
    if len(kinds := entries.get("TYPE", ["F"] * len(names))) != len(names):
        raise InputError(
            f"the header has {len(names)} FIELDS and {len(kinds)} letters in TYPE; mend it"
        )
    if sum(lengths) > MOST_VALUES:
        raise InputError(
            f"the header declares {sum(lengths):,} values to a point, and the limit is {MOST_VALUES:,}"
        )
    fields, seen = [], set()
    for name, kind, size, length in zip(names, kinds, sizes, lengths, strict=True):
        if (dtype := _TYPES.get(f"{kind.lower()}{size}")) is None:
            raise InputError(
                f"the field {name[:40]!r} has TYPE {kind[:8]!r} and SIZE {size}, which is no PCD type"
            )
        if name in seen and name != PADDING:
            raise InputError(f"the header declares the field {name[:40]!r} twice; rename one")
        seen.add(name)
        fields += [Field(name, dtype, length)] if length else []
    return tuple(fields)


def _viewpoint(entries: dict[str, list[str]]) -> tuple[float, ...]:
    if (words := entries.get("VIEWPOINT")) is None:
        return AT_ORIGIN
    values = tuple(
        value for word in words if (value := number(word)) is not None and not math.isinf(value)
    )
    if not len(values) == len(words) == 7:
        raise InputError(
            f"the header's VIEWPOINT is {' '.join(words)[:60]!r}; expected tx ty tz qw qx qy qz"
        )
    return values


def format_header(header: Header) -> bytes:
    entries: dict[str, list[Any]] = {
        "VERSION": ["0.7"],
        "FIELDS": [field.name for field in header.fields],
        "SIZE": [field.type.itemsize for field in header.fields],
        "TYPE": [field.type.kind.upper() for field in header.fields],
        "COUNT": [field.length for field in header.fields],
        "WIDTH": [header.width],
        "HEIGHT": [header.height],
        "VIEWPOINT": [repr(value + 0.0).removesuffix(".0") for value in header.viewpoint],
        "POINTS": [header.points],
        "DATA": [header.encoding],
    }
    lines = [" ".join([keyword, *map(str, words)]).encode() for keyword, words in entries.items()]
    return b"\n".join([_TITLE, *header.comments, *lines, b""])


def truncated(header: Header, found: int) -> InputError:
    return InputError(
        f"the file is truncated: the header declares {header.points:,} points and there is data for {found:,}; "
        "copy it again, or mend POINTS"
    )


def too_much_data(extra: str) -> InputError:
    return InputError(
        f"there is more data than the header declares ({extra}); check its POINTS, SIZE and COUNT"
    )
