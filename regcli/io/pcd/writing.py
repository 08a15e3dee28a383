"""From a cloud to the fields that PCL knows."""

from __future__ import annotations

import math
import re
from dataclasses import replace
from typing import BinaryIO

import numpy as np

from regcli.core.arrays import Array
from regcli.core.cloud import Cloud
from regcli.core.precision import float32_suffices
from regcli.io.attributes import pop_colours, pop_normals
from regcli.io.limits import MOST_FIELDS
from regcli.io.pcd.binary import compressed_body, write_binary_rows
from regcli.io.pcd.header import (
    ENCODINGS,
    MAX_VALUES_PER_POINT,
    NORMALS,
    PADDING,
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
    axis_type = np.dtype("f4" if float32_suffices(cloud) else "f8")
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


def caveats(cloud: Cloud) -> list[str]:
    if float32_suffices(cloud):
        return []
    return [
        "x, y and z are float64, as float32 would round them more than the input did; PCL's tools, "
        "such as pcl_voxel_grid, find no points in such a PCD, so for those write PLY and "
        "round it with `pcl_converter OUT.ply OUT.pcd`"
    ]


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
        normals = pop_normals(fields, list(NORMALS))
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


def _replace_channels_by_packed_colour(fields: dict[str, Array], header: Header) -> list[str]:
    """Returns what packing loses."""
    channels, lost = pop_colours(fields, ["rgb", "rgba"])
    if not channels:
        return []
    bgra = np.full((len(channels[0]), 4), header.constant_alpha, np.uint8)
    for values, place in zip(channels, (2, 1, 0, 3), strict=False):
        bgra[:, place] = values
    alpha = len(channels) == 4

    old = header.packed_colour()
    if old:
        name = old.name
        as_float = old.type.kind == "f"
    else:
        name = "rgba" if alpha else "rgb"
        as_float = not alpha
    # Like PCL, write an integer in text, where an opaque colour could print as nan.
    fields[name] = bgra.view("<f4" if as_float and header.encoding != "ascii" else "<u4")
    return lost
