"""Converting between the dimensions of LAS point records and the fields of a `Cloud`."""

from __future__ import annotations

import re
from typing import Any

import laspy
import numpy as np

from regcli.core.arrays import Array
from regcli.io.arrays import column_names

_COLOURS = ("red", "green", "blue")
_MOST_EXTRA_DIMENSIONS = 341  # descriptions of 192 bytes in a VLR of 65,535
_STORED_AS = {"b1": "u1", "f2": "f4"}  # LAS has no booleans and no float16


def to_fields(records: Array, point_format: Any) -> tuple[dict[str, Array], dict[str, str]]:
    """The fields, and the name of the dimension behind each field."""
    fields = _standard_fields(records, point_format)
    dimension_of = {name: name for name in fields}
    scaled = {
        dimension.name: dimension
        for dimension in point_format.extra_dimensions
        if dimension.scales is not None
    }
    standard_count = len(laspy.PointFormat(point_format.id).dtype().names)
    for name in (records.dtype.names or ())[standard_count:]:
        normal = re.fullmatch(r"normal[ _]?([xyz])", name.lower())
        field = f"n{normal[1]}" if normal else name
        while field in fields or field.lower() in ("x", "y", "z"):
            field += "_"
        values = records[name]
        if name in scaled:
            with np.errstate(all="ignore"):
                values = values * scaled[name].scales + scaled[name].offsets
        fields[field] = values
        dimension_of[field] = name
    return fields, dimension_of


