"""The coordinate reference system that a file declares. `regcli.io.crs` reads it."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

CRS_PART = "the coordinate reference system"  # its entry in `Cloud.native_parts`


class Unit(NamedTuple):
    name: str
    metres: float


class GeoKeys(NamedTuple):
    """The payloads of GeoTIFF's three tags."""

    directory: bytes
    doubles: bytes = b""
    texts: bytes = b""


@dataclass(frozen=True)
class Crs:
    """A table's header may declare units or angles alone, with neither WKT nor keys."""

    name: str
    geographic: bool = False  # two coordinates are longitude and latitude
    unit: Unit | None = None  # of x and y, if they are lengths
    height_unit: Unit | None = None  # of z, if it is declared
    wkt: str = ""  # the file's own text, or else made from its keys where they give an EPSG code
    keys: GeoKeys | None = None

    @property
    def defined(self) -> bool:
        """Whether there is a definition that a file could store."""
        return bool(self.wkt or self.keys)

    @property
    def warning_after_move(self) -> str | None:
        if self.geographic:
            return (
                "longitude and latitude were moved as if they were lengths, which is right only "
                "for a shift in their own units; otherwise project the cloud first"
            )
        if not self.defined:
            return None
        return (
            f"the points were moved, so their coordinate system ({self.name}) may no longer hold; "
            "if the transform leads into another, `regcli align --aligned` writes the target's"
        )
