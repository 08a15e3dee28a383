"""What a merge leaves behind: its report, and the files in its folder."""

from __future__ import annotations

import os
from collections.abc import Sequence
from typing import Any

import numpy as np

from regcli.core.arrays import Array, finite_rows
from regcli.core.cloud import Cloud
from regcli.core.errors import InputError
from regcli.core.sim3 import Sim3
from regcli.io import graphs
from regcli.io.clouds import output_format, read_cloud, write_cloud
from regcli.io.files import check_outputs, writing
from regcli.pipelines.scan_links import Link
from regcli.pipelines.scans import Merged, Plan
from regcli.report.document import SCHEMA

_NAMED = 8  # scans in one line


def prepare(folder: str, format: str, inputs: Sequence[str]) -> dict[str, str]:
    """Makes the folder, and returns the outputs' paths once they are known to be writable."""
    names = {"report": "report.json", "poses": "poses.npy", "kitti": "poses.txt", "g2o": "graph.g2o"}
    names |= {"open3d": "graph.json"} | ({} if format == "none" else {"cloud": f"merged.{output_format('-', format)}"})
    try:
        os.makedirs(folder, exist_ok=True)
    except OSError as error:
        raise InputError(f"{folder}: cannot be made a folder: {error.strerror}; choose another with -o") from None
    paths = {role: os.path.join(folder, name) for role, name in names.items()}
    check_outputs(paths.values(), inputs)
    return paths


def matrices(merged: Merged) -> Array:
    return np.array([pose.matrix if pose else np.full((4, 4), np.nan) for pose in merged.poses])


def write(paths: dict[str, str], plan: Plan, merged: Merged, thin: float | str | None) -> list[str]:
    """All but the report. Returns warnings."""
    poses = {k: pose for k, pose in enumerate(merged.poses) if pose}
    kept = [
        graphs.Constraint(one.source, one.target, link.transform, link.information, one.kind != "neighbour")
        for link in merged.links
        if link.transform and link.information is not None and merged.outcomes[link][0]
        if (one := link.attempt).source in poses
    ]
    warnings = []
    if "cloud" in paths:
        if thin == "auto":
            thin = float(np.median([pose.scale * merged.sizes[k].spacing for k, pose in poses.items()]))
        cloud = _joined(plan, poses, float(thin or 0))
        warnings = [*cloud.notes, *write_cloud(paths["cloud"], cloud)]
    with writing(paths["poses"]) as file:
        np.save(file, matrices(merged))
    rows = (graphs.numbers(np.column_stack([pose.rotation, pose.translation]).ravel()) for pose in poses.values())
    contents = {
        "kitti": "".join(row + "\n" for row in rows).encode(),
        "g2o": graphs.encode_g2o(poses, kept, plan.options.model == "sim3"),
        "open3d": graphs.encode_open3d(poses, kept),
    }
    for role, content in contents.items():
        with writing(paths[role]) as file:
            file.write(content)
    return warnings


def as_dict(plan: Plan, merged: Merged) -> dict[str, Any]:
    loose, reason = [k for k, pose in enumerate(merged.poses) if pose is None], _reason(plan, merged)
    scans = [
        {"path": path, "points": size.rows, "attached": pose is not None, "reason": None if pose else _why(merged, k)}
        for k, (path, size, pose) in enumerate(zip(plan.paths, merged.sizes, merged.poses, strict=True))
    ]
    return {
        "schema": SCHEMA,
        "status": "failed" if reason else "ok",
        "reason": reason,
        "warnings": list(dict.fromkeys(merged.warnings)),
        "poses": [pose.matrix if pose else None for pose in merged.poses],
        "model": plan.options.model,
        "backend": merged.sizes[0].backend,
        "device": merged.sizes[0].device,
        "scans": scans,
        "unattached": [plan.paths[k] for k in loose],
        "groups": merged.groups,
        "edges": [_edge(merged, link) for link in merged.links],
        "pairs_tried": len(merged.links),
        "descriptor_sets": merged.described,
    }


