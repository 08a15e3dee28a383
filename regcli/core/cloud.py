"""A point cloud with everything else that its file held."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from regcli.core.arrays import Array, blocks, bounds, lengths
from regcli.core.crs import CRS_PART, Crs
from regcli.core.fields import Fields, mapped, vectors
from regcli.core.sim3 import Sim3
from regcli.core.splats import moved_splats

# How files name normals: a stem, and the endings of its three components.
_NORMAL_STEMS = ("normal", "normals", "vertexnormals", "pointnormals")
NORMAL_NAMES = [(stem, "xyz") for stem in ("n", "nor", "norm", *_NORMAL_STEMS)]
NORMAL_NAMES += [(stem, "012") for stem in _NORMAL_STEMS]

_MAX_ROUNDING = 1e-6  # the most that float32 may move a point, as a share of the cloud's extent


@dataclass(frozen=True, eq=False)
class Cloud:
    points: Array  # (N, 3), in file order and invalid rows included; often a view of a memory map
    fields: dict[str, Array] = field(default_factory=dict)  # other values, N of each
    format: str = "array"
    grid: tuple[int, ...] = ()  # the (H, W) or (B, H, W) of a point map
    single: bool = False  # whether the file declared float32 coordinates or narrower
    native: Any = None  # what only the same format's writer can keep
    native_parts: tuple[str, ...] = ()  # what `native` holds, in words for the user
    notes: tuple[str, ...] = ()  # warnings for the user, from reading or moving it
    faces: Array | None = None  # of a mesh: (F, 3) rows of `points`, with polygons as triangles
    crs: Crs | None = None  # as the file declared it
    standard_gps_time: bool | None = None  # if declared: adjusted standard time, or week seconds
    unmoved: tuple[Array, float] | None = None  # after a move: the points as read, and the scale
    filtered: int = 0  # how many of the file's rows `crop`, `range` and `thin` left out

    def __len__(self) -> int:
        return len(self.points)

    def moved(self, transform: Sim3) -> Cloud:
        """The points transformed in float64, with the fields that depend on the pose.

        `native` follows too, if it has a `moved` method of its own.
        """
        points = np.empty(self.points.shape)
        for rows in blocks(len(self)):
            points[rows] = transform.apply(self.points[rows])
        fields, notes = moved_fields(self.fields, transform)
        native = self.native.moved(transform) if hasattr(self.native, "moved") else self.native
        doubt = self.crs.warning_after_move if self.crs else None
        if doubt and not np.array_equal(transform.matrix, np.eye(4)):
            notes.append(doubt)
        as_read, scale = self.unmoved or (self.points, 1.0)
        return replace(
            self,
            points=points,
            fields=fields,
            native=native,
            notes=(*self.notes, *notes),
            unmoved=(as_read, scale * transform.scale),
        )

    def moved_into(self, transform: Sim3, crs: Crs | None) -> Cloud:
        """`moved`, for a transform that is known to lead into `crs`, or into no declared system."""
        cloud = self.moved(transform)
        doubt = self.crs.warning_after_move if self.crs else None
        notes = tuple(note for note in cloud.notes if note != doubt)
        return replace(cloud, notes=notes).with_crs(crs)

    def with_crs(self, crs: Crs | None) -> Cloud:
        """The same coordinates, declared to be in `crs`."""
        parts = [part for part in self.native_parts if part != CRS_PART]
        if crs and crs.defined:
            parts.insert(0, CRS_PART)
        return replace(self, crs=crs, native_parts=tuple(parts))

    def storage_type(self) -> np.dtype[Any]:
        """float32 if the file had it and it is still precise enough, else float64."""
        return np.dtype("f4" if self.single and _fits_float32(self.points) else "f8")


def _fits_float32(points: Array) -> bool:
    """False for points far from the origin, such as a cloud moved to map coordinates."""
    if np.can_cast(points.dtype, np.float32):
        return True
    low, high, count = bounds(points)
    if count == 0:
        return True
    limits = np.finfo(np.float32)
    farthest = float(np.abs([low, high]).max())
    if farthest > float(limits.max):
        return False
    rounding = farthest * float(limits.eps) / 2
    return bool(rounding <= _MAX_ROUNDING * np.linalg.norm(high - low))


def moved_fields(fields: Fields, transform: Sim3) -> tuple[Fields, list[str]]:
    """Rotate normals, move viewpoints, and rotate and scale splats.

    Also returns warnings about fields that should follow the transform and cannot.
    """
    rotates = transform.degrees > 1e-12
    changed, notes = moved_splats(fields, transform, rotates)
    for names in vectors(fields, "vp", "xyz"):
        changed |= mapped(fields, names, transform.apply)
    if rotates:
        for stem, endings in NORMAL_NAMES:
            for names in vectors(fields, stem, endings):
                changed |= mapped(fields, names, lambda rows: rows @ transform.rotation.T)
        notes += _warn_of_unnamed_normals(fields)
    return fields | changed, notes


def _warn_of_unnamed_normals(fields: Fields) -> list[str]:
    """A warning if three neighbouring columns without a header hold unit vectors."""
    unnamed = [
        name for name, values in fields.items() if name.startswith("column_") and values.ndim == 1
    ]
    for names in zip(unnamed, unnamed[1:], unnamed[2:], strict=False):
        if any(fields[name].dtype.kind != "f" for name in names):
            continue
        with np.errstate(all="ignore"):
            norms = lengths(np.column_stack([fields[name][:1000] for name in names]))
        if np.mean(np.abs(norms - 1) < 0.01) > 0.9:
            listed = ", ".join(names)
            return [f"{listed} look like normals but were not rotated; name them nx, ny, nz"]
    return []
