"""Coordinate reference systems from WKT, GeoTIFF keys and column names, through pyproj.

A definition that cannot be understood never stops a file from being read.
"""

from __future__ import annotations

import functools
import re
import struct
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from regcli.core.crs import Crs, GeoKeys, Unit

# GeoTIFF's keys, and the values of the first.
_MODEL = 1024
_GEODETIC_CRS = 2048
_PROJECTED_CRS = 3072
_PROJECTION = 3074
_LINEAR_UNIT = 3076
_VERTICAL_CRS = 4096
_VERTICAL_UNIT = 4099
_PROJECTED, _GEOGRAPHIC, _GEOCENTRIC = 1, 2, 3
_USER_DEFINED = 32767  # the codes under it are EPSG's

_LONGEST_NAME = 80
_UNKNOWN_HEIGHT = 'VERT_CS["unknown",VERT_DATUM["unknown",2005],UNIT["metre",1]]'

_LATITUDE = re.compile(r"(?i)latitud|(?<![a-z])(gps|gnss)?lat(deg|dd)?(?![a-z])")
_LONGITUDE = re.compile(r"(?i)longitud|(?<![a-z])(gps|gnss)?(lon|long|lng)(deg|dd)?(?![a-z])")
_UNIT_IN_NAME = re.compile(r"[(\[_ ]\s*([a-z]+)\s*[)\]]?\s*$")
_COLUMN_UNITS = {
    spelling: unit
    for unit, spellings in {
        Unit("metre", 1.0): "m metre metres meter meters",
        Unit("centimetre", 0.01): "cm",
        Unit("millimetre", 0.001): "mm",
        Unit("kilometre", 1000.0): "km",
        Unit("foot", 0.3048): "ft feet ift",
        Unit("US survey foot", 1200 / 3937): "usft ftus",
        Unit("inch", 0.0254): "inch inches",
    }.items()
    for spelling in spellings.split()
}


def from_columns(names: Sequence[str]) -> Crs | None:
    """What a table's header says of its coordinates, as `lon, lat, alt` or `X (ft)` do."""
    if all(any(map(angle.search, names)) for angle in (_LATITUDE, _LONGITUDE)):
        return Crs(f"the columns {', '.join(names)}"[:_LONGEST_NAME], geographic=True)
    endings = [_UNIT_IN_NAME.search(name.lower()) for name in names]
    x, y, *z = (_COLUMN_UNITS.get(ending[1]) if ending else None for ending in endings)
    if x is None or x != y:
        return None
    return Crs(f"columns in {x.name}", unit=x, height_unit=z[0] if z else None)


@functools.lru_cache(64)
def from_definition(text: str, keys: GeoKeys | None = None) -> Crs | None:
    """From WKT or `EPSG:N`, and from GeoTIFF keys where the text is missing or says less."""
    text = text.strip()
    by_keys = _from_keys(keys) if keys else None
    is_wkt = re.match(r"\w+\s*\[", text) is not None
    # pyproj would take any other text for a name, and look for the most similar.
    is_code = re.fullmatch(r"(?i)EPSG:\d+(\+(EPSG:)?\d+)?", text) is not None
    system = _parse(text) if is_wkt or is_code else None
    if system is not None:
        crs = replace(_describe(system), wkt=text if is_wkt else _as_wkt(system), keys=keys)
        if by_keys and crs.height_unit is None:
            return replace(crs, height_unit=by_keys.height_unit)
        return crs
    if by_keys or not is_wkt:
        return by_keys
    geographic = "GEOGCS" in text and "PROJCS" not in text
    return Crs("WKT that PROJ cannot read", geographic, wkt=text)


def same_projection(one: Crs, other: Crs) -> bool | None:
    """Whether x and y mean the same in both; None if that cannot be told."""
    first, second = _parse(one.wkt), _parse(other.wkt)
    if first is None or second is None:
        return None
    first, second = _parts(first)[0], _parts(second)[0]
    if not all(system.is_projected or system.is_geocentric for system in (first, second)):
        return None
    return bool(first.name == second.name or first.equals(second, ignore_axis_order=True))


def as_keys(crs: Crs) -> GeoKeys | None:
    """The file's own keys, or else the EPSG codes of its WKT; None if that has none."""
    system = None if crs.keys else _parse(crs.wkt)
    if system is None:
        return crs.keys
    horizontal, *vertical = _parts(system)
    if horizontal.is_projected:
        values = {_MODEL: _PROJECTED, _PROJECTED_CRS: horizontal.to_epsg()}
    else:
        model = _GEOGRAPHIC if horizontal.is_geographic else _GEOCENTRIC
        values = {_MODEL: model, _GEODETIC_CRS: horizontal.to_epsg()}
    if not all(code and code < _USER_DEFINED for code in values.values()):
        return None
    if vertical and (code := vertical[0].to_epsg()) and code < _USER_DEFINED:
        values[_VERTICAL_CRS] = code
    for key, unit in ((_LINEAR_UNIT, crs.unit), (_VERTICAL_UNIT, crs.height_unit)):
        for code, known in _linear_units().items():
            if unit and abs(known.metres / unit.metres - 1) < 1e-9:
                values.setdefault(key, code)
    entries = [struct.pack("<4H", key, 0, 1, value) for key, value in sorted(values.items())]
    return GeoKeys(struct.pack("<4H", 1, 1, 0, len(entries)) + b"".join(entries))


