"""Joins registered scans into one cloud, a scan at a time."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from regcli.core.arrays import finite_rows
from regcli.core.cloud import Cloud
from regcli.core.sim3 import Sim3
from regcli.core.voxels import VoxelFilter
from regcli.io.clouds import read_cloud
from regcli.io.spool import spooling
from regcli.jobs.merge.plan import Merged, Plan


def read_scan(plan: Plan, merged: Merged, scan: int) -> Cloud:
    """In the frame that its pose maps, and without the rows that hold no return."""
    cloud = merged.read(scan) if merged.read else read_cloud(plan.paths[scan], True, plan.hints)
    # Sensors store a missing return as NaN or as (0, 0, 0).
    usable = finite_rows(cloud.points) & cloud.points.any(axis=1)
    rows = slice(None) if usable.all() else usable
    fields = {name: values[rows] for name, values in cloud.fields.items()}
    return replace(cloud, points=cloud.points[rows], fields=fields, native=None, notes=())


def write_merged_cloud(
    path: str, plan: Plan, merged: Merged, poses: Mapping[int, Sim3], thin: float | str | None
) -> list[str]:
    """These scans' points, with their common fields and a field `scan`. Returns warnings.

    The cloud has the first scan's coordinate system.
    """
    first = min(poses)
    crs = merged.sizes[first].crs
    voxel = _voxel_size(thin, merged, poses)
    thinning = VoxelFilter(voxel) if voxel else None
    notes: list[str] = []
    clocks = set()
    with spooling(path) as spool:
        for scan, pose in poses.items():
            cloud = read_scan(plan, merged, scan).moved_into(pose, crs)
            rows = thinning.passing(cloud.points) if thinning else slice(None)
            points = cloud.points[rows]
            fields = {name: values[rows] for name, values in cloud.fields.items()}
            fields["scan"] = np.full(len(points), scan, "i4")
            spool.append(Cloud(points, fields, single=cloud.single))
            clocks.add(cloud.standard_gps_time)
            notes += [f"{plan.paths[scan]}: {note}" for note in cloud.notes]

        if {True, False} <= clocks and spool.drop("gps_time"):
            notes.append(
                "gps_time is left out of the merged cloud, as some scans count seconds of the GPS "
                "week and others standard time"
            )
        systems = (merged.sizes[scan].crs for scan in poses)
        if not (crs and crs.defined) and any(other and other.defined for other in systems):
            notes.append(
                f"the merged cloud has no coordinate system, because {plan.paths[first]} sets the "
                "frame and declares none"
            )
        if spool.uneven:
            listed = ", ".join(sorted(spool.uneven))
            notes.append(
                f"left out of the merged cloud, as not all scans have them alike: {listed}"
            )
        return notes + spool.write(crs, standard_gps_time=True in clocks)


def _voxel_size(
    thin: float | str | None, merged: Merged, poses: Mapping[int, Sim3]
) -> float | None:
    """The voxel that `--thin` asks for, in the poses' unit. `auto` is the median point spacing."""
    if thin == "auto":
        spacings = [pose.scale * merged.sizes[scan].spacing for scan, pose in poses.items()]
        return float(np.median(spacings))
    return None if thin is None else float(thin)
