"""Joins the registered scans into one cloud, and voxel downsamples it."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from regcli.core.arrays import Array, finite_rows
from regcli.core.cloud import Cloud
from regcli.io.clouds import read_cloud
from regcli.jobs.merge.plan import Merged, Plan


def voxel_downsample(points: Array, voxel: float, origin: Array) -> Array:
    """The rows, ascending, of the first point in each voxel of a grid with a corner at `origin`."""
    cells = np.floor((points - origin) / voxel)
    order = np.lexsort(cells.T)  # stable, so each voxel's first point stays first
    starts_voxel = np.diff(cells[order], axis=0, prepend=np.nan).any(axis=1)
    return np.sort(order[starts_voxel])


def voxel_size(thin: float | str | None, merged: Merged) -> float | None:
    """The voxel that `--thin` asks for, in scan 0's unit. `auto` is the median point spacing."""
    if thin is None:
        return None
    if thin == "auto":
        poses = merged.attached.items()
        return float(np.median([pose.scale * merged.sizes[scan].spacing for scan, pose in poses]))
    return float(thin)


def merged_cloud(plan: Plan, merged: Merged, voxel: float | None) -> Cloud:
    """The usable points of the attached scans, with their common fields and a field `scan`.

    It has the first scan's coordinate system.

    Each scan is downsampled as it is read, to save memory, and then all are, on the same grid.
    """
    crs = merged.sizes[0].crs
    parts = []
    notes = []
    origin = None  # of the voxel grid: the first usable point
    for scan, pose in merged.attached.items():
        path = plan.paths[scan]
        cloud = read_cloud(path, True, plan.hints)
        moved = replace(cloud, native=None, notes=()).moved_into(pose, crs)
        # Sensors store a missing return as NaN or as (0, 0, 0).
        rows = np.flatnonzero(finite_rows(cloud.points) & cloud.points.any(axis=1))
        if voxel and len(rows):
            if origin is None:
                origin = moved.points[rows[0]]
            rows = rows[voxel_downsample(moved.points[rows], voxel, origin)]
        fields = {name: values[rows] for name, values in moved.fields.items()}
        fields["scan"] = np.full(len(rows), scan, "i4")
        standard = cloud.standard_gps_time
        parts.append(
            Cloud(moved.points[rows], fields, single=cloud.single, standard_gps_time=standard)
        )
        notes += [f"{path}: {note}" for note in moved.notes]

    names = _common_fields(parts)
    lost = sorted({name for part in parts for name in part.fields} - set(names))
    clocks = [part.standard_gps_time for part in parts if part.standard_gps_time is not None]
    if "gps_time" in names and len(set(clocks)) > 1:
        names.remove("gps_time")
        notes.append(
            "gps_time is left out of the merged cloud, as some scans count seconds of the GPS week "
            "and others standard time"
        )
    if not (crs and crs.defined) and any(size.crs and size.crs.defined for size in merged.sizes):
        notes.append(
            f"the merged cloud has no coordinate system, because {plan.paths[0]} sets the frame "
            "and declares none"
        )
    if lost:
        listed = ", ".join(lost)
        notes.append(f"left out of the merged cloud, as not all scans have them alike: {listed}")

    points = np.concatenate([part.points for part in parts])
    kept: Array | slice = slice(None)
    if voxel and origin is not None:
        kept = voxel_downsample(points, voxel, origin)
    fields = {name: np.concatenate([part.fields[name] for part in parts])[kept] for name in names}
    single = all(part.single for part in parts)
    joined = Cloud(
        points[kept], fields, single=single, notes=tuple(notes), standard_gps_time=any(clocks)
    )
    return joined.with_crs(crs)


def _common_fields(clouds: list[Cloud]) -> list[str]:
    """The fields that every cloud has, with the same shape and kind of number."""
    layouts = [
        {name: (values.shape[1:], values.dtype.kind) for name, values in cloud.fields.items()}
        for cloud in clouds
    ]
    first = layouts[0]
    return [name for name in first if all(other.get(name) == first[name] for other in layouts)]
