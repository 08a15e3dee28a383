"""From a cloud to the fields that PCL knows."""

from __future__ import annotations

import math
import re
from collections.abc import Sequence
from dataclasses import replace
from typing import BinaryIO

import numpy as np

from regcli.core.arrays import Array
from regcli.core.cloud import Cloud
from regcli.io.arrays import COLOUR_TABLES
from regcli.io.limits import MOST_FIELDS
from regcli.io.pcd.binary import compressed_body, write_binary_rows
from regcli.io.pcd.header import (
    ENCODINGS,
    MAX_VALUES_PER_POINT,
    NORMALS,
    PADDING,
    RGB,
    Field,
    Header,
    format_header,
)
from regcli.io.pcd.text import write_text_rows


def write(file: BinaryIO, cloud: Cloud, encoding: str | None) -> list[str]:
    """Returns the names of what PCD cannot hold."""
    if isinstance(cloud.native, Header):
        header = cloud.native
        axes = header.coordinate_names()
        lost_parts: tuple[str, ...] = ()
    else:
        header = Header()
        axes = ["x", "y", "z"]
        lost_parts = cloud.native_parts
    if encoding:
        header = replace(header, encoding=ENCODINGS[encoding])

    field_columns, lost_fields = _field_columns(cloud, header, axes)
    by_name = {name: cloud.points[:, axis, None] for axis, name in enumerate(axes)} | field_columns
    old_order = [field.name for field in header.fields if field.name in by_name]
    axis_type = cloud.storage_type()
    fields = []
    for name in dict.fromkeys([*old_order, *by_name]):
        dtype = axis_type if name in axes else by_name[name].dtype
        fields.append(Field(name, dtype.newbyteorder("<"), by_name[name].shape[1]))
    columns = [by_name[field.name] for field in fields]

    fills_grid = bool(cloud.grid) and math.prod(cloud.grid) == len(cloud)
    width = cloud.grid[-1] if fills_grid else len(cloud)
    height = len(cloud) // width if width else 1
    header = replace(header, fields=tuple(fields), points=len(cloud), width=width, height=height)
    if header.encoding == "binary_compressed":
        body = compressed_body(header, columns)  # first, as it may refuse
        for part in (format_header(header), *body):
            file.write(part)
    else:
        file.write(format_header(header))
        write_rows = write_text_rows if header.encoding == "ascii" else write_binary_rows
        write_rows(file, header, columns)
    return [*lost_parts, *lost_fields]


def _field_columns(
    cloud: Cloud, header: Header, axes: list[str]
) -> tuple[dict[str, Array], list[str]]:
    """The cloud's fields as (N, COUNT) under the names that PCL knows, and what PCD cannot hold."""
    declared = {field.name for field in header.fields}  # empty for a cloud of another format
    fields = dict(cloud.fields)
    lost = []
    if not declared or header.packed_colour():
        lost += _replace_channels_by_packed_colour(fields, header)
    if not declared or "normal_x" in declared:
        normals = _pop_columns(fields, list(NORMALS.values()), ["normals"], list(NORMALS))
        if normals:
            fields |= dict(zip(NORMALS, normals, strict=True))

    columns: dict[str, Array] = {}
    values_left = MAX_VALUES_PER_POINT - len(axes)
    for name, values in fields.items():
        word = name if name in declared else _header_word(name)
        length = math.prod(values.shape[1:])
        has_pcd_type = values.dtype.kind in "fiub" and values.dtype.itemsize <= 8
        fits = 0 < length <= values_left and len(axes) + len(columns) < MOST_FIELDS
        if not has_pcd_type or not fits or word in columns or word in axes:
            lost.append(name)
            continue
        dtype = {"b1": "u1", "f2": "f4"}.get(values.dtype.str[1:], values.dtype)
        columns[word] = values.reshape(len(values), length).astype(dtype, copy=False)
        values_left -= length
    return columns, lost


def _header_word(name: str) -> str:
    """A name that a header can hold, and that is neither padding nor a comment."""
    word = re.sub(r"[^\x21-\x7e]", "_", name) or PADDING
    return f"_{word}" if word == PADDING or word.startswith("#") else word


def _pop_columns(
    fields: dict[str, Array],
    names: Sequence[str],
    table_names: Sequence[str] = (),
    new_names: Sequence[str] = (),
) -> list[Array]:
    """Remove and return the columns with these `names`, or else those of one (N, 3) table.

    Removes nothing if another field has one of the `new_names` that the columns are to get.
    """
    spelling = {name.lower(): name for name, values in fields.items() if values.dtype.kind in "fiu"}

    def present(wanted: Sequence[str], row_shape: tuple[int, ...]) -> list[str]:
        spelled = [spelling[name] for name in wanted if name in spelling]
        return [name for name in spelled if fields[name].shape[1:] == row_shape]

    found = present(names, ())
    if len(found) < len(names):
        found = present(table_names, (3,))[:1]
    if any(name in fields and name not in found for name in new_names):
        return []
    return [column for name in found for column in np.atleast_2d(fields.pop(name).T)]


def _replace_channels_by_packed_colour(fields: dict[str, Array], header: Header) -> list[str]:
    """Returns what packing loses."""
    rgb = _pop_columns(fields, RGB, COLOUR_TABLES, ["rgb", "rgba"])
    if not rgb:
        return []
    alpha = _pop_columns(fields, ["alpha"])

    bgra = np.full((len(rgb[0]), 4), header.constant_alpha, np.uint8)
    exact = True
    for channels, places in ((rgb, (2, 1, 0)), (alpha, (3,))):
        highest = max((float(np.fmax.reduce(values, initial=0)) for values in channels), default=0)
        for values, place in zip(channels, places, strict=False):
            bgra[:, place], channel_exact = _to_eight_bits(values, highest)
            exact &= channel_exact

    old = header.packed_colour()
    if old:
        name = old.name
        as_float = old.type.kind == "f"
    else:
        name = "rgba" if alpha else "rgb"
        as_float = not alpha
    # Like PCL, write an integer in text, where an opaque colour could print as nan.
    fields[name] = bgra.view("<f4" if as_float and header.encoding != "ascii" else "<u4")
    return [] if exact else ["colour finer than 8 bits"]


def _to_eight_bits(values: Array, highest: float) -> tuple[Array, bool]:
    """A channel from 0 to 255, and whether that loses nothing. `highest` tells its range."""
    if values.dtype == np.uint8:
        return values, True
    wide = np.clip(np.nan_to_num(values.astype(np.float64)), -1, 65536)
    if highest > 255:  # 16 bits, which are often 8 bits multiplied by 256 or 257
        narrow = np.clip(wide // 256, 0, 255)
        return narrow, bool(((wide == narrow * 256) | (wide == narrow * 257)).all())
    if values.dtype.kind == "f" and highest <= 1:
        wide *= 255
    narrow = np.clip(wide.round(), 0, 255)
    return narrow, bool((np.abs(wide - narrow) < 1e-3).all() and np.isfinite(values).all())
