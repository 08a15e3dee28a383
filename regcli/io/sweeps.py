"""The scans that a list of files, folders and recordings stands for, each with its time."""

from __future__ import annotations

import os
from collections.abc import Iterable
from dataclasses import dataclass

from regcli.io import colmap
from regcli.io.files import PathLike, about
from regcli.io.point_times import point_times
from regcli.io.scan_folders import scans_in, stamps_of

__all__ = ["ScanFile", "list_scans", "point_times"]


@dataclass(frozen=True)
class ScanFile:
    path: str  # `read_cloud` opens it, in any process
    stamp: float | None = None  # seconds
    notes: tuple[str, ...] = ()  # warnings about its folder or recording; the first scan has them


def list_scans(arguments: Iterable[PathLike]) -> list[ScanFile]:
    """Files stay in the order given. A folder becomes its scans."""
    scans: list[ScanFile] = []
    files: list[str] = []  # named one by one, and not yet in `scans`
    for argument in map(os.fspath, arguments):
        with about(argument):
            inside = _expanded(argument)
        if inside is None:
            files.append(argument)
        else:
            scans += [*_scans(files, *stamps_of(files)), *inside]
            files = []
    return scans + _scans(files, *stamps_of(files))


def _expanded(argument: str) -> list[ScanFile] | None:
    """None for one scan."""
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
