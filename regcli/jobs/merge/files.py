"""The files that `regcli merge` writes."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from regcli.core.arrays import Array, finite_rows
from regcli.core.cloud import Cloud
from regcli.core.sim3 import Sim3
from regcli.io import graphs
from regcli.io.clouds import FORMATS, output_format, read_cloud, write_cloud
from regcli.io.files import writing
from regcli.jobs.merge.run import Merged, Plan
from regcli.report import folders

_ALWAYS = {
    "report": "report.json", "poses": "poses.npy", "kitti": "poses.txt", "g2o": "graph.g2o", "open3d": "graph.json"
}  # fmt: skip
NAMES = (*_ALWAYS.values(), *(f"merged.{format}" for format in FORMATS))


def prepare(folder: str, format: str, inputs: Sequence[str]) -> dict[str, str]:
    """Makes the folder, and returns the outputs' paths once they are known to be writable."""
    names = _ALWAYS | (
        {} if format == "none" else {"cloud": f"merged.{output_format('-', format)}"}
    )
    folders.prepare(folder, names.values(), inputs)
    return {role: os.path.join(folder, name) for role, name in names.items()}


def matrices(merged: Merged) -> Array:
    return np.array([pose.matrix if pose else np.full((4, 4), np.nan) for pose in merged.poses])


def write(paths: dict[str, str], plan: Plan, merged: Merged, thin: float | str | None) -> list[str]:
    """All but the report. Returns warnings."""
    poses = {k: pose for k, pose in enumerate(merged.poses) if pose}
    kept = [
        graphs.Constraint(
            one.source, one.target, link.transform, link.information, one.kind != "neighbour"
        )
        for link in merged.links
        if link.transform and link.information is not None and merged.outcomes[link][0]
        if (one := link.attempt).source in poses
    ]
    warnings = []
    if "cloud" in paths:
        if thin == "auto":
            thin = float(
                np.median([pose.scale * merged.sizes[k].spacing for k, pose in poses.items()])
            )
        cloud = _joined(plan, poses, float(thin or 0))
        warnings = [*cloud.notes, *write_cloud(paths["cloud"], cloud)]
    with writing(paths["poses"]) as file:
        np.save(file, matrices(merged))
    contents = {
        "kitti": folders.rows_of(
            np.column_stack([pose.rotation, pose.translation]) for pose in poses.values()
        ),
        "g2o": graphs.encode_g2o(poses, kept, plan.options.model == "sim3"),
        "open3d": graphs.encode_open3d(poses, kept),
    }
    for role, content in contents.items():
        with writing(paths[role]) as file:
            file.write(content)
    return warnings


def _joined(plan: Plan, poses: dict[int, Sim3], voxel: float) -> Cloud:
    """The usable points, with the fields that all scans have and each point's scan. Thinning keeps a voxel's first."""
    parts: list[Cloud] = []
    notes: list[str] = []
    corner = None
    for index, pose in poses.items():
        read = read_cloud(plan.paths[index], True, plan.hints)
        moved = replace(read, native=None, notes=()).moved(pose)
        rows = np.flatnonzero(finite_rows(read.points) & read.points.any(axis=1))
        if voxel and len(rows):
            corner = moved.points[rows[0]] if corner is None else corner
            rows = rows[_firsts(moved.points[rows] - corner, voxel)]
        fields = {name: values[rows] for name, values in moved.fields.items()}
        parts.append(
            Cloud(
                moved.points[rows],
                fields | {"scan": np.full(len(rows), index, "i4")},
                single=read.single,
            )
        )
        notes += [f"{plan.paths[index]}: {note}" for note in moved.notes]
    forms = [
        {(name, v.shape[1:], v.dtype.kind) for name, v in part.fields.items()} for part in parts
    ]
    common = {name for name, _, _ in set.intersection(*forms)}
    if lost := sorted({name for part in parts for name in part.fields} - common):
        notes.append(
            f"left out of the merged cloud, as not all scans have them alike: {', '.join(lost)}"
        )
    points = np.concatenate([part.points for part in parts])
    kept: Any = slice(None) if corner is None else _firsts(points - corner, voxel)
    names = [name for name in parts[0].fields if name in common]
    fields = {name: np.concatenate([part.fields[name] for part in parts])[kept] for name in names}
    return Cloud(
        points[kept], fields, single=all(part.single for part in parts), notes=tuple(notes)
    )


def _firsts(points: Array, voxel: float) -> Array:
    cells = np.floor(points / voxel)
    order = np.lexsort(cells.T)
    return np.sort(order[np.diff(cells[order], axis=0, prepend=np.nan).any(axis=1)])
