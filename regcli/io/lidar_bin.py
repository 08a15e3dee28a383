"""Lidar scans as bare rows of float32: KITTI's x, y, z, reflectance, and nuScenes' x, y, z, intensity, ring."""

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
_PERIODS = range(3, 13)
_WINDOW, _WINDOWS = 2048, 16
_SPELLINGS = {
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
    format: str  # as the file was named
    width: int


def read(data: Buffer, hints: Hints) -> Cloud:
    name = os.path.basename(hints.name).lower()
    named = next((format for format in ("pcd.bin", "bin") if name.endswith(f".{format}")), "")
    values = np.frombuffer(data, "<f4", len(data) // 4)
    notes: list[str] = []
    if hints.bin_columns:
        width = hints.bin_columns
    elif data[:3] == b"CCB" or name == "points3d.bin":
        raise InputError(
            f"this is {'CloudCompare' if data[:3] == b'CCB' else 'COLMAP'}'s own .bin; export it as PLY"
        )
    else:
        width, notes = _width(values, len(data), named)
    if len(data) % (4 * width):
        raise InputError(
            f"{len(data):,} bytes is not a multiple of {4 * width} bytes, {width} float32 values to a point: the file "
            "is truncated; copy it again, or give the right number with --bin-columns"
        )
    table = values.reshape(-1, width)
    fields = {"intensity" if i == 3 else f"column_{i}": table[:, i] for i in range(3, width)}
    if width == 5 and np.isin(table[:4096, 4], np.arange(256)).all():
        fields["ring"] = fields.pop("column_4")
    return Cloud(
        table[:, :3], fields, "bin", single=True, native=Layout(named, width), notes=tuple(notes)
    )


def _width(values: Array, size: int, named: str) -> tuple[int, list[str]]:
    """The values to a point, by content, else by name, else by size; and a warning if that was in doubt."""
    places = np.arange(min(len(values), _WINDOW * _WINDOWS))
    places += places // _WINDOW * ((len(values) - len(places)) // (_WINDOWS - 1))
    with np.errstate(invalid="ignore"):
        sample = values[places].astype(np.float64)
    period = _period(sample, places)
    lengths = np.abs(sample[(places % (period or 4) < 3) & np.isfinite(sample) & (sample != 0)])
    if np.count_nonzero((lengths < 1e-18) | (lengths > 1e12)) > 0.1 * len(lengths):
        raise InputError(
            "the content does not look like little-endian float32 coordinates, as KITTI and nuScenes have; "
            "save it as NPY or PLY, or insist with --bin-columns"
        )
    if period in (4, 5):
        against_name = period == 4 and named == "pcd.bin"
        return period, [
            "named as nuScenes, but read as the 4 values to a point that it holds"
        ] * against_name
    if period:
        raise InputError(
            f"the content repeats every {period} values, where KITTI has 4 to a point and nuScenes 5; "
            f"if each point has {period} and starts with x, y, z, pass --bin-columns {period}"
        )
    if named == "pcd.bin":
        return 5, []
    if size % 80 == 0:
        raise InputError(
            "this may hold 4 values to a point (KITTI) or 5 (nuScenes), and neither name nor content tells; "
            "pass --bin-columns 4 or --bin-columns 5"
        )
    width = 5 if size % 20 == 0 else 4
    return width, [
        f"read as {width} values to a point, going by its size alone; if that is wrong, pass --bin-columns"
    ]


def _period(sample: Array, places: Array) -> int | None:
    """The row length, if the columns differ enough to show it.

    At the right length, or a multiple, each column has its own distribution; at others they are mixed alike. This is
    a chi-squared test of column against size of value, less six standard deviations of chance.
    """
    places, sample = places[np.isfinite(sample)], sample[np.isfinite(sample)]
    if len(sample) < 2 * _PERIODS[-1]:
        return None
    edges = np.unique(np.quantile(sample, np.arange(1, 8) / 8))
    classes = np.searchsorted(edges, sample, "left") + np.searchsorted(
        edges, sample, "right"
    )  # ties get their own
    scores = {}
    for period in _PERIODS:
        counts = np.bincount(places % period * 16 + classes, minlength=16 * period).reshape(
            period, 16
        )
        counts = counts[counts.any(axis=1)][:, counts.any(axis=0)]
        expected = np.outer(counts.sum(axis=1), counts.sum(axis=0)) / len(sample)
        freedom = (counts.shape[0] - 1) * (counts.shape[1] - 1)
        scores[period] = (
            ((counts - expected) ** 2 / expected).sum() - freedom - 6 * math.sqrt(2 * freedom)
        )
    best = max(scores, key=scores.__getitem__)
    if scores[best] <= 0.02 * len(sample):
        return None
    return next(
        period
        for period in _PERIODS
        if best % period == 0 and scores[period] >= 0.75 * scores[best]
    )


def write(file: BinaryIO, cloud: Cloud, encoding: str | None) -> list[str]:
    """`encoding` is "bin" or "pcd.bin". A scan that keeps its extension keeps its columns; a missing one is zero."""
    format = encoding or "bin"
    same = isinstance(cloud.native, Layout) and cloud.native.format == format
    width = cloud.native.width if same else _WIDTHS[format]
    spelled = {
        n.lower(): n
        for n, values in cloud.fields.items()
        if values.size == len(cloud) and values.dtype.kind in "fiub"
    }
    chosen = {
        column: name
        for column in range(3, width)
        if (
            name := next(
                (spelled[n] for n in _SPELLINGS.get(column, [f"column_{column}"]) if n in spelled),
                None,
            )
        )
    }
    for rows in blocks(len(cloud), max((1 << 18) // width, 1)):
        table = np.zeros((rows.stop - rows.start, width), "<f4")
        with np.errstate(over="ignore", invalid="ignore"):
            table[:, :3] = cloud.points[rows]
            for column, name in chosen.items():
                table[:, column] = cloud.fields[name][rows].reshape(-1)
        file.write(table.tobytes())
    lost = [name for name in cloud.fields if name not in chosen.values()] + list(cloud.native_parts)
    if replace(cloud, single=True).storage_type() != np.float32:
        error = np.abs(bounds(cloud.points)[:2]).max() * np.finfo(np.float32).eps / 2
        lost.insert(0, f"the coordinates' last digits (float32 rounds them by up to {error:.1g})")
    return lost
