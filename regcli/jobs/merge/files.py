"""The files that `regcli merge` writes."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Sequence

import numpy as np

from regcli.core.arrays import Array
from regcli.core.trajectory import Trajectory
from regcli.io import formats, graphs
from regcli.io.clouds import output_format
from regcli.io.files import check_outputs, writing
from regcli.io.poses.writing import encode
from regcli.jobs.merge.plan import Merged, Plan
from regcli.report import folders

# By their keys in the report's `files`. The merged cloud's key is "cloud".
_FIXED_NAMES = {
    "report": "report.json",
    "poses": "poses.npy",
    "kitti": "poses.txt",
    "tum": "poses.tum",
    "g2o": "graph.g2o",
    "open3d": "graph.json",
}
_GROUP_NAME = re.compile(r"group_\d+\.[a-z.]+")


def prepare(folder: str, cloud_format: str, inputs: Sequence[str], timed: bool) -> dict[str, str]:
    """Makes the folder, and returns the outputs' paths once they are known to be writable."""
    names = {key: name for key, name in _FIXED_NAMES.items() if timed or key != "tum"}
    if cloud_format != "none":
        names["cloud"] = f"merged.{output_format('-', cloud_format)}"
    folders.prepare(folder, names.values(), inputs)
    return {key: os.path.join(folder, name) for key, name in names.items()}


def group_clouds(cloud: str, firsts: Iterable[int], inputs: Sequence[str]) -> dict[str, str]:
    """Writable paths beside the merged `cloud`, for the groups that these scans begin."""
    folder, name = os.path.split(cloud)
    extension = name.removeprefix("merged")
    paths = {f"group_{scan}": os.path.join(folder, f"group_{scan}{extension}") for scan in firsts}
    check_outputs(paths.values(), inputs)
    return paths


def leftovers(folder: str, written: Iterable[str]) -> list[str]:
    """A warning if the folder holds an earlier merge's files besides the paths `written`."""
    names = [*_FIXED_NAMES.values(), *(f"merged.{format}" for format in formats.WRITABLE)]
    names += sorted(filter(_GROUP_NAME.fullmatch, os.listdir(folder)))
    return folders.leftovers(folder, names, map(os.path.basename, written))


def pose_matrices(merged: Merged) -> Array:
    """(n, 4, 4), with NaN for a scan that is not attached."""
    matrices = np.full((len(merged.poses), 4, 4), np.nan)
    for scan, pose in merged.attached.items():
        matrices[scan] = pose.matrix
    return matrices


def write_poses_and_graphs(paths: dict[str, str], plan: Plan, merged: Merged) -> None:
    poses = merged.attached
    constraints = _kept_constraints(merged)
    with writing(paths["poses"]) as file:
        np.save(file, pose_matrices(merged))
    kitti_rows = [np.column_stack([pose.rotation, pose.translation]) for pose in poses.values()]
    contents = {
        "kitti": folders.rows_of(kitti_rows),
        "g2o": graphs.encode_g2o(poses, constraints, plan.options.model == "sim3"),
        "open3d": graphs.encode_open3d(poses, constraints),
    }
    if plan.stamps is not None:
        rows = np.array(kitti_rows)
        path = Trajectory(rows[..., 3], rows[..., :3], np.array(plan.stamps)[list(poses)])
        contents["tum"] = encode(path, "tum")
    for key, content in contents.items():
        with writing(paths[key]) as file:
            file.write(content)


def _kept_constraints(merged: Merged) -> list[graphs.Constraint]:
    """The edges between attached scans that the pose graph kept."""
    constraints = []
    for link in merged.links:
        if link.transform is None or link.information is None:
            continue
        source, target = link.attempt.source, link.attempt.target
        if merged.outcomes[link].weight and merged.poses[source] is not None:
            uncertain = link.attempt.kind != "neighbour"
            constraints.append(
                graphs.Constraint(source, target, link.transform, link.information, uncertain)
            )
    return constraints
