"""The clouds of earlier lines, with what was derived from them, for as long as their files last."""

from __future__ import annotations

import os
import threading
import time
from collections import OrderedDict
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from regcli.core.cloud import Cloud
from regcli.core.options import READER_FLAGS
from regcli.core.sim3 import Sim3
from regcli.io.clouds import read_cloud
from regcli.io.files import split_key
from regcli.io.hints import Hints
from regcli.jobs.batch.lines import OUTPUT_KEYS, Line
from regcli.registration.prepared import PreparedCloud

# A larger file is read in its turn, so that reading ahead cannot be what exhausts memory.
_MAX_FILE_BYTES = 1 << 30
_MOST_CLOUDS = 128  # each may hold a file open
_ALWAYS_KEPT = 2  # the last line's, so that one map of any size serves every scan
# A file can change again within one tick of its clock, and keep its times. So one that is this
# young is not kept: where the times have fractions of a second, and where they have none.
_TICK_NANOSECONDS = 20_000_000, 2_000_000_000


@dataclass(frozen=True, eq=False)
class _FileCloud(PreparedCloud):
    """A cloud that still counts as its path, so that messages name it and no output replaces it."""

    path: str = ""
    original: Cloud | None = None
    stamp: tuple[Any, ...] | None = None  # of its files, from before they were read

    def moved(self, transform: Sim3) -> Cloud:
        """The original may be a format's subclass of `Cloud`, with a `moved` of its own."""
        assert self.original is not None
        return self.original.moved(transform)

    def __fspath__(self) -> str:
        return self.path

    def __str__(self) -> str:
        return self.path


class CloudCache:
    """Drops the least recently used clouds beyond `most_bytes`. One thread may read ahead."""

    def __init__(self, most_bytes: int) -> None:
        self._most_bytes = most_bytes
        self._clouds: OrderedDict[str, _FileCloud] = OrderedDict()
        self._lock = threading.Lock()

    def fill_in(self, line: Line) -> Line:
        """`line` with its clouds read.

        A cloud that cannot be read stays a path, and fails in its turn as it would in `align`.
        """
        if line.problem:
            return line
        keywords = dict(line.keywords)
        for role in ("source", "target"):
            with suppress(Exception):
                keywords[role] = self._cloud(keywords[role], line.keywords)
        return replace(line, keywords=keywords)

    def trim(self) -> None:
        """Call it between lines, on the thread that aligns them."""
        with self._lock:
            held = sum(cloud.nbytes for cloud in self._clouds.values())
            while len(self._clouds) > _ALWAYS_KEPT and (
                held > self._most_bytes or len(self._clouds) > _MOST_CLOUDS
            ):
                held -= self._clouds.popitem(last=False)[1].nbytes

    def _cloud(self, path: str, keywords: dict[str, Any]) -> _FileCloud | str:
        file = split_key(path)[0]
        # A pipe can be read only once, so an error here could not be repeated in the line's turn.
        if not os.path.isfile(file) or os.path.getsize(file) > _MAX_FILE_BYTES:
            return path
        flags = {key: keywords[key] for key in READER_FLAGS if key in keywords}
        with_fields = any(key in keywords for key in OUTPUT_KEYS if key != "output")
        key = repr((path, flags, with_fields))
        stamp = _stamp([file, *Line(0, "", flags).paths(("intrinsics",))])
        with self._lock:
            kept = self._clouds.pop(key, None)
        if kept is None or stamp is None or kept.stamp != stamp:
            _prefetch(file)
            cloud = read_cloud(path, with_fields, Hints(**flags))
            kept = _FileCloud(**vars(cloud), path=path, original=cloud, stamp=stamp)
        with self._lock:
            self._clouds[key] = kept
        return kept


def _stamp(files: list[str]) -> tuple[Any, ...] | None:
    """What any change to these files changes; None if one is too young to tell."""
    stamps = []
    for status in (os.stat(file) for file in files if os.path.exists(file)):
        tick = _TICK_NANOSECONDS[status.st_ctime_ns % 1_000_000_000 == 0]
        if abs(time.time_ns() - status.st_ctime_ns) < tick:
            return None
        times = status.st_mtime_ns, status.st_ctime_ns
        stamps.append((status.st_dev, status.st_ino, status.st_size, *times))
    return tuple(stamps)


def _prefetch(path: str) -> None:
    """Binary clouds are memory-mapped, so opening one does not yet bring it from the disk."""
    if hasattr(os, "posix_fadvise"):
        with open(path, "rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_WILLNEED)
