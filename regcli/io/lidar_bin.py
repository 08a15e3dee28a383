"""Lidar scans as bare rows of float32.

KITTI's .bin has x, y, z and reflectance; nuScenes' .pcd.bin has x, y, z, intensity and ring.
"""

from __future__ import annotations

import math
import os
from dataclasses import replace
from typing import BinaryIO, NamedTuple

import numpy as np

from regcli.core.arrays import Array, blocks, bounds
from regcli.core.cloud import Cloud
from regcli.core.errors import InputError
from regcli.io.files import Buffer
from regcli.io.hints import Hints

_WIDTHS = {"bin": 4, "pcd.bin": 5}
_PERIODS = range(3, 13)  # the row lengths that are tested for
_WINDOW = 2048  # the content is sampled in runs of this many values
_WINDOW_COUNT = 16
# The fields that are written as the fourth and the fifth value, in order of preference.
_FIELD_NAMES = {
    3: (
        "intensity",
        "reflectance",
        "reflectivity",
        "scalar_intensity",
        "remission",
        "i",
        "column_3",
    ),
    4: ("ring", "ring_index", "laser_id", "channel", "column_4"),
}


class Layout(NamedTuple):
    format: str  # by the file's name: "bin", "pcd.bin" or ""
    width: int  # values to a point