def _edge(merged: Merged, link: Link) -> dict[str, Any]:
    weight, residual = merged.outcomes.get(link, (None, None))
    return {
        **{key: getattr(link.attempt, key) for key in ("source", "target", "kind")},
        "status": "refused" if weight is None else "kept" if weight else "dropped",
        "reason": "the other links contradict it" if weight == 0 else link.reason,
        "matrix": link.transform.matrix if link.transform else None,
        "weight": weight,
        "residual": residual,
        **{key: link.figures.get(key) for key in ("fitness", "inlier_rmse", "purity", "overlap")},
    }


def _why(merged: Merged, scan: int) -> str:
    if fault := merged.sizes[scan].fault:
        return fault
    group = next(group for group in merged.groups if scan in group)
    if len(group) > 1:
        return f"it is in a group of {len(group)} scans, none of which was joined to scan 0"
    tried = [link for link in merged.links if scan in (link.attempt.source, link.attempt.target)]
    return f"no fit in {len(tried)} tried" + (f"; in the first, {tried[0].reason}" if tried else "")


def _reason(plan: Plan, merged: Merged) -> str | None:
    loose = [plan.paths[k] for k, pose in enumerate(merged.poses) if pose is None]
    if not loose:
        return None
    if len(merged.groups[0]) == 1 and max(map(len, merged.groups)) > 1:
        return f"{plan.paths[0]} sets the frame and fits no other scan ({_why(merged, 0)}); put another scan first"
    named = ", ".join(loose[:_NAMED]) + (f" and {len(loose) - _NAMED} more" if len(loose) > _NAMED else "")
    advice = "check --poses" if plan.start else "give rough --poses"
    advice += ", use --model sim3 if their scales differ" if plan.options.model == "se3" else ""
    return f"could not attach {named} to {plan.paths[0]}; {advice}, or leave them out (--force writes the rest)"


def _joined(plan: Plan, poses: dict[int, Sim3], voxel: float) -> Cloud:
    """The usable points, with the fields that all scans have and each point's scan. Thinning keeps a voxel's first."""
    parts: list[Cloud] = []
    notes: list[str] = []
    corner = None
    for index, pose in poses.items():
        read = read_cloud(plan.paths[index], True, plan.hints)
        moved = Cloud(read.points, read.fields).moved(pose)
        rows = np.flatnonzero(finite_rows(read.points) & read.points.any(axis=1))
        if voxel and len(rows):
            corner = moved.points[rows[0]] if corner is None else corner
            rows = rows[_firsts(moved.points[rows] - corner, voxel)]
        fields = {name: values[rows] for name, values in moved.fields.items()}
        parts.append(Cloud(moved.points[rows], fields | {"scan": np.full(len(rows), index, "i4")}, single=read.single))
        notes += [f"{plan.paths[index]}: {note}" for note in moved.notes]
    forms = [{(name, v.shape[1:], v.dtype.kind) for name, v in part.fields.items()} for part in parts]
    common = {name for name, _, _ in set.intersection(*forms)}
    if lost := sorted({name for part in parts for name in part.fields} - common):
        notes.append(f"left out of the merged cloud, as not all scans have them alike: {', '.join(lost)}")
    points = np.concatenate([part.points for part in parts])
    kept: Any = slice(None) if corner is None else _firsts(points - corner, voxel)
    names = [name for name in parts[0].fields if name in common]
    fields = {name: np.concatenate([part.fields[name] for part in parts])[kept] for name in names}
    return Cloud(points[kept], fields, single=all(part.single for part in parts), notes=tuple(notes))


def _firsts(points: Array, voxel: float) -> Array:
    cells = np.floor(points / voxel)
    order = np.lexsort(cells.T)
    return np.sort(order[np.diff(cells[order], axis=0, prepend=np.nan).any(axis=1)])
