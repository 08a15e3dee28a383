"""`--crop`, `--range` and `--thin`: which points to keep."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from regcli.core.arrays import Array, bounds, finite_rows, lengths, working_type
from regcli.core.checks import positive
from regcli.core.errors import InputError
from regcli.core.voxels import VoxelFilter

_FLOAT64_NOISE = 4 * float(np.finfo(np.float64).eps)  # as of LAS's scale and offset


@dataclass(frozen=True)
class Selection:
    """False if it keeps everything. Otherwise it also drops the rows that hold NaN or Inf."""

    crop: tuple[float, ...] | None = None  # the lowest corner and the highest, both included
    range: tuple[float, ...] | None = None  # distances from the origin, both included
    thin: float | None = None  # a voxel's edge; the grid has a corner at the origin

    @classmethod
    def of(cls, crop: Any = None, range: Any = None, thin: Any = None) -> Selection:
        """From the flags' values, checked."""
        box = _numbers("--crop", crop, "XMIN YMIN ZMIN XMAX YMAX ZMAX")
        for axis, low, high in zip("XYZ", box[:3], box[3:], strict=False):
            if low > high:
                raise InputError(
                    f"--crop: {axis}MIN ({low:.15g}) is above {axis}MAX ({high:.15g}); "
                    "the order is XMIN YMIN ZMIN XMAX YMAX ZMAX"
                )
        shell = _numbers("--range", range, "MIN MAX")
        if shell and not 0 <= shell[0] <= shell[1]:
            raise InputError(f"--range needs 0 <= MIN <= MAX, and not {shell[0]:g} {shell[1]:g}")
        return cls(box or None, shell or None, None if thin is None else positive("thin", thin))

    def __bool__(self) -> bool:
        return any(vars(self).values())

    def __str__(self) -> str:
        return " and ".join(f"--{name}" for name, value in vars(self).items() if value)

    def inside(self, points: Array) -> Array:
        """A mask of the points that `crop` and `range` keep."""
        mask = finite_rows(points)
        dtype = working_type(points.dtype)
        if self.crop:
            lows, highs = _ends(self.crop[:3], self.crop[3:], dtype)
            for column, low, high in zip(points.T, lows, highs, strict=True):
                values = column.astype(dtype)
                mask &= (values >= low) & (values <= high)
        if self.range:
            near, far = _ends(self.range[:1], self.range[1:], np.dtype(np.float64))
            with np.errstate(all="ignore"):
                distances = lengths(points.astype(np.float64))
            mask &= (distances >= near) & (distances <= far)
        return mask


class Sieve:
    """A selection, applied to the consecutive blocks of one cloud."""

    def __init__(self, selection: Selection) -> None:
        self._selection = selection
        self._voxels = VoxelFilter(selection.thin, np.zeros(3)) if selection.thin else None
        self._any_passed = False
        self._corners = np.empty((0, 3))
        self._distances = math.inf, 0.0

    def passing(self, points: Array) -> Array:
        """The block's rows to keep, ascending."""
        rows = np.flatnonzero(self._selection.inside(points))
        if self._voxels:
            rows = rows[self._voxels.passing(points[rows])]
        self._any_passed |= len(rows) > 0
        if not self._any_passed:
            self._note_extent(points[finite_rows(points)].astype(np.float64))
        return rows

    @np.errstate(over="ignore")
    def _note_extent(self, points: Array) -> None:
        if len(points):
            self._corners = np.array(bounds(np.vstack([self._corners, points]))[:2])
            distances = lengths(points)
            near, far = self._distances
            self._distances = min(near, distances.min()), max(far, distances.max())

    def check(self) -> None:
        """After the last block: raises if no point passed, and says where the points are."""
        if self._any_passed:
            return
        places = []
        if self._selection.crop and len(self._corners):
            low, high = (" ".join(f"{value:.9g}" for value in row) for row in self._corners)
            places.append(f"from {low} to {high}")
        if self._selection.range and len(self._corners):
            places.append("{:.6g} to {:.6g} from the origin".format(*self._distances))
        where = f"the points lie {', and '.join(places)}" if places else "none is finite"
        raise InputError(f"no point is left after {self._selection}; {where}")


def _numbers(flag: str, given: Any, names: str) -> tuple[float, ...]:
    """Empty for a flag that is absent, which the command line's parser gives as ()."""
    if given is None or (isinstance(given, tuple) and not given):
        return ()
    try:
        values = np.asarray(given, np.float64).reshape(-1)
    except (TypeError, ValueError):
        values = np.empty(0)
    if len(values) != len(names.split()) or np.isnan(values).any():
        raise InputError(f"{flag} needs the numbers {names}, and not {given!r}")
    return tuple(values.tolist())


@np.errstate(over="ignore")
def _ends(lows: Iterable[float], highs: Iterable[float], dtype: np.dtype[Any]) -> list[Array]:
    """Rounded as the points were, so that a point that was saved on a bound lies on it."""
    return [
        (ends * (1 + outward * np.sign(ends) * _FLOAT64_NOISE)).astype(dtype)
        for ends, outward in ((np.array(lows), -1), (np.array(highs), 1))
    ]
