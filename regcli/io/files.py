"""Getting bytes in and out: reads by memory map, and writes that leave a whole file or none."""

from __future__ import annotations

import errno
import io
import mmap
import os
import re
import stat
import sys
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import BinaryIO

from regcli.core.errors import InputError, MachineError

PathLike = str | os.PathLike[str]
Buffer = bytes | mmap.mmap

DESCRIPTORS = ("/dev/std", "/dev/fd/", "/proc/self/fd/")  # how the names of open streams start
_COLMAP_PARTS = ("cameras", "images", "points3D", "frames", "rigs")
_RECORDING_SIGNATURES = {"ros1": b"#ROSBAG V", "mcap": b"\x89MCAP", "sqlite3": b"SQLite format"}
_BAG_PART = re.compile(r".*\.(db3|mcap)(\.zstd|-wal|-shm)?")
_MACHINE_FAULTS = (errno.ENOSPC, errno.EDQUOT, errno.EIO, errno.EFBIG)

_unfinished: set[str] = set()  # the temporary files that this process is writing


def label(path: PathLike) -> str:
    """An input's name in messages."""
    return "standard input" if path == "-" else os.fspath(path)


@contextmanager
def about(name: PathLike) -> Iterator[None]:
    """Put `name` in front of any complaint about input."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{label(name)}: {error}") from None


def split_key(path: PathLike) -> tuple[str, str | None]:
    """The file and the key of `scene.npz:points`. A file whose own name has a colon has no key."""
    name = os.fspath(path)
    if ":" in name and not os.path.exists(name):
        for colon in reversed([index for index, letter in enumerate(name) if letter == ":"]):
            file = name[:colon]
            if file == "-" or os.path.isfile(file) or _bag_parts(file):
                return file, name[colon + 1 :]
    return name, None


def recording_format(file: str) -> str | None:
    """One of "ros1", "mcap", "sqlite3", or "ros2" for a bag's folder; None for anything else."""
    if file == "-" or file.startswith(DESCRIPTORS):
        return None
    if not os.path.isfile(file):
        return "ros2" if _bag_parts(file) else None
    with reading_errors(), open(file, "rb") as stream:
        head = stream.read(16)
    found = next(
        (key for key, mark in _RECORDING_SIGNATURES.items() if head.startswith(mark)), None
    )
    return None if found == "sqlite3" and suffix(file) != ".db3" else found


def _bag_parts(folder: str) -> list[str]:
    """The files of a ROS 2 bag, whose metadata may be missing. Empty for any other path."""
    try:
        names = sorted(name for name in os.listdir(folder) if not name.startswith("."))
    except (OSError, ValueError):
        return []
    parts = [name for name in names if _BAG_PART.fullmatch(name)]
    if parts and "metadata.yaml" in names:
        parts.append("metadata.yaml")
    elif parts != names and names != ["metadata.yaml"]:
        return []
    return [os.path.join(folder, name) for name in parts or names]


def suffix(path: PathLike) -> str:
    """The last extension, with its dot and in lower case."""
    return os.path.splitext(path)[1].lower()


@contextmanager
def reading_errors() -> Iterator[None]:
    """Raise the system's errors as `InputError`."""
    try:
        yield
    except FileNotFoundError:
        raise InputError("no such file; check the path") from None
    except OSError as error:
        raise InputError(f"cannot be read: {error.strerror or error}") from None


def read_bytes(path: PathLike) -> Buffer:
    """A map of the file, or all of a pipe. `-` is standard input."""
    with reading_errors():
        if path == "-" and (sys.stdin is None or sys.stdin.isatty()):
            raise InputError("nothing is piped in; pipe a file in, or name one")
        with open(sys.stdin.fileno() if path == "-" else path, "rb", closefd=path != "-") as file:
            data = _mapped(file) or file.read()
    head = data[:256].lstrip(b"\xef\xbb\xbf \t\r\n").lower()
    if len(data) == 0:
        raise InputError("the file is empty; check the step that made it")
    if head.startswith(b"version https://git-lfs"):
        raise InputError("this is a Git LFS pointer and not the data; run `git lfs pull`")
    if head.startswith((b"<!doctype html", b"<html")):
        raise InputError("this is an HTML page and not the data; download the file again")
    return data


class _InputMap(mmap.mmap):
    """Read-only, so that dropping its pages loses nothing. A caller's own map may hold changes."""


def _mapped(file: BinaryIO) -> mmap.mmap | None:
    try:
        return _InputMap(file.fileno(), 0, access=mmap.ACCESS_READ) if file.tell() == 0 else None
    except (OSError, ValueError):  # a pipe, or an empty file
        return None


def release_pages(view: object) -> None:
    """If `view` is of a map that `read_bytes` made, give back the memory that reading it took.

    The view stays valid: its pages come back from the file when they are next used.
    """
    while view is not None and not isinstance(view, _InputMap):
        view = view.obj if isinstance(view, memoryview) else getattr(view, "base", None)
    if view is not None and hasattr(mmap, "MADV_DONTNEED"):
        with suppress(OSError):  # as for locked memory
            view.madvise(mmap.MADV_DONTNEED)


class BufferFile(io.RawIOBase):
    """A file to read a buffer from. Unlike BytesIO, it does not copy a memory map."""

    def __init__(self, data: Buffer) -> None:
        self._data = data
        self._position = 0

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        origins = {os.SEEK_SET: 0, os.SEEK_CUR: self._position, os.SEEK_END: len(self._data)}
        self._position = max(origins[whence] + offset, 0)
        return self._position

    def read(self, size: int = -1) -> bytes:
        stop = self._position + size if size >= 0 else None
        chunk = self._data[self._position : stop]
        self._position += len(chunk)
        return chunk


