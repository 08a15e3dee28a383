"""What the clouds' coordinate systems rule out or imply. No point is ever reprojected."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from regcli.core.arrays import Array, finite_rows
from regcli.core.cloud import Cloud
from regcli.core.crs import Crs, Unit
from regcli.core.errors import InputError
from regcli.core.result import Result
from regcli.core.stages import Listener

_SAMPLE_ROWS = 64
_WIDEST_ANGLE = 400  # a full turn in grads
_SAME_UNIT = 1e-9
_SIMILAR_UNIT = 1e-3  # the two kinds of foot may be mixed within a cloud
_GRID_SCALE = 0.01  # projections stretch lengths by less than this
# Undeclared degrees: the height is this many times the width, and the origin this many widths away.
_NEEDLE = 50


class Declared(NamedTuple):
    """A cloud's name in messages, and its system."""

    name: str
    crs: Crs | None


def cartesian_crs(cloud: Cloud, name: str, warn: Listener) -> Crs | None:
    """The cloud's system, unless its coordinates disprove it. Refuses a cloud in degrees."""
    crs = cloud.crs
    if crs is None:
        if _looks_like_degrees(cloud.points):
            warn(
                f"{name}: x and y look like longitude and latitude, beside heights in another "
                "unit; if they are, the result is wrong, so project the cloud first"
            )
        return None
    if not crs.geographic:
        return crs
    sample = _sample(cloud.points)
    if crs.defined and (np.abs(sample[:, :2]) > _WIDEST_ANGLE).any():
        warn(
            f"{name}: it declares longitude and latitude ({crs.name}), but its coordinates are too "
            "large to be angles, so the declaration is ignored"
        )
        return None
    raise InputError(
        f"{name}: the coordinates are longitude and latitude ({crs.name}), and no rotation or "
        f"scale is right in degrees; project the cloud first, {_how_to_project(cloud, sample)}"
    )


def _sample(points: Array) -> Array:
    sample = points[:: max(len(points) // _SAMPLE_ROWS, 1)].astype(np.float64)
    return np.asarray(sample[finite_rows(sample)])


def _looks_like_degrees(points: Array) -> bool:
    sample = _sample(points)
    if len(sample) == 0:
        return False
    width_x, width_y, height = np.ptp(sample, axis=0)
    distance = np.abs(sample[0, :2]).max()
    return bool(0 < _NEEDLE * max(width_x, width_y) < min(height, distance) and distance <= 360)


def _how_to_project(cloud: Cloud, sample: Array) -> str:
    if cloud.format not in ("las", "laz") or len(sample) == 0:
        return "to its UTM zone for example, with PROJ's cs2cs, pyproj or PDAL"
    longitude, latitude, _ = np.median(sample, axis=0)
    utm = (32601 if latitude >= 0 else 32701) + int((longitude + 180) % 360 // 6)
    return (
        "as with `pdal translate IN OUT reprojection "
        f"--filters.reprojection.out_srs=EPSG:{utm}` for its UTM zone"
    )


def implied_scale(source: Crs | None, target: Crs | None) -> float | None:
    """The scale from the source's unit to the target's; None unless they are declared to differ."""
    if not (source and source.unit and target and target.unit):
        return None
    scale = source.unit.metres / target.unit.metres
    return None if abs(scale - 1) < _SAME_UNIT else scale


def against_units(result: Result, implied: float | None) -> list[str]:
    """A warning if a trusted result does not have the scale that the units imply."""
    if not (implied and result.ok) or abs(result.scale / implied - 1) < _GRID_SCALE:
        return []
    return [
        f"the transform has a scale of {result.scale:.6g}, against the declared units; "
        f"if those are right, give --scale {implied:.10g}"
    ]


def compare(sources: Sequence[Declared], target: Declared) -> list[str]:
    """Warnings about clouds that are to be moved onto `target`, once for each system.

    Refuses units that no similarity converts.
    """
    firsts: dict[Crs | None, Declared] = {}
    for cloud in (target, *sources):
        firsts.setdefault(cloud.crs, cloud)
    warnings = []
    for cloud in firsts.values():
        if _height_ratio(cloud.crs) != 1:
            warnings.append(
                f"{cloud.name} is in {_units(cloud.crs)}, so any tilt distorts it; "
                "convert its heights, or keep the clouds level"
            )
        if cloud is not target:
            warnings += _differences(cloud, target)
    return warnings


def _differences(source: Declared, target: Declared) -> list[str]:
    if source.crs is None or target.crs is None:
        return []
    from regcli.io.crs import same_projection

    units = f"{source.name} is in {_units(source.crs)} and {target.name} in {_units(target.crs)}"
    ratios = _height_ratio(source.crs), _height_ratio(target.crs)
    if not math.isclose(*ratios, rel_tol=_SIMILAR_UNIT):
        if source.crs.height_unit and target.crs.height_unit:
            raise InputError(f"{units}, so no one scale relates them; convert the heights first")
        return [f"{units}; check the unit of the heights that are not declared"]
    warnings = []
    if scale := implied_scale(source.crs, target.crs):
        warnings.append(f"{units}, which implies a scale of {scale:.10g}")
    if same_projection(source.crs, target.crs) is False:
        warnings.append(
            f"{source.name} is in {source.crs.name} and {target.name} in {target.crs.name}; "
            "over a large area, reproject one first, since a similarity only approximates that"
        )
    return warnings


def _height_ratio(crs: Crs | None) -> float:
    """The unit of z over that of x and y; exactly 1 unless they clearly differ."""
    if not (crs and crs.unit and crs.height_unit):
        return 1.0
    ratio = crs.height_unit.metres / crs.unit.metres
    return 1.0 if abs(ratio - 1) < _SIMILAR_UNIT else ratio


def _units(crs: Crs | None) -> str:
    if not (crs and crs.unit):
        return "an unknown unit"
    if crs.height_unit and _height_ratio(crs) != 1:
        return f"{_plural(crs.unit)} with heights in {_plural(crs.height_unit)}"
    return _plural(crs.unit)


def _plural(unit: Unit) -> str:
    if unit.name.endswith(("metre", "meter")):
        return unit.name + "s"
    return unit.name.replace("foot", "feet").replace("inch", "inches")
