"""The whole of `regcli merge`: check the inputs, register the scans, and write the folder."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from regcli.backends.device import Request
from regcli.core.arrays import Array
from regcli.core.errors import InputError
from regcli.core.options import READER_FLAGS, Options, length
from regcli.core.stages import Listener, Stages
from regcli.io.clouds import write_cloud
from regcli.io.files import split_key
from regcli.io.hints import Hints
from regcli.io.scan_poses import read_scan_poses
from regcli.jobs.merge import downsample, files, report
from regcli.jobs.merge.multiway import merge_scans
from regcli.jobs.merge.plan import Merged, Plan
from regcli.report import document

# The fields of `Options` that a merge takes as flags.
FIT_OPTIONS = ("model", "method", "voxel", "max_distance", "seed", "min_confidence", "device")


@dataclass(frozen=True)
class MergeJob:
    """The command's arguments and flags; docs/merge.md describes them."""

    scans: Sequence[str]
    output: str
    options: Options = field(default_factory=lambda: Options(model="se3"))
    hints: Hints = field(default_factory=Hints)
    format: str = "ply"
    thin: float | str | None = None
    poses: str | None = None
    unordered: bool = False
    loops: int = 2
    scheduler: str | None = None
    workers: int | None = None
    force: bool = False


@dataclass(frozen=True, eq=False)
class MergeOutput:
    report: dict[str, Any]  # as written to report.json
    matrices: Array | None  # as written to poses.npy; None if only the report was written
    summary: str  # one line for the user


def run_merge(job: MergeJob, listener: Listener | None = None) -> MergeOutput:
    """Writes the report, and the other files if every scan is attached or the job is forced."""
    _check_scans(job.scans)
    thin = None if job.thin is None else length("thin", job.thin)
    Request.parse(job.options.device)  # refuses a bad device before the folder is made
    scaled = job.options.model == "sim3"
    start = None if job.poses is None else read_scan_poses(job.poses, len(job.scans), scaled)
    plan = Plan(job.scans, job.options, job.hints, start, job.unordered, job.loops)
    other_inputs = [path for path in (job.poses, job.hints.intrinsics) if path]
    paths = files.prepare(job.output, job.format, [*job.scans, *other_inputs])

    stages = Stages(listener)
    merged = merge_scans(plan, stages, job.scheduler, job.workers)

    if job.force or not merged.unattached:
        with stages("write", "writing the files"):
            if "cloud" in paths:
                merged.warnings += _write_merged_cloud(paths["cloud"], plan, merged, thin)
            files.write_poses_and_graphs(paths, merged, scaled)
        matrices = files.pose_matrices(merged)
        destination = job.output
    else:
        paths = {"report": paths["report"]}
        matrices = None
        destination = paths["report"]
    merged.warnings += files.leftovers(job.output, paths.values())

    content = report.as_dict(plan, merged)
    content |= {"files": paths, "settings": _settings(job, thin), "timings": stages.seconds}
    document.write(paths["report"], content)
    return MergeOutput(content, matrices, f"{report.summary(merged)}; wrote {destination}")


def _check_scans(scans: Sequence[str]) -> None:
    for path in scans:
        file, _ = split_key(path)
        if os.path.isdir(file):
            example = os.path.join(path, "*.ply")
            raise InputError(f"{path}: this is a folder; name the scans in it, as in {example}")
        if file != "-" and not os.path.exists(file):
            raise InputError(f"{path}: no such file; check the path")
        if not os.path.isfile(file):
            raise InputError(
                f"{path}: a scan is read more than once, so it cannot be a pipe; save it to a file"
            )
    if len(scans) < 2:
        raise InputError("merging needs two scans or more; name them all")


def _write_merged_cloud(
    path: str, plan: Plan, merged: Merged, thin: float | str | None
) -> list[str]:
    """Returns warnings."""
    cloud = downsample.merged_cloud(plan, merged, downsample.voxel_size(thin, merged))
    return [*cloud.notes, *write_cloud(path, cloud)]


def _settings(job: MergeJob, thin: float | str | None) -> dict[str, Any]:
    return {
        **{name: getattr(job.options, name) for name in FIT_OPTIONS},
        **{name: getattr(job.hints, name) for name in READER_FLAGS},
        "thin": thin,
        "poses": job.poses,
        "unordered": job.unordered,
        "loops": job.loops,
        "scheduler": job.scheduler,
        "workers": job.workers,
    }
