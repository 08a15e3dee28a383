"""A binary PLY of points, written a part at a time."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace
from typing import Any, BinaryIO

import numpy as np

from regcli.core.cloud import Cloud
from regcli.io.ply.binary import binary_rows
from regcli.io.ply.header import ENCODINGS, TYPE_NAMES, Element, Header, format_header
from regcli.io.ply.writing import _vertex_element


def holds(cloud: Cloud) -> bool:
    """Whether nothing is lost, and no field's type depends on its values."""
    standard = all(values.dtype in TYPE_NAMES for values in cloud.fields.values())
    return standard and len(cloud) > 0 and not _vertices(cloud, np.dtype("f8"))[1]


def write(file: BinaryIO, parts: Iterable[Cloud], count: int, axis_type: np.dtype[Any]) -> None:
    """The parts have `count` points in all, and the same fields."""
    for number, part in enumerate(parts):
        vertex, _ = _vertices(part, axis_type)
        header = Header(ENCODINGS["binary"], elements=[replace(vertex, count=count)])
        if number == 0:
            file.write(format_header(header))
        file.write(binary_rows(vertex, header.byte_order))


def _vertices(cloud: Cloud, axis_type: np.dtype[Any]) -> tuple[Element, list[str]]:
    points = cloud.points.astype(axis_type, copy=False)
    stored = replace(cloud, points=points, single=axis_type == np.float32)
    return _vertex_element(stored, Element("vertex", len(cloud)), ["x", "y", "z"])
