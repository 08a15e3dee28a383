"""Between the dimensions of a LAS record and the fields of a `Cloud`."""

from __future__ import annotations

import re
from typing import Any

import numpy as np

from regcli.core.arrays import Array
from regcli.io.arrays import column_names

_COLOURS = ("red", "green", "blue")
_MOST_EXTRA = 341  # descriptions of 192 bytes in a VLR of 65,535


def _packed(records: Array, described: Any) -> Any:
    import laspy

    return laspy.PackedPointRecord(records, described)


def decode(records: Array, described: Any) -> tuple[dict[str, Array], dict[str, str]]:
    """The fields, and the dimension behind each. A standard dimension that is zero throughout is unused."""
    packed, fields = _packed(records, described), {}
    for name in list(described.standard_dimension_names)[3:]:
        if np.count_nonzero(values := np.asarray(packed[name])) or name in _COLOURS:
            fields[name] = values
    if "red" in fields:
        channels = [fields[name] for name in _COLOURS]
        if not (top := max(int(c.max()) for c in channels)):
            fields = {name: values for name, values in fields.items() if name not in _COLOURS}
        # Eight-bit colour is found stored as it is, times 257 and times 256.
        elif (
            factor := 1
            if top < 256
            else next((f for f in (257, 256) if not any((c % f).any() for c in channels)), 0)
        ):
            fields |= {name: (fields[name] // factor).astype("u1") for name in _COLOURS}
    sources = {name: name for name in fields}
    scaled = {d.name: d for d in described.extra_dimensions if d.scales is not None}
    standard = type(described)(described.id).dtype().names
    for name in (records.dtype.names or ())[len(standard) :]:
        normal = re.fullmatch(r"normal[ _]?([xyz])", name.lower())
        label = f"n{normal[1]}" if normal else name
        while label in fields or label.lower() in ("x", "y", "z"):
            label += "_"
        with np.errstate(all="ignore"):
            values = (
                records[name] * scaled[name].scales + scaled[name].offsets
                if name in scaled
                else records[name]
            )
        fields[label], sources[label] = values, name
    return fields, sources


def store(records: Array, described: Any, name: str, values: Array) -> bool:
    """Put values into a dimension, if it can hold them."""
    if name not in described.dimension_names:
        return False
    dimension = described.dimension_by_name(name)
    if values.dtype.kind not in "fiub" or values.size != len(records) * dimension.num_elements:
        return False
    if name in _COLOURS and values.dtype == np.uint8:
        values = values.astype("u2") * 257
    if dimension.scales is not None:
        with np.errstate(all="ignore"):
            values = (values - dimension.offsets) / dimension.scales
        values = values if records.dtype[name].base.kind == "f" else np.rint(values)
    if not _holds(dimension, values):
        return False
    if name in (records.dtype.names or ()):
        records[name] = values.reshape(records[name].shape)
    else:
        _packed(records, described)[name] = values.astype("u1")
    return True


def _holds(dimension: Any, values: Array) -> bool:
    if dimension.dtype is None:  # some bits of a byte
        low, high = dimension.min, dimension.max
    elif dimension.dtype.base.kind == "f":
        return values.dtype.kind == "f" or max(int(values.max()), -int(values.min())) <= 2**53
    else:  # laspy's own limits fail for an array of integers
        low, high = np.iinfo(dimension.dtype.base).min, np.iinfo(dimension.dtype.base).max
    whole = values.dtype.kind != "f" or bool((values == np.rint(values)).all())
    return whole and low <= values.min().item() and values.max().item() <= high


def plan(fields: dict[str, Array]) -> tuple[Any, dict[str, Array], list[str]]:
    """For fields of another format: a point format, the values of its dimensions, and the fields left out."""
    import laspy

    columns, lost = _columns(fields)
    lower = {name.lower() for name in columns}
    described = laspy.PointFormat(6 if not lower >= set(_COLOURS) else 8 if "nir" in lower else 7)
    standard = list(described.standard_dimension_names)
    taken = {name.lower() for name in (*standard, *described.dtype().names)}
    values: dict[str, Array] = {}
    extras: list[Any] = []
    for name, column in columns.items():
        key = name.lower().removeprefix("scalar_")  # CloudCompare's prefix
        if key in standard[3:] and key not in values:
            if key in _COLOURS:
                values[key], exact = _colour(
                    column, [c for n, c in columns.items() if n.lower() in _COLOURS]
                )
            elif exact := _holds(described.dimension_by_name(key), column):
                values[key] = column
            elif key == "intensity":
                values[key] = _stretched(column)
            if exact:
                continue
        word = re.sub(r"[^\x20-\x7e]", "_", name) or "_"
        word = (word + "_original" if word.lower() in taken else word)[:31]
        kind = {"b1": "u1", "f2": "f4"}.get(column.dtype.str[1:], column.dtype.str[1:])
        if word.lower() in taken or len(extras) == _MOST_EXTRA or np.dtype(kind).itemsize > 8:
            lost.append(name)
        else:
            taken.add(word.lower())
            extras.append(laspy.ExtraBytesParams(word, kind))
            values[word] = column.astype(kind, copy=False)
    for extra in extras:
        described.add_extra_dimension(extra)
    return described, values, lost


def _columns(fields: dict[str, Array]) -> tuple[dict[str, Array], list[str]]:
    columns: dict[str, Array] = {}
    lost = []
    for name, values in fields.items():
        table = values.reshape(len(values), -1)
        labels = column_names(name, table.shape[1])
        if (
            values.dtype.kind not in "fiub"
            or not 0 < len(labels) <= _MOST_EXTRA
            or columns.keys() & labels
        ):
            lost.append(name)
        else:
            columns |= zip(labels, table.T, strict=True)
    return columns, lost


def _colour(channel: Array, channels: list[Array]) -> tuple[Array, bool]:
    """On LAS's 16-bit range, and whether that keeps the values."""
    top = max(float(np.max(c, where=np.isfinite(c), initial=0)) for c in channels or [channel])
    full = 1 if channel.dtype.kind in "fb" and top <= 1 else 255 if top <= 255 else 65535
    wide = channel.astype("f8").clip(-1e9, 1e9) * (65535 / full)
    stored = np.rint(np.nan_to_num(wide)).clip(0, 65535)
    return stored.astype("u2"), bool((np.abs(stored - wide) < 0.01).all())


def _stretched(intensity: Array) -> Array:
    """For viewers, where the values themselves do not fit: 0 to 1, or a wider range, fills 16 bits."""
    values = np.nan_to_num(intensity.astype("f8"), posinf=0, neginf=0).clip(-1e300, 1e300)
    low, high = min(values.min(), 0), max(values.max(), 1)
    return np.rint((values - low) / (high - low) * 65535).astype("u2")