def _from_keys(keys: GeoKeys) -> Crs | None:
    """laspy's own reading takes a user-defined projection for its geographic base, and ignores
    units and heights."""
    entries = keys.directory[8 : len(keys.directory) // 8 * 8]
    values = {
        key: value
        for key, location, _, value in struct.iter_unpack("<4H", entries)
        if location == 0 and value
    }
    model = values.get(_MODEL)
    # Some writers leave the model at "geographic" beside the code of a projection.
    has_code = values.get(_PROJECTED_CRS, _USER_DEFINED) < _USER_DEFINED
    has_projection = model is None and not values.keys().isdisjoint((_PROJECTED_CRS, _PROJECTION))
    projected = model == _PROJECTED or has_code or has_projection
    system = _parse(f"EPSG:{values.get(_PROJECTED_CRS if projected else _GEODETIC_CRS)}")
    unit = _linear_units().get(values.get(_LINEAR_UNIT, 0))
    height_unit = _linear_units().get(values.get(_VERTICAL_UNIT, 0))
    if system is None:
        geographic = model == _GEOGRAPHIC and not projected
        if not (model or projected or unit):
            return None
        unit = None if geographic else unit
        return Crs("user-defined GeoTIFF keys", geographic, unit, height_unit, keys=keys)

    if system.is_projected and not system.is_compound:
        system = _in_unit(system, unit)
    vertical = _parse(f"EPSG:{values.get(_VERTICAL_CRS)}")
    if vertical is not None and not vertical.is_vertical:  # GeoTIFF 1.0 lists datums here
        vertical = None
    if vertical is None and height_unit and system.is_projected:
        vertical = None if _is_in(system, height_unit) else _parse(_UNKNOWN_HEIGHT)
    if vertical is not None:
        vertical = _in_unit(vertical, height_unit)
        parts = f"{system.to_wkt()},{vertical.to_wkt()}"
        system = _parse(f'COMPOUNDCRS["{system.name} + {vertical.name}",{parts}]') or system
    return replace(_describe(system), wkt=_as_wkt(system), keys=keys)


def _parse(text: str) -> Any:
    """A `pyproj.CRS`, or None."""
    from pyproj import CRS
    from pyproj.exceptions import CRSError

    try:
        return CRS(text)
    except (CRSError, ValueError):  # the latter where pyproj takes the text for JSON
        return None


def _parts(system: Any) -> list[Any]:
    """The horizontal system and then any vertical one, without their datum shifts."""
    if system.is_bound:
        return _parts(system.source_crs)
    return [part for each in system.sub_crs_list for part in _parts(each)] or [system]


def _describe(system: Any) -> Crs:
    parts = _parts(system)
    axes = [axis for part in parts for axis in part.axis_info]
    units = [
        Unit(axis.unit_name[:_LONGEST_NAME], axis.unit_conversion_factor)
        for axis in axes
        if axis.unit_conversion_factor > 0
    ]
    geographic = parts[0].is_geographic
    unit = units[0] if len(units) > 1 and not geographic else None
    height_unit = units[2] if len(units) > 2 else None
    return Crs(system.name[:_LONGEST_NAME], geographic, unit, height_unit)


def _as_wkt(system: Any) -> str:
    """LAS asks for the first version of WKT, which cannot express every system."""
    from pyproj.exceptions import CRSError

    try:
        return str(system.to_wkt("WKT1_GDAL"))
    except CRSError:
        return str(system.to_wkt())


def _is_in(system: Any, unit: Unit) -> bool:
    return bool(abs(system.axis_info[0].unit_conversion_factor / unit.metres - 1) < 1e-9)


def _in_unit(system: Any, unit: Unit | None) -> Any:
    """A key for the unit overrules the EPSG code's own, as in a State Plane file in feet."""
    if unit is None or _is_in(system, unit):
        return system
    definition = system.to_json_dict()
    definition.pop("id", None)
    definition["name"] += f" ({unit.name})"
    for axis in definition["coordinate_system"]["axis"]:
        axis["unit"] = {"type": "LinearUnit", "name": unit.name, "conversion_factor": unit.metres}
    return system.from_json_dict(definition)


@functools.cache
def _linear_units() -> dict[int, Unit]:
    """By EPSG code."""
    from pyproj.database import get_units_map

    units = get_units_map("EPSG", "linear").values()
    return {int(unit.code): Unit(unit.name, unit.conv_factor) for unit in units}
