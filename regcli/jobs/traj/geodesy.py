"""WGS 84 longitude, latitude and height as Cartesian coordinates, through pyproj."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from regcli.core.arrays import Array, finite_rows
from regcli.core.errors import InputError

_MAX_DISTORTION = 0.005  # UTM stays within a fifth of this


class Projection(NamedTuple):
    name: str  # the report's `crs`
    transformer: Any
    origin: dict[str, float] | None = None  # of east, north and up
    height_factor: float = 1.0  # from metres to the unit of x and y
    notes: tuple[str, ...] = ()

    @classmethod
    def about(cls, position: Array) -> Projection:
        """East, north and up, in metres from this longitude, latitude and height."""
        from pyproj import Transformer

        longitude, latitude, height = position.tolist()
        pipeline = (
            "+proj=pipeline +step +proj=cart +ellps=WGS84 +step +proj=topocentric +ellps=WGS84 "
            f"+lon_0={longitude:.15f} +lat_0={latitude:.15f} +h_0={height:.9f}"
        )
        origin = {"latitude": latitude, "longitude": longitude, "height": height}
        return cls("ENU", Transformer.from_pipeline(pipeline), origin)

    @classmethod
    def named(cls, code: str, near: Array) -> Projection:
        """A map projection, which keeps the heights, or a geocentric system."""
        from pyproj import CRS, Transformer
        from pyproj.exceptions import ProjError

        try:
            whole = CRS(code)
            system = whole.to_2d() if whole.is_projected else whole
            transformer = Transformer.from_crs("EPSG:4326", system, always_xy=True)
        except ProjError:
            raise InputError(
                f"--crs {code[:60]!r} is no known coordinate system; give a code such as EPSG:32632"
            ) from None
        if not (system.is_projected or system.is_geocentric):
            raise InputError(
                f"--crs must name a projection in which to give the result, and {system.name} is "
                "none; drop it for east, north and up"
            )
        unit = system.axis_info[0]
        name = ":".join(system.to_authority(min_confidence=100) or [code])
        projection = cls(name, transformer, None, 1 / unit.unit_conversion_factor)

        jacobian = projection._jacobian(near) * unit.unit_conversion_factor
        if not np.isfinite(jacobian).all():
            raise InputError(f"--crs: {system.name} does not cover these positions; choose another")
        if np.linalg.det(jacobian) < 0:
            raise InputError(
                f"--crs: the axes of {system.name} are left-handed, so no rotation leads into "
                "them; choose one of easting and northing"
            )
        notes = []
        stretches = np.linalg.svd(jacobian, compute_uv=False)
        worst = stretches[np.abs(stretches - 1).argmax()]
        if abs(worst - 1) > _MAX_DISTORTION:
            notes.append(
                f"{system.name} scales distances here by {worst:.4g} and heights by 1, which "
                "distorts the path; choose a local projection, such as the UTM zone"
            )
        if whole.is_compound:
            notes.append(f"--crs: the heights are kept, and not converted to those of {whole.name}")
        if projection.height_factor != 1:
            notes.append(f"the unit of {system.name} is the {unit.unit_name}, for heights too")
        return projection._replace(notes=tuple(notes))

    def apply(self, degrees: Array) -> Array:
        points = np.column_stack(self.transformer.transform(*degrees.T))
        points[:, 2] *= self.height_factor
        return np.where(finite_rows(points)[:, None], points, np.nan)

    def _jacobian(self, near: Array) -> Array:
        """What becomes of a metre to the east, to the north and up."""
        corners = np.vstack([np.zeros(3), np.eye(3)])
        degrees = Projection.about(near).transformer.transform(*corners.T, direction="INVERSE")
        points = self.apply(np.column_stack(degrees))
        return (points[1:] - points[0]).T