def _standard_fields(records: Array, point_format: Any) -> dict[str, Array]:
    """The standard dimensions after X, Y and Z. One that is zero throughout counts as unused."""
    packed = laspy.PackedPointRecord(records, point_format)
    fields = {}
    for name in list(point_format.standard_dimension_names)[3:]:
        values = np.asarray(packed[name])
        if name in _COLOURS or np.count_nonzero(values):
            fields[name] = values
    if "red" not in fields:
        return fields

    channels = [fields[name] for name in _COLOURS]
    brightest = max(int(channel.max()) for channel in channels)
    if brightest == 0:
        return {name: values for name, values in fields.items() if name not in _COLOURS}
    # Writers store 8-bit colour in the 16 bits as it is, times 257 or times 256.
    for factor in (1,) if brightest < 256 else (257, 256):
        if factor == 1 or not any((channel % factor).any() for channel in channels):
            return fields | {name: (fields[name] // factor).astype("u1") for name in _COLOURS}
    return fields


def store(records: Array, point_format: Any, name: str, values: Array) -> bool:
    """Put values into the dimension `name`. Returns False, and stores none, if they do not fit."""
    if name not in point_format.dimension_names:
        return False
    dimension = point_format.dimension_by_name(name)
    if values.dtype.kind not in "fiub" or values.size != len(records) * dimension.num_elements:
        return False
    if name in _COLOURS and values.dtype == np.uint8:
        values = values.astype("u2") * 257
    if dimension.scales is not None:
        with np.errstate(all="ignore"):
            values = (values - dimension.offsets) / dimension.scales
        if records.dtype[name].base.kind != "f":
            values = np.rint(values)
    if not _fits(values, dimension):
        return False
    if name in (records.dtype.names or ()):
        records[name] = values.reshape(records[name].shape)
    else:  # a bit field
        laspy.PackedPointRecord(records, point_format)[name] = values.astype("u1")
    return True


def _fits(values: Array, dimension: Any) -> bool:
    if dimension.dtype is None:  # a bit field
        low, high = dimension.min, dimension.max
    elif dimension.dtype.base.kind == "f":
        return values.dtype.kind == "f" or max(int(values.max()), -int(values.min())) <= 2**53
    else:  # laspy's own limits fail for an array of integers
        limits = np.iinfo(dimension.dtype.base)
        low, high = limits.min, limits.max
    integral = values.dtype.kind != "f" or bool((values == np.rint(values)).all())
    return integral and low <= values.min().item() and values.max().item() <= high


def from_fields(fields: dict[str, Array]) -> tuple[Any, dict[str, Array], list[str]]:
    """For another format's fields: a point format, its dimensions' values, and the fields lost.

    A field goes into the standard dimension of its name. If there is none, or if that cannot hold
    it exactly, the field becomes an extra dimension.
    """
    columns, lost = _single_columns(fields)
    point_format = laspy.PointFormat(_format_id({name.lower() for name in columns}))
    standard = list(point_format.standard_dimension_names)
    taken = {name.lower() for name in (*standard, *point_format.dtype().names)}
    channels = [column for name, column in columns.items() if name.lower() in _COLOURS]
    values: dict[str, Array] = {}
    extras: list[Any] = []
    for name, column in columns.items():
        key = name.lower().removeprefix("scalar_")  # CloudCompare's prefix
        if key in standard[3:] and key not in values:
            if key in _COLOURS:
                values[key], exact = _colour_16_bit(column, channels)
            else:
                exact = _fits(column, point_format.dimension_by_name(key))
                if exact:
                    values[key] = column
                elif key == "intensity":
                    values[key] = _intensity_16_bit(column)
            if exact:
                continue

        extra_name = re.sub(r"[^\x20-\x7e]", "_", name) or "_"
        if extra_name.lower() in taken:
            extra_name += "_original"
        extra_name = extra_name[:31]
        type_code = column.dtype.str[1:]
        type_code = _STORED_AS.get(type_code, type_code)
        full = len(extras) == _MOST_EXTRA_DIMENSIONS
        if full or extra_name.lower() in taken or np.dtype(type_code).itemsize > 8:
            lost.append(name)
        else:
            taken.add(extra_name.lower())
            extras.append(laspy.ExtraBytesParams(extra_name, type_code))
            values[extra_name] = column.astype(type_code, copy=False)
    for extra in extras:
        point_format.add_extra_dimension(extra)
    return point_format, values, lost


def _format_id(names: set[str]) -> int:
    """The smallest LAS 1.4 point format with room for the colours among these names."""
    if not names.issuperset(_COLOURS):
        return 6
    return 8 if "nir" in names else 7


def _single_columns(fields: dict[str, Array]) -> tuple[dict[str, Array], list[str]]:
    """The numeric fields split into columns of one value a point, and the fields left out."""
    columns: dict[str, Array] = {}
    lost = []
    for name, values in fields.items():
        table = values.reshape(len(values), -1)
        names = column_names(name, table.shape[1])
        storable = values.dtype.kind in "fiub" and 0 < len(names) <= _MOST_EXTRA_DIMENSIONS
        if storable and columns.keys().isdisjoint(names):
            columns |= zip(names, table.T, strict=True)
        else:
            lost.append(name)
    return columns, lost


def _colour_16_bit(channel: Array, channels: list[Array]) -> tuple[Array, bool]:
    """One of the channels on LAS's 16-bit range, and whether that keeps its values."""
    brightest = max(
        float(np.max(other, where=np.isfinite(other), initial=0)) for other in channels or [channel]
    )
    if channel.dtype.kind in "fb" and brightest <= 1:
        white = 1
    else:
        white = 255 if brightest <= 255 else 65535
    scaled = channel.astype("f8").clip(-1e9, 1e9) * (65535 / white)
    stored = np.rint(np.nan_to_num(scaled)).clip(0, 65535)
    return stored.astype("u2"), bool((np.abs(stored - scaled) < 0.01).all())


def _intensity_16_bit(intensity: Array) -> Array:
    """Values that do not fit, for viewers: 0 to 1, or a wider range, is spread over 16 bits."""
    values = np.nan_to_num(intensity.astype("f8"), posinf=0, neginf=0).clip(-1e300, 1e300)
    low = min(values.min(), 0)
    high = max(values.max(), 1)
    return np.rint((values - low) / (high - low) * 65535).astype("u2")
