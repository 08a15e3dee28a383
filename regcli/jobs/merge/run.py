"""The whole of `regcli merge`: check the inputs, register the scans, and write the folder."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from regcli.backends.device import Request
from regcli.core.arrays import Array
from regcli.core.errors import InputError
from regcli.core.options import READER_FLAGS, REGION_FLAGS, Options, length
from regcli.core.stages import Listener, Stages
from regcli.io.files import split_key
from regcli.io.hints import Hints
from regcli.io.scan_poses import read_start
from regcli.io.sweeps import list_scans
from regcli.jobs.merge import files, report
from regcli.jobs.merge.merged_cloud import read_scan, write_merged_cloud
from regcli.jobs.merge.pictures import Pictures
from regcli.jobs.merge.plan import Merged, Plan
from regcli.jobs.merge.route import find_poses
from regcli.jobs.traj.inputs import read_extrinsic
from regcli.report import document

# The fields of `Options` that a merge takes as flags.
FIT_OPTIONS = ("model", "method", "voxel", "max_distance", "seed", "min_confidence", "device")
HINTS = (*READER_FLAGS, *REGION_FLAGS)  # and those of `Hints`


@dataclass(frozen=True)
class MergeJob:
    """The command's arguments and flags; docs/merge.md describes them."""

    scans: Sequence[str]
    output: str | None  # the folder; None writes none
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
    extrinsic: Any = None  # a path, a matrix or a Sim3
    no_deskew: bool = False
    report: str | None = None
    plot: str | None = None


@dataclass(frozen=True, eq=False)
class MergeOutput:
    report: dict[str, Any]  # as written to report.json
    matrices: Array | None  # as written to poses.npy; None in a refusal that is not forced
    summary: str  # one line for the user


def run_merge(job: MergeJob, listener: Listener | None = None) -> MergeOutput:
    """Writes the report, and the other files if every scan is attached or the job is forced."""
    thin = None if job.thin is None else length("thin", job.thin)
    Request.parse(job.options.device)  # refuses a bad device before the folder is made
    stages = Stages(listener)
    with stages("list", "listing the scans"):
        plan, notes = _plan(job)
    others = (job.poses, job.extrinsic, job.hints.intrinsics)
    inputs = [*plan.paths, *(str(path) for path in others if isinstance(path, str | os.PathLike))]
    folder, timed = job.output, plan.stamps is not None
    paths = {} if folder is None else files.prepare(folder, job.format, inputs, timed)
    pictures = Pictures(job.report, job.plot)
    pictures.check(paths.values(), inputs)

    merged = find_poses(plan, stages, job.scheduler, job.workers)
    merged.warnings[:0] = notes

    answered = job.force or not merged.unattached
    summary = report.summary(merged)
    if folder is not None:
        if answered:
            with stages("write", "writing the files"):
                if "cloud" in paths:
                    paths |= _write_clouds(paths["cloud"], plan, merged, thin, inputs)
                files.write_poses_and_graphs(paths, plan, merged)
        else:
            paths = {"report": paths["report"]}
        summary += f"; wrote {folder if answered else paths['report']}"
        merged.warnings += files.leftovers(folder, paths.values())

    content = report.as_dict(plan, merged)
    content["files"] = paths | pictures.files
    content |= {"settings": _settings(job, thin), "timings": stages.seconds}
    if folder is not None:
        document.write(paths["report"], content)

    def read(scans: list[int]) -> Iterator[Array]:
        return (read_scan(plan, merged, scan).points for scan in scans)

    pictures.write(plan, merged, content, read, stages)
    return MergeOutput(content, files.pose_matrices(merged) if answered else None, summary)


def _plan(job: MergeJob) -> tuple[Plan, list[str]]:
    """Also returns warnings about the inputs."""
    scans = list_scans(job.scans)
    _check_scans([scan.path for scan in scans])
    stamps = [scan.stamp for scan in scans if scan.stamp is not None]
    notes = [note for scan in scans for note in scan.notes]
    plan = Plan(
        [scan.path for scan in scans],
        job.options,
        job.hints,
        unordered=job.unordered,
        loops=job.loops,
        stamps=stamps if len(stamps) == len(scans) else None,
        deskew=not job.no_deskew,
    )
    if job.poses is None:
        if job.extrinsic is not None:
            raise InputError("--extrinsic places the sensor on the body of --poses; give those too")
        return plan, notes
    extrinsic = None if job.extrinsic is None else read_extrinsic(job.extrinsic)
    start = read_start(job.poses, scans, job.options.model == "sim3", extrinsic)
    return replace(plan, start=start.poses, odometry=start.odometry), notes + start.notes


def _check_scans(scans: Sequence[str]) -> None:
    for path in scans:
        file, _ = split_key(path)
        if file != "-" and not os.path.exists(file):
            raise InputError(f"{path}: no such file; check the path")
        if file == "-" or not (os.path.isfile(file) or os.path.isdir(file)):
            raise InputError(
                f"{path}: a scan is read more than once, so it cannot be a pipe; save it to a file"
            )
    if len(scans) < 2:
        raise InputError("merging needs two scans or more; name them all")


def _write_clouds(
    path: str, plan: Plan, merged: Merged, thin: float | str | None, inputs: Sequence[str]
) -> dict[str, str]:
    """Scan 0's group goes to `path`. Returns the paths of the other groups, by their keys."""
    others = [group for group in merged.groups[1:] if len(group) > 1]
    paths = files.group_clouds(path, [group[0] for group in others], inputs)
    merged.warnings += write_merged_cloud(path, plan, merged, merged.attached, thin)
    for group, own_path in zip(others, paths.values(), strict=True):
        poses = {scan: merged.group_poses[scan] for scan in group}
        merged.warnings += write_merged_cloud(own_path, plan, merged, poses, thin)
    return paths


def _named(given: Any) -> str | None:
    if isinstance(given, str | os.PathLike):
        return str(given)
    return None if given is None else "matrix"


def _settings(job: MergeJob, thin: float | str | None) -> dict[str, Any]:
    return {
        **{name: getattr(job.options, name) for name in FIT_OPTIONS},
        **{name: getattr(job.hints, name) for name in HINTS},
        "thin": thin,
        "poses": job.poses,
        "extrinsic": _named(job.extrinsic),
        "no_deskew": job.no_deskew,
        "unordered": job.unordered,
        "loops": job.loops,
        "scheduler": job.scheduler,
        "workers": job.workers,
    }
