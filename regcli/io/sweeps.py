"""The scans that a list of files, folders and recordings stands for, each with its time."""

from __future__ import annotations

import os
from collections.abc import Iterable
from dataclasses import dataclass

from regcli.core.errors import InputError
from regcli.core.sim3 import Sim3
from regcli.core.trajectory import Trajectory
from regcli.io import colmap, recordings
from regcli.io.files import PathLike, about
from regcli.io.point_times import point_times
from regcli.io.scan_folders import scans_in, stamps_of

__all__ = ["ScanFile", "list_scans", "point_times", "recorded_extrinsic"]


@dataclass(frozen=True)
class ScanFile:
    path: str  # `read_cloud` opens it, in any process
    stamp: float | None = None  # seconds
    notes: tuple[str, ...] = ()  # warnings about its folder or recording; the first scan has them


def list_scans(arguments: Iterable[PathLike]) -> list[ScanFile]:
    """Files stay in the order given. A folder or a recording's topic becomes its scans."""
    scans: list[ScanFile] = []
    files: list[str] = []  # named one by one, and not yet in `scans`
    for argument in (os.fspath(path) for path in arguments):
        with about(argument):
            inside = _expanded(argument)
        if inside is None:
            files.append(argument)
        else:
            scans += [*_scans(files, *stamps_of(files)), *inside]
            files = []
    return scans + _scans(files, *stamps_of(files))


def recorded_extrinsic(scan: str, poses: Trajectory) -> tuple[Sim3 | None, list[str]]:
    """From the frame of a recording's scan to the frame that recorded poses follow; and warnings.

    None if the two are the same, or if the recording does not tell.
    """
    address = recordings.address_of(scan)
    if address is None:
        return None, []
    from regcli.io.recordings.poses import Recorded, find_fixed
    from regcli.io.recordings.scans import read_scan

    if not isinstance(poses, Recorded):
        return None, []
    with about(address.file):
        frame = read_scan(address).frame
        if not frame or frame == poses.child:
            return None, []
        if frame == poses.parent:
            raise InputError(
                f"the scans are already in {frame}, the poses' fixed frame, so the poses would "
                "move them twice; drop --poses, or name the sensor's own topic"
            )
        if not poses.child:
            return None, []
        extrinsic = find_fixed(address.file, poses.child, frame)
    if extrinsic is not None:
        return extrinsic, []
    return None, [
        f"the scans are in {frame} and the poses follow {poses.child}, and no fixed TF link joins "
        "the two; they are taken for one frame, unless you give --extrinsic"
    ]


def _expanded(argument: str) -> list[ScanFile] | None:
    """None for one scan."""
    if address := recordings.address_of(argument):
        from regcli.io.recordings.scans import list_topic

        topic = list_topic(address)
        return _scans(topic.paths, [stamp / 10**9 for stamp in topic.stamps], topic.notes)
    if not os.path.isdir(argument) or colmap.model_files(argument):
        return None
    paths, left_out = scans_in(argument)
    stamps, notes = stamps_of(paths)
    return _scans(paths, stamps, left_out + notes)


def _scans(paths: list[str], stamps: list[float] | None, notes: list[str]) -> list[ScanFile]:
    return [
        ScanFile(path, stamps[index] if stamps else None, () if index else tuple(notes))
        for index, path in enumerate(paths)
    ]
