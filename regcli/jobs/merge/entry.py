"""`regcli.merge`: files or arrays in, a pose for each scan out."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Iterable
from contextlib import ExitStack
from dataclasses import dataclass, field, fields
from functools import cache
from typing import Any

import numpy as np

from regcli.backends.tensors import poses_to_host
from regcli.core.arrays import Array
from regcli.core.checks import check_count, check_keywords
from regcli.core.cloud import Cloud
from regcli.core.errors import AlignmentError, InputError
from regcli.core.options import Options
from regcli.core.sim3 import Sim3
from regcli.core.stages import Listener
from regcli.io.files import PathLike
from regcli.io.hints import Hints
from regcli.jobs.merge.run import FIT_OPTIONS, HINTS, MergeJob, run_merge
from regcli.jobs.write_cloud import write_cloud
from regcli.registration.inputs import is_path, load_cloud

_JOB_FLAGS = [each.name for each in fields(MergeJob) if each.name not in ("options", "hints")]


@dataclass(frozen=True, eq=False)
class MergeResult:
    """The poses that `regcli.merge` found, and its report."""

    # (N, 4, 4), from each scan to the first, with NaN for a scan that is not attached. None in a
    # refusal that was not forced.
    matrices: Array | None = field(repr=False)
    report: dict[str, Any] = field(repr=False)  # the content of report.json
    summary: str  # one line for the user

    @property
    def poses(self) -> list[Sim3 | None]:
        """From each scan to the first; None for a scan that is not attached."""
        return [None if pose is None else Sim3.from_matrix(pose) for pose in self.report["poses"]]

    @property
    def ok(self) -> bool:
        return self.reason is None

    @property
    def reason(self) -> str | None:
        return self.report["reason"] and str(self.report["reason"])

    @property
    def code(self) -> str | None:
        return self.report["code"] and str(self.report["code"])

    @property
    def warnings(self) -> list[str]:
        return list(self.report["warnings"])


class MergeError(AlignmentError):
    """Some scans cannot be attached."""

    result: MergeResult  # type: ignore[assignment]


def merge(
    scans: PathLike | Iterable[Any],
    output: PathLike | None = None,
    *,
    poses: Any = None,
    model: str = "se3",
    force: bool = False,
    progress: Listener | None = None,
    **flags: Any,
) -> MergeResult:
    """Bring many scans into the first one's frame.

    `scans` is a folder, a recording, or a list of what `regcli.align` takes as a cloud. `output`
    is the folder to write into; without it, only the result is returned. The keywords are the
    flags of `regcli merge`. `poses` also takes matrices or `Sim3`s, and `extrinsic` one of either.

    Raises `InputError` for bad input, and `MergeError`, an `AlignmentError`, if some scans cannot
    be attached. With `force`, such a result is returned instead, with `ok` false.
    """
    check_keywords("merge", flags, (*_JOB_FLAGS, *FIT_OPTIONS, *HINTS))
    if model not in ("se3", "sim3"):
        raise InputError(f"--model cannot be {model!r}; choose from se3, sim3")
    if "loops" in flags:
        check_count("loops", flags["loops"])
    options = Options(model=model, **{key: flags.pop(key) for key in FIT_OPTIONS if key in flags})
    hints = Hints(**{key: flags.pop(key) for key in HINTS if key in flags})
    flags = {key: os.fspath(value) if is_path(value) else value for key, value in flags.items()}
    if isinstance(scans, str | os.PathLike):
        scans = [scans]
    if not isinstance(scans, Iterable) or getattr(scans, "ndim", None) == 2:
        raise InputError("merging needs two scans or more; give a list of them")

    # Scans are read more than once, and by other processes, so those in memory become files.
    with ExitStack() as stack:
        scratch = cache(lambda: stack.enter_context(tempfile.TemporaryDirectory(prefix="regcli-")))
        paths = [
            os.fspath(scan) if is_path(scan) else _saved_scan(scan, number, scratch())
            for number, scan in enumerate(scans)
        ]
        if poses is not None:
            flags["poses"] = os.fspath(poses) if is_path(poses) else _saved_poses(poses, scratch())
        folder = None if output is None else os.fspath(output)
        done = run_merge(MergeJob(paths, folder, options, hints, force=force, **flags), progress)

    result = MergeResult(done.matrices, done.report, done.summary)
    if not (result.ok or force):
        raise MergeError(result)  # type: ignore[arg-type]
    return result


def _saved_scan(scan: Any, number: int, folder: str) -> str:
    """NPZ holds any field exactly. Only LAS holds a coordinate system."""
    cloud = load_cloud(scan, f"scan {number}")
    path = os.path.join(folder, f"scan_{number}.{'las' if cloud.crs else 'npz'}")
    write_cloud(
        path, cloud if cloud.crs else Cloud(cloud.points, cloud.fields, single=cloud.single)
    )
    return path


def _saved_poses(poses: Any, folder: str) -> str:
    path = os.path.join(folder, "poses.npy")
    np.save(path, poses_to_host(poses, "--poses"))
    return path
