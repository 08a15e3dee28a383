"""Writing OBJ, OFF and STL. Each function returns the names of what its format cannot hold."""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterator
from dataclasses import replace
from typing import BinaryIO

import numpy as np

from regcli.core.arrays import Array, blocks, lengths
from regcli.core.cloud import Cloud
from regcli.core.errors import InputError
from regcli.core.precision import float32_suffices
from regcli.io import faces
from regcli.io.attributes import pop_colours, pop_normals
from regcli.io.mesh.vertex_lists import (
    OBJ_NORMAL,
    OBJ_VERTEX,
    STL_TRIANGLE,
    ObjText,
    OffFaces,
    StlColours,
    parse_lines,
)

_THREE_NUMBERS = rb"[ \t]*[^\s#]+[ \t]+[^\s#]+[ \t]+[^\s#]+"
_STL_TITLE = b"Binary STL".ljust(80)  # one that starts with "solid" would pass for text
_STL_FACET = (
    "facet normal {} {} {}\n outer loop\n" + "  vertex {} {} {}\n" * 3 + " endloop\nendfacet\n"
)


def write_obj(file: BinaryIO, cloud: Cloud) -> list[str]:
    source = cloud.native
    if isinstance(source, ObjText) and len(_vectors(source.text, OBJ_VERTEX)) == len(cloud):
        file.write(_rewritten_obj(source, cloud))
        return [name for name in cloud.fields if name not in source.field_names]

    fields = dict(cloud.fields)
    normals = pop_normals(fields)
    colours, lost = pop_colours(fields)
    if len(colours) == 4 and (colours[3] < 255).any():
        lost.append("alpha")
    unit_colours = [(channel / 255).round(6) for channel in colours[:3]]
    _write_lines(file, _lines("v ", [*_coordinates(cloud), *unit_colours]))
    if normals:
        _write_lines(file, _lines("vn ", normals))
    corner = "{0}//{0}" if normals else "{0}"
    polygons = _polygon_lists(faces.polygons(cloud))
    _write_lines(
        file, (" ".join(["f", *(corner.format(row + 1) for row in rows)]) for rows in polygons)
    )
    return [*faces.other_parts(cloud), *lost, *fields]


def _rewritten_obj(source: ObjText, cloud: Cloud) -> bytes:
    """The file's own text, with the cloud's points and with its normals turned."""
    text = _with_vectors(source.text, OBJ_VERTEX, _coordinates(cloud))
    normal_lines = _vectors(text, OBJ_NORMAL)
    if normal_lines and source.transform.degrees > 0:
        normals = parse_lines(normal_lines, "normal")[0] @ source.transform.rotation.T
        text = _with_vectors(text, OBJ_NORMAL, list(normals.astype(np.float32).T))
    return text[1:]


def _vectors(text: bytes, keyword: bytes) -> list[bytes]:
    """What `_with_vectors` replaces."""
    return re.findall(keyword + b"(" + _THREE_NUMBERS + b")", text)


def _with_vectors(text: bytes, keyword: bytes, columns: list[Array]) -> bytes:
    """Replaces the three numbers after each match of `keyword` by the next row."""
    rows = _lines(" ", columns)
    pattern = b"(" + keyword + b")" + _THREE_NUMBERS
    return re.sub(pattern, lambda match: match[1].rstrip() + next(rows).encode(), text)


def write_off(file: BinaryIO, cloud: Cloud) -> list[str]:
    fields = dict(cloud.fields)
    normals = pop_normals(fields)
    colours, lost = pop_colours(fields)
    if len(colours) == 3:  # readers of COFF expect an alpha
        colours.append(np.full(len(cloud), 255, np.uint8))
    polygons = faces.polygons(cloud)
    keyword = f"{'C' if colours else ''}{'N' if normals else ''}OFF"
    file.write(f"{keyword}\n{len(cloud)} {len(polygons.sizes)} 0\n".encode())
    _write_lines(file, _lines("", [*_coordinates(cloud), *normals, *colours]))
    parts = faces.other_parts(cloud)
    if isinstance(cloud.native, OffFaces) and cloud.faces is not None:
        file.write(b"\n".join([*cloud.native.lines, b""]))
        parts = [part for part in parts if part != faces.FURTHER_VALUES]
    else:
        lists = _polygon_lists(polygons)
        _write_lines(file, (" ".join(map(str, [len(rows), *rows])) for rows in lists))
    return [*parts, *lost, *fields]


def write_stl(file: BinaryIO, cloud: Cloud) -> list[str]:
    """Binary, which is float32, or text where that would round the points too much."""
    triangles = cloud.faces
    if triangles is None or len(triangles) == 0:
        raise InputError("STL holds only faces, and these points have none; write PLY or OBJ")
    lost = [*faces.other_parts(cloud), *cloud.fields]
    if not np.bincount(triangles.reshape(-1), minlength=len(cloud)).all():
        lost.append("points that are in no face")
    if not float32_suffices(replace(cloud, single=True)):
        file.write(b"solid mesh\n")
        for rows in blocks(len(triangles)):
            facets = _facets(cloud.points[triangles[rows]]).reshape(-1, 12).tolist()
            file.write("".join(_STL_FACET.format(*facet) for facet in facets).encode())
        file.write(b"endsolid mesh\n")
        return lost

    colours = StlColours(_STL_TITLE, np.zeros(len(triangles), np.uint16))
    if isinstance(cloud.native, StlColours) and len(cloud.native.attributes) == len(triangles):
        colours = cloud.native
        lost = [part for part in lost if part != faces.FURTHER_VALUES]
    file.write(colours.title + len(triangles).to_bytes(4, "little"))
    for rows in blocks(len(triangles)):
        table = _facets(cloud.points[triangles[rows]])
        records = np.empty(len(table), STL_TRIANGLE)
        records["normal"], records["corners"] = table[:, 0], table[:, 1:]
        records["attribute"] = colours.attributes[rows]
        file.write(records.tobytes())
    return lost


@np.errstate(all="ignore")
def _facets(corners: Array) -> Array:
    """(F, 4, 3): each triangle's unit normal, which is 0 without an area, and then its corners."""
    corners = corners.astype(np.float64)
    normals = np.cross(corners[:, 1] - corners[:, 0], corners[:, 2] - corners[:, 0])
    normals = np.nan_to_num(normals / lengths(normals)[:, None], posinf=0, neginf=0)
    return np.concatenate([normals[:, None], corners], axis=1)


def _coordinates(cloud: Cloud) -> list[Array]:
    return list(cloud.points.astype(cloud.storage_type(), copy=False).T)


def _lines(start: str, columns: list[Array]) -> Iterator[str]:
    """Each value is the shortest text that reads back the same in its column's type."""
    for rows in blocks(len(columns[0])):
        words = [column[rows].astype(str).tolist() for column in columns]
        yield from (start + " ".join(row) for row in zip(*words, strict=True))


def _polygon_lists(polygons: faces.Polygons) -> Iterator[list[int]]:
    corners = itertools.chain.from_iterable(
        polygons.corners[part].astype(np.int64).tolist() for part in blocks(len(polygons.corners))
    )
    return (list(itertools.islice(corners, size)) for size in polygons.sizes.tolist())


def _write_lines(file: BinaryIO, lines: Iterator[str]) -> None:
    while some := list(itertools.islice(lines, 1 << 16)):
        file.write("\n".join([*some, ""]).encode())