@contextmanager
def temporary_copy(data: Buffer, name: str) -> Iterator[str]:
    """The path of a temporary file with this data, for a library that reads only from paths."""
    import tempfile

    with ExitStack() as stack:
        try:
            folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="regcli-"))
            path = os.path.join(folder, name)
            with open(path, "wb") as file:
                file.write(data)
        except OSError as error:
            raise MachineError(
                f"a temporary copy cannot be written: {error.strerror}; set TMPDIR"
            ) from None
        yield path


def is_stream(path: PathLike) -> bool:
    """A pipe, a device or a descriptor such as /dev/stdout, which is written in place."""
    if os.path.abspath(path).startswith(DESCRIPTORS):
        return True
    return os.path.exists(path) and not (os.path.isfile(path) or os.path.isdir(path))


def input_files(path: PathLike) -> list[str]:
    """The files that an input's name stands for. A folder is a COLMAP model or a ROS 2 bag."""
    file = split_key(path)[0]
    if not os.path.isdir(file):
        return [file]
    names = (f"{part}.{form}" for part in _COLMAP_PARTS for form in ("bin", "txt"))
    return [file, *_bag_parts(file), *(os.path.join(file, name) for name in names)]


def check_outputs(outputs: Iterable[PathLike], inputs: Iterable[PathLike]) -> None:
    """Refuse, before any work, an output that cannot be written or would replace another file.

    An output may replace an earlier run's file, but not an input or another output.
    """
    input_statuses = [_status(file) for path in inputs for file in input_files(path)]
    taken = set()
    for path in outputs:
        if path == "-" or is_stream(path):
            continue
        real_path = os.path.realpath(path)
        status = _status(path)
        with about(path):
            if status and any(os.path.samestat(status, other) for other in input_statuses if other):
                raise InputError(
                    "this is also an input, and inputs are never overwritten; choose another name"
                )
            if real_path in taken:
                raise InputError("two outputs have this name; choose another for one of them")
            _check_writable(path, real_path, exists=status is not None)
        taken.add(real_path)


def _check_writable(path: PathLike, real_path: str, exists: bool) -> None:
    folder = os.path.dirname(real_path)
    if os.path.isdir(real_path) or os.fspath(path).endswith(os.sep):
        raise InputError("this is a folder; name a file in it")
    if not os.path.isdir(folder):
        raise InputError(f"the folder {folder} does not exist; create it first")
    read_only = exists and not os.access(real_path, os.W_OK)
    if read_only or not os.access(folder, os.W_OK | os.X_OK):
        raise InputError("cannot be written: permission denied, or a read-only disk")
    if hasattr(os, "statvfs"):
        disk = os.statvfs(folder)
        if disk.f_blocks and not disk.f_bfree:  # some virtual file systems report no blocks at all
            raise MachineError(f"{os.fspath(path)}: cannot be written: the disk is full")


def _status(path: PathLike) -> os.stat_result | None:
    try:
        return os.fstat(0) if path == "-" else os.stat(path)
    except OSError:
        return None


@contextmanager
def writing(path: PathLike) -> Iterator[BinaryIO]:
    """A file that replaces `path` only once the block has finished. `-` is standard output."""
    with writing_errors(path):
        if path == "-":
            yield sys.stdout.buffer
            sys.stdout.buffer.flush()
        elif is_stream(path):
            with open(path, "ab") as stream:
                yield stream
        else:
            with _atomic_file(os.path.realpath(path)) as file:
                yield file


@contextmanager
def writing_errors(path: PathLike) -> Iterator[None]:
    """Raise the system's errors as `InputError`, or as `MachineError` if the disk is at fault."""
    try:
        yield
    except BrokenPipeError:
        raise
    except OSError as error:
        kind = MachineError if error.errno in _MACHINE_FAULTS else InputError
        name = "standard output" if path == "-" else os.fspath(path)
        raise kind(f"{name}: cannot be written: {error.strerror or error}") from None


@contextmanager
def _atomic_file(path: str) -> Iterator[BinaryIO]:
    """A temporary file beside `path`, with its permissions, that is renamed to it at the end."""
    temporary = os.path.join(os.path.dirname(path), f".regcli-{os.urandom(6).hex()}.part")
    try:
        _unfinished.add(temporary)
        with open(temporary, "xb") as file:
            status = _status(path)
            if status:
                os.chmod(temporary, stat.S_IMODE(status.st_mode))
            yield file
            file.flush()
            os.fsync(file.fileno())
        os.replace(temporary, path)
    finally:
        with suppress(FileNotFoundError):
            os.unlink(temporary)
        _unfinished.discard(temporary)


@contextmanager
def writing_folder(folder: str) -> Iterator[str]:
    """A temporary folder beside `folder`, which takes its place once the block has finished."""
    import shutil

    target = os.path.realpath(folder)
    stem = os.path.join(os.path.dirname(target), f".regcli-{os.urandom(6).hex()}")
    temporary, earlier = f"{stem}.part", f"{stem}.old"
    with writing_errors(folder):
        try:
            os.makedirs(temporary)
            yield temporary
            for name in os.listdir(temporary):
                with open(os.path.join(temporary, name), "rb") as file:
                    os.fsync(file.fileno())
            if os.path.isdir(target):
                shutil.copymode(target, temporary)
                os.rename(target, earlier)
            os.rename(temporary, target)
        finally:
            if os.path.exists(earlier) and not os.path.exists(target):
                os.rename(earlier, target)
            shutil.rmtree(temporary, ignore_errors=True)
            shutil.rmtree(earlier, ignore_errors=True)


def remove_unfinished() -> None:
    """For a process that is about to end while other threads are writing."""
    for temporary in list(_unfinished):
        with suppress(OSError):
            os.unlink(temporary)
