"""Reading the two clouds, and bringing them into the reference's frame."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from regcli.backends import tensors
from regcli.backends.threads import in_parallel
from regcli.core.arrays import Array, blocks, packed
from regcli.core.cloud import Cloud
from regcli.core.crs import Crs
from regcli.core.errors import InputError
from regcli.core.result import Result
from regcli.core.selection import Selection
from regcli.core.sim3 import Sim3
from regcli.core.stages import Listener
from regcli.io.files import about, label
from regcli.io.hints import Hints
from regcli.io.subsets import select
from regcli.io.transforms import read_transform
from regcli.registration import coordinate_systems
from regcli.registration.inputs import is_path, load_cloud
from regcli_kernels.layout import HUGE

_GRID_SCALE = 0.01  # projections stretch lengths by less than this


@dataclass(frozen=True, eq=False)
class Input:
    name: str  # in messages
    cloud: Cloud  # within the region, unless it is a mesh
    crs: Crs | None
    region: Selection  # in the input's own coordinates
    usable: Array  # a mask of the rows to measure
    dropped: dict[str, int]  # the others, by cause
    motion: Sim3 | None = None  # by which `cloud` has been moved

    @classmethod
    def read(cls, value: Any, role: str, whole: bool, hints: Hints, warn: Listener) -> Input:
        """Refuses a cloud in degrees. A mesh keeps all its faces, as one may span the region."""
        name = label(value) if is_path(value) else f"the {role}"
        region = hints.selection
        cloud = load_cloud(value, role, whole, replace(hints, crop=None, range=None))
        crs = coordinate_systems.cartesian_crs(cloud, name, warn)
        if cloud.faces is None:
            with about(name):
                cloud = select(cloud, region)
        for note in cloud.notes:
            warn(note)

        finite, zero = _kinds_of_rows(cloud)
        usable = finite & ~zero
        if not usable.any():
            raise InputError(f"{name}: there is no point to measure: all are 0 0 0, NaN or Inf")
        dropped = {
            "non_finite": len(cloud) - int(np.count_nonzero(finite)),
            "no_return": int(np.count_nonzero(zero)),
            "filtered": cloud.filtered,
        }
        if region and cloud.faces is not None:
            usable &= region.inside(cloud.points)
        return cls(name, cloud, crs, region, usable, dropped)

    def moved(self, transform: Sim3, crs: Crs | None) -> Input:
        with np.errstate(all="ignore"):
            cloud = self.cloud.moved_into(transform, crs)
        if (self.usable & ~_kinds_of_rows(cloud)[0]).any():
            raise InputError(f"--transform moves {self.name} beyond {HUGE:g}; check its scale")
        return replace(self, cloud=cloud, motion=transform)

    def in_region(self, points: Array) -> Array:
        """Those of these points, in the frame of `cloud`, that --crop and --range keep."""
        if not self.region:
            return points
        as_read = self.motion.inverse().apply(points) if self.motion else points
        return points[self.region.inside(as_read)]


def _kinds_of_rows(cloud: Cloud) -> tuple[Array, Array]:
    """Masks of the finite rows, and of the (0, 0, 0) that sensors write for no return.

    One such row alone, or a mesh's, is a real point.
    """
    finite, zero = np.empty((2, len(cloud)), bool)

    def classify(rows: slice) -> None:
        points = packed(cloud.points[rows])
        # Most blocks have no zero and no huge coordinate, which is quicker to test than each row.
        if points.min() > -HUGE / 4 and points.max() < HUGE / 4 and not (points == 0).any():
            finite[rows], zero[rows] = True, False
            return
        with np.errstate(all="ignore"):
            sizes = np.abs(points) @ np.ones(3, np.float32)
        finite[rows], zero[rows] = sizes < HUGE, sizes == 0

    in_parallel(classify, blocks(len(cloud), 1 << 17))
    if cloud.faces is not None or np.count_nonzero(zero) == 1:
        zero[:] = False
    return finite, zero


def load_transform(given: Any) -> Sim3 | None:
    """From a path, a matrix, a `Sim3` or the result of `align`."""
    if given is None or isinstance(given, Sim3):
        return given
    if is_path(given):
        return read_transform(given)
    if isinstance(given, Result):
        if given.transform is None:
            raise InputError("transform: this result is a refusal, and has no transform")
        return given.transform
    matrix = tensors.to_host(given, "transform")
    with about("transform"):
        return Sim3.as_written(matrix)


def check_systems(cloud: Input, reference: Input, transform: Sim3 | None) -> list[str]:
    """Warnings. Different units are refused without a transform, as nothing else converts them."""
    declared = [coordinate_systems.Declared(each.name, each.crs) for each in (cloud, reference)]
    warnings = coordinate_systems.compare(declared[:1], declared[1])
    scale = coordinate_systems.implied_scale(cloud.crs, reference.crs)
    if scale is None:
        return warnings
    if transform is None:
        raise InputError(
            f"{cloud.name} and {reference.name} declare different units, which imply a scale of "
            f"{scale:.10g}; give --transform, as `regcli align` finds it, or the identity if a "
            "header is wrong"
        )
    if not math.isclose(transform.scale, scale, rel_tol=_GRID_SCALE):
        warnings.append(
            f"--transform has a scale of {transform.scale:.6g}, against the declared units"
        )
    return warnings
