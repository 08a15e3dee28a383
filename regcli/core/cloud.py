"""A point cloud with everything else that its file held."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from regcli.core.arrays import Array, blocks, bounds, lengths
from regcli.core.fields import Fields, mapped, vectors
from regcli.core.sim3 import Sim3
from regcli.core.splats import moved_splats

_NORMALS = [
    *(
        (stem, "xyz")
        for stem in ("n", "nor", "norm", "normal", "normals", "vertexnormals", "pointnormals")
    ),
    *((stem, "012") for stem in ("normal", "normals", "vertexnormals", "pointnormals")),
]
_ROUNDING_ALLOWED = 1e-6  # of the cloud's extent


@dataclass(frozen=True, eq=False)
class Cloud:
    points: Array  # (N, 3), in file order and invalid rows included; often a view of a memory map
    fields: dict[str, Array] = field(default_factory=dict)  # other values, N of each
    format: str = "array"
    grid: tuple[int, ...] = ()  # the (H, W) or (B, H, W) of a point map
    single: bool = False  # whether the file declared float32 coordinates or narrower
    native: Any = None  # what only the same format's writer can keep
    native_parts: tuple[str, ...] = ()  # the same, in words
    notes: tuple[str, ...] = ()  # warnings for the user, from reading or moving it

    def __len__(self) -> int:
        return len(self.points)

    def moved(self, transform: Sim3) -> Cloud:
        """Points are transformed in float64. Fields follow, and so does `native` if it has a `moved` of its own."""
        points = np.empty(self.points.shape)
        for rows in blocks(len(self)):
            points[rows] = transform.apply(self.points[rows])
        fields, notes = moved_fields(self.fields, transform)
        native = self.native.moved(transform) if hasattr(self.native, "moved") else self.native
        return replace(
            self, points=points, fields=fields, native=native, notes=(*self.notes, *notes)
        )

    def storage_type(self) -> np.dtype[Any]:
        """float32 if the file had it and it still holds these points well; far from the origin it does not."""
        if self.single and not np.can_cast(self.points.dtype, np.float32):
            low, high, count = bounds(self.points)
            farthest, limits = float(np.abs([low, high]).max()), np.finfo(np.float32)
            if count and farthest > float(limits.max):
                return np.dtype("f8")
            rounding = farthest * float(limits.eps) / 2
            return np.dtype(
                "f4"
                if count == 0 or rounding <= _ROUNDING_ALLOWED * np.linalg.norm(high - low)
                else "f8"
            )
        return np.dtype("f4" if self.single else "f8")


def moved_fields(fields: Fields, transform: Sim3) -> tuple[Fields, list[str]]:
    """Normals turn, viewpoints move, and splats turn and grow. Also returns warnings about what could not follow."""
    turns = transform.degrees > 1e-12
    changed, notes = moved_splats(fields, transform, turns)
    for names in vectors(fields, "vp", "xyz"):
        changed |= mapped(fields, names, transform.apply)
    if turns:
        for stem, endings in _NORMALS:
            for names in vectors(fields, stem, endings):
                changed |= mapped(fields, names, lambda rows: rows @ transform.rotation.T)
        notes += _unnamed_normals(fields)
    return fields | changed, notes


def _unnamed_normals(fields: Fields) -> list[str]:
    unnamed = [
        name for name, values in fields.items() if name.startswith("column_") and values.ndim == 1
    ]
    for names in zip(unnamed, unnamed[1:], unnamed[2:], strict=False):
        if all(fields[name].dtype.kind == "f" for name in names):
            with np.errstate(all="ignore"):
                sizes = lengths(np.column_stack([fields[name][:1000] for name in names]))
            if np.mean(np.abs(sizes - 1) < 0.01) > 0.9:
                return [
                    f"{', '.join(names)} look like normals but were not rotated; name them nx, ny, nz"
                ]
    return []