def read(data: Buffer, hints: Hints) -> Cloud:
    name = os.path.basename(hints.name).lower()
    named = next((format for format in ("pcd.bin", "bin") if name.endswith(f".{format}")), "")
    values = np.frombuffer(data, "<f4", len(data) // 4)
    warning = None
    if hints.bin_columns:
        width = hints.bin_columns
    elif data[:3] == b"CCB":
        raise InputError("this is CloudCompare's own .bin; export it as PLY")
    elif name == "points3d.bin":
        raise InputError("this is COLMAP's own .bin; export it as PLY")
    else:
        width, warning = _width(values, len(data), named)
    if len(data) % (4 * width):
        raise InputError(
            f"{len(data):,} bytes is not a multiple of {4 * width} bytes, {width} float32 values "
            "to a point: the file is truncated; copy it again, or give the right number with "
            "--bin-columns"
        )
    table = values.reshape(-1, width)
    fields = {"intensity" if i == 3 else f"column_{i}": table[:, i] for i in range(3, width)}
    if width == 5 and np.isin(table[:4096, 4], np.arange(256)).all():
        fields["ring"] = fields.pop("column_4")
    notes = (warning,) if warning else ()
    return Cloud(table[:, :3], fields, "bin", single=True, native=Layout(named, width), notes=notes)


def _width(values: Array, size: int, named: str) -> tuple[int, str | None]:
    """The values to a point, by content, else by name, else by size; and a warning if in doubt."""
    indices = np.arange(min(len(values), _WINDOW * _WINDOW_COUNT))
    gap = (len(values) - len(indices)) // (_WINDOW_COUNT - 1)  # spreads the windows over the file
    indices += indices // _WINDOW * gap
    with np.errstate(invalid="ignore"):
        sample = values[indices].astype(np.float64)
    period = _period(sample, indices)

    is_coordinate = indices % (period or 4) < 3
    magnitudes = np.abs(sample[is_coordinate & np.isfinite(sample) & (sample != 0)])
    if np.count_nonzero((magnitudes < 1e-18) | (magnitudes > 1e12)) > 0.1 * len(magnitudes):
        raise InputError(
            "the content does not look like little-endian float32 coordinates, as KITTI and "
            "nuScenes have; save it as NPY or PLY, or insist with --bin-columns"
        )
    if period == 4 and named == "pcd.bin":
        return 4, "named as nuScenes, but read as the 4 values to a point that it holds"
    if period in (4, 5):
        return period, None
    if period:
        raise InputError(
            f"the content repeats every {period} values, where KITTI has 4 to a point and "
            f"nuScenes 5; if each point has {period} and starts with x, y, z, pass "
            f"--bin-columns {period}"
        )
    if named == "pcd.bin":
        return 5, None
    if size % 80 == 0:
        raise InputError(
            "this may hold 4 values to a point (KITTI) or 5 (nuScenes), and neither name nor "
            "content tells; pass --bin-columns 4 or --bin-columns 5"
        )
    width = 5 if size % 20 == 0 else 4
    warning = (
        f"read as {width} values to a point, going by its size alone; if that is wrong, pass "
        "--bin-columns"
    )
    return width, warning


def _period(sample: Array, indices: Array) -> int | None:
    """The row length, if the columns differ enough to show it.

    At the right length, or a multiple of it, each column has its own distribution; at other lengths
    every column is the same mixture. `indices` are the sampled values' positions in the file.
    """
    finite = np.isfinite(sample)
    sample, indices = sample[finite], indices[finite]
    if len(sample) < 2 * _PERIODS[-1]:
        return None
    # Seven quantiles give up to 15 bins, as a value that equals an edge gets a bin of its own.
    edges = np.unique(np.quantile(sample, np.arange(1, 8) / 8))
    bins = np.searchsorted(edges, sample, "left") + np.searchsorted(edges, sample, "right")
    scores = {period: _dependence(indices % period, period, bins) for period in _PERIODS}
    best = max(scores, key=scores.__getitem__)
    if scores[best] <= 0.02 * len(sample):
        return None
    divisors = (period for period in _PERIODS if best % period == 0)
    return next(period for period in divisors if scores[period] >= 0.75 * scores[best])


def _dependence(columns: Array, period: int, bins: Array) -> float:
    """Chi-squared of column against bin, less its mean and six standard deviations by chance."""
    counts = np.bincount(columns * 16 + bins, minlength=16 * period).reshape(period, 16)
    counts = counts[counts.any(axis=1)][:, counts.any(axis=0)]
    expected = np.outer(counts.sum(axis=1), counts.sum(axis=0)) / len(bins)
    chi_squared = float(((counts - expected) ** 2 / expected).sum())
    freedom: int = (counts.shape[0] - 1) * (counts.shape[1] - 1)
    return chi_squared - freedom - 6 * math.sqrt(2 * freedom)


def write(file: BinaryIO, cloud: Cloud, variant: str | None) -> list[str]:
    """`variant` is "bin" or "pcd.bin". A column that no field fills is zero."""
    format = variant or "bin"
    width = _WIDTHS[format]
    if isinstance(cloud.native, Layout) and cloud.native.format == format:
        width = cloud.native.width  # a scan that keeps its extension keeps its columns
    field_of = _fields_by_column(cloud, width)
    for rows in blocks(len(cloud), max((1 << 18) // width, 1)):
        table = np.zeros((rows.stop - rows.start, width), "<f4")
        with np.errstate(over="ignore", invalid="ignore"):
            table[:, :3] = cloud.points[rows]
            for column, name in field_of.items():
                table[:, column] = cloud.fields[name][rows].reshape(-1)
        file.write(table.tobytes())

    lost = []
    if replace(cloud, single=True).storage_type() != np.float32:
        low, high, _ = bounds(cloud.points)
        error = np.abs([low, high]).max() * np.finfo(np.float32).eps / 2
        lost.append(f"the coordinates' last digits (float32 rounds them by up to {error:.1g})")
    lost += [name for name in cloud.fields if name not in field_of.values()]
    return [*lost, *cloud.native_parts]


def _fields_by_column(cloud: Cloud, width: int) -> dict[int, str]:
    scalars = {
        name.lower(): name
        for name, values in cloud.fields.items()
        if values.size == len(cloud) and values.dtype.kind in "fiub"
    }
    field_of = {}
    for column in range(3, width):
        for name in _FIELD_NAMES.get(column, [f"column_{column}"]):
            if name in scalars:
                field_of[column] = scalars[name]
                break
    return field_of
