"""Reading an array of any usual shape as a cloud."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.lib.recfunctions import structured_to_unstructured

from regcli.core.arrays import Array
from regcli.core.cloud import Cloud
from regcli.core.errors import InputError
from regcli.io.point_numbers import looks_like_point_numbers

MOST_COLUMNS = 16  # a wider table is more likely a depth image
COLOUR_TABLES = ("colors", "colours", "color", "colour", "rgb")
_TRIPLES = dict.fromkeys(COLOUR_TABLES, ("red", "green", "blue")) | {"normals": ("nx", "ny", "nz")}


def no_points() -> InputError:
    return InputError("there are no points; check the filter that made them")


def column_names(name: str, width: int) -> list[str]:
    """The names for a field that is split into `width` columns: those that viewers know."""
    if width == 3 and name.lower() in _TRIPLES:
        return list(_TRIPLES[name.lower()])
    return [name] if width == 1 else [f"{name}_{index}" for index in range(width)]


def coordinate_names(names: Sequence[str]) -> list[str]:
    """How x, y and z are spelled among `names`."""
    spelled = {name.lower(): name for name in names} | {name: name for name in names}
    missing = [axis for axis in "xyz" if axis not in spelled]
    if missing:
        listed = ", ".join(names)[:200] or "none"
        raise InputError(f"the points have no {', '.join(missing)}; their fields are: {listed}")
    return [spelled[axis] for axis in "xyz"]


def point_axis(shape: tuple[int, ...], dtype: np.dtype[Any]) -> int | None:
    """The axis that runs over x, y, z in an array like this; None if it holds no cloud."""
    if dtype.names:
        return -1 if {"x", "y", "z"} <= {name.lower() for name in dtype.names} else None
    if dtype.kind not in "fiu" or len(shape) < 2:
        return None
    if shape[-1] == 3:
        return -1
    if len(shape) == 2:
        rows, columns = shape
        # (3, 4) could be read either way. With only three rows, the columns are likelier points.
        if rows == 3 and columns > 3:
            return 0
        return -1 if 3 < columns <= MOST_COLUMNS else None
    channels_first = [axis for axis in range(len(shape) - 1) if shape[axis] == 3]
    if shape[-1] in (4, 6) and not channels_first:
        return -1
    # (3, H, W) may as well be three depth images, so only (B, 3, N) and (B, 3, H, W) count.
    return 1 if channels_first == [1] and len(shape) <= 4 else None


def cloud_from_array(array: Array, format: str = "array") -> Cloud:
    notes: tuple[str, ...] = ()
    if array.dtype.names:
        records = array.reshape(-1)
        names = coordinate_names(array.dtype.names)
        if any(array.dtype[name].kind not in "fiu" for name in names):
            raise InputError("x, y and z must each be one real number")
        points = structured_to_unstructured(records[names])
        grid = array.shape
        fields = {name: records[name] for name in array.dtype.names if name not in names}
    else:
        if array.shape[-1:] != (3,):
            from regcli.io.poses.arrays import check_cloud

            notes = check_cloud(array)
        axis = point_axis(array.shape, array.dtype)
        if axis is None:
            raise InputError(
                f"an array of {array.dtype} with shape {array.shape} is not a cloud; "
                "expected numbers as (N, 3), (3, N), (N, 3 + more), (H, W, 3) or (B, H, W, 3)"
            )
        array = np.moveaxis(array, axis, -1)
        grid = array.shape[:-1]
        table = array.reshape(math.prod(grid), array.shape[-1])
        points = table[:, :3]
        fields = {f"column_{index}": table[:, index] for index in range(3, table.shape[1])}
        if fields and len(grid) == 1 and looks_like_point_numbers(points):
            notes += (
                "the first column is taken for x, though it looks like a point number; "
                "if it is one, save the array without it",
            )
    if len(points) == 0:
        raise no_points()
    single = np.can_cast(points.dtype, np.float32)
    return Cloud(points, fields, format, grid if len(grid) > 1 else (), single, notes=notes)
