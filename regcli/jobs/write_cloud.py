"""`regcli.write_cloud`: a cloud or an array, checked, filtered and written."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from regcli.backends.tensors import unconverted
from regcli.core.cloud import Cloud
from regcli.core.errors import InputError
from regcli.core.selection import Selection
from regcli.io import clouds
from regcli.io.arrays import no_points
from regcli.io.files import PathLike, check_outputs
from regcli.io.subsets import select, subset


def write_cloud(
    path: PathLike,
    cloud: Any,
    *,
    format: str | None = None,
    encoding: str | None = None,
    keep: Any = None,
    crop: Sequence[float] | None = None,
    range: Sequence[float] | None = None,
    thin: float | None = None,
) -> list[str]:
    """Write a `Cloud`, an array, a tensor or an Open3D geometry, atomically.

    The keywords are the flags of `regcli convert`. `keep` is a mask of the rows to write, which
    acts before the other filters. Returns warnings, such as of what the format cannot hold.

    Raises `InputError` for bad input, and `MachineError` if the disk fails or is full.
    """
    if not isinstance(path, str) and not hasattr(path, "__fspath__"):
        raise InputError("write_cloud takes the path first, and then the cloud")
    selection = Selection.of(crop, range, thin)
    clouds.output_format(path, format, encoding)
    check_outputs([path], [])
    whole = _checked(cloud if isinstance(cloud, Cloud) else _loaded(cloud))
    part = select(whole if keep is None else _masked(whole, keep), selection)
    return [*part.notes[len(whole.notes) :], *clouds.write_cloud(path, part, format, encoding)]


def _loaded(value: Any) -> Cloud:
    from regcli.registration.inputs import is_path, load_cloud

    if is_path(value):
        raise InputError(f"{value}: this is a path, and not a cloud; read it with read_cloud")
    return load_cloud(value, "the cloud")


def _checked(cloud: Cloud) -> Cloud:
    """A caller may have built it, or changed some of its parts and not the others."""
    points = unconverted(cloud.points)
    if points.ndim != 2 or points.shape[1] != 3 or points.dtype.kind not in "fiu":
        raise InputError(
            f"a Cloud's points are (N, 3) numbers, and these are {points.shape} of {points.dtype}"
        )
    if len(points) == 0:
        raise no_points()
    advice = "to write some of the rows, give the whole cloud and keep=MASK"
    fields = {str(name): unconverted(values) for name, values in cloud.fields.items()}
    for name, values in fields.items():
        if values.shape[:1] != (len(points),):
            raise InputError(
                f"the field {name} has shape {values.shape}, and there are {len(points):,} points; "
                + advice
            )
    faces = None if cloud.faces is None else unconverted(cloud.faces)
    if faces is not None:
        if faces.shape[1:] != (3,) or faces.dtype.kind not in "iu" or faces.min(initial=0) < 0:
            raise InputError("a Cloud's faces are triangles: (F, 3) rows of its points, from 0")
        if faces.max(initial=0) >= len(points):
            raise InputError(f"the faces name more than the {len(points):,} points; {advice}")
    return replace(cloud, points=points, fields=fields, faces=faces)


def _masked(cloud: Cloud, keep: Any) -> Cloud:
    mask = unconverted(keep).reshape(-1)
    if mask.dtype != bool or len(mask) != len(cloud):
        raise InputError(
            f"keep needs true or false for each of the {len(cloud):,} rows, "
            f"and has {len(mask):,} values of {mask.dtype}"
        )
    if not mask.any():
        raise no_points()
    return subset(cloud, np.flatnonzero(mask))
