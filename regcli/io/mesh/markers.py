"""Telling a glTF scene's surface from what is only drawn into it, such as the cameras.

Depth-Anything-3 draws a camera as lines. DUSt3R, VGGT and their successors draw a pyramid of thin
triangles, each in both windings, and DUSt3R adds the image on a two-sided rectangle.
"""

from __future__ import annotations

from typing import Literal, NamedTuple

from regcli.core.arrays import Array

MOST_VERTICES = 256  # of a marker that is made of faces
_PYRAMID_FACES = 48
_POINTS_PER_VERTEX = 20  # a cloud is at least this much larger than a marker beside it


class Shape(NamedTuple):
    """One primitive of a scene."""

    kind: Literal["points", "lines", "faces"]
    vertices: int
    triangles: Array | None = None  # of faces with at most `MOST_VERTICES`


def find(shapes: list[Shape]) -> list[bool]:
    """Which shapes are markers. In a scene that has nothing else, none is."""
    points = sum(shape.vertices for shape in shapes if shape.kind == "points")
    small = [shape.triangles for shape in shapes if shape.triangles is not None]
    has_cameras = any(len(each) == _PYRAMID_FACES and _is_two_sided(each) for each in small)

    def is_marker(shape: Shape) -> bool:
        if shape.triangles is None:
            return shape.kind == "lines"
        if points >= _POINTS_PER_VERTEX * shape.vertices:
            return True
        return has_cameras and _is_two_sided(shape.triangles)

    found = [is_marker(shape) for shape in shapes]
    return [False] * len(shapes) if all(found) else found


def _is_two_sided(triangles: Array) -> bool:
    """Whether every triangle is also there in the other winding."""
    turns = {turn for a, b, c in triangles.tolist() for turn in ((a, b, c), (b, c, a), (c, a, b))}
    return bool(turns) and all(turn[::-1] in turns for turn in turns)
