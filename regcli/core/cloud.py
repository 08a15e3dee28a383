"""A point cloud with everything else that its file held."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from regcli.core.arrays import Array, blocks, bounds
from regcli.core.sim3 import Sim3

_NORMALS = (("nx", "ny", "nz"), ("normal_x", "normal_y", "normal_z"), ("normals",))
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

    def __len__(self) -> int:
        return len(self.points)

    def moved(self, transform: Sim3) -> Cloud:
        """Points are transformed, in float64, and normals rotated."""
        points = np.empty(self.points.shape)
        for rows in blocks(len(self)):
            points[rows] = transform.apply(self.points[rows])
        fields, spelled = dict(self.fields), {name.lower(): name for name in self.fields}
        for group in _NORMALS:
            names = [spelled[name] for name in group if name in spelled]
            if len(names) == len(group) and (normals := np.column_stack([fields[n] for n in names])).shape[1:] == (3,):
                turned = Sim3(rotation=transform.rotation).apply(normals)
                for name, values in zip(names, turned.T if len(names) == 3 else [turned], strict=True):
                    fields[name] = values.astype(fields[name].dtype if fields[name].dtype.kind == "f" else "f4")
        return replace(self, points=points, fields=fields)

    def storage_type(self) -> np.dtype[Any]:
        """float32 if the file had it and it still holds these points well; far from the origin it does not."""
        if self.single and not np.can_cast(self.points.dtype, np.float32):
            low, high, count = bounds(self.points)
            rounding = np.abs([low, high]).max() * np.finfo(np.float32).eps / 2
            return np.dtype("f4" if count == 0 or rounding <= _ROUNDING_ALLOWED * np.linalg.norm(high - low) else "f8")
        return np.dtype("f4" if self.single else "f8")
