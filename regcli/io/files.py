"""Getting bytes in and out: memory maps for reading, and writes that leave a whole file or none."""

from __future__ import annotations

import errno
import mmap
import os
import stat
import sys
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import BinaryIO

from regcli.core.errors import InputError, MachineError

PathLike = str | os.PathLike[str]
Buffer = bytes | mmap.mmap

DESCRIPTORS = ("/dev/std", "/dev/fd/", "/proc/self/fd/")  # how the names of open streams start
_MACHINE_FAULTS = (errno.ENOSPC, errno.EDQUOT, errno.EIO, errno.EFBIG)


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
    """`scene.npz:points` names one array of an archive."""
    text = os.fspath(path)
    file, colon, key = text.rpartition(":")
    return (
        (file, key)
        if colon and not os.path.exists(text) and (file == "-" or os.path.isfile(file))
        else (text, None)
    )


def suffix(path: PathLike) -> str:
    return os.path.splitext(path)[1].lower()


@contextmanager
def reading_errors() -> Iterator[None]:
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


def _mapped(file: BinaryIO) -> mmap.mmap | None:
    try:
        return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) if file.tell() == 0 else None
    except (OSError, ValueError):  # a pipe, or an empty file
        return None


@contextmanager
def temporary_copy(data: Buffer, name: str) -> Iterator[str]:
    """A path, for a library that reads nothing else."""
    import tempfile

    with ExitStack() as stack:
        try:
            path = os.path.join(
                stack.enter_context(tempfile.TemporaryDirectory(prefix="regcli-")), name
            )
            with open(path, "wb") as file:
                file.write(data)
        except OSError as error:
            raise MachineError(
                f"a temporary copy cannot be written: {error.strerror}; set TMPDIR"
            ) from None
        yield path


def _is_stream(path: PathLike) -> bool:
    """A pipe, a device or a descriptor such as /dev/stdout, which is written in place."""
    if os.path.abspath(path).startswith(DESCRIPTORS):
        return True
    return os.path.exists(path) and not (os.path.isfile(path) or os.path.isdir(path))


def check_outputs(outputs: Iterable[PathLike], inputs: Iterable[PathLike]) -> None:
    """Refuse, before any work, an output that cannot be written or that would replace an input or another output."""
    read = [status for path in inputs if (status := _status(split_key(path)[0]))]
    taken = set()
    for path in outputs:
        if path == "-" or _is_stream(path):
            continue
        real = os.path.realpath(path)
        with about(path):
            if (status := _status(path)) and any(os.path.samestat(status, other) for other in read):
                raise InputError(
                    "this is also an input, and inputs are never overwritten; choose another name"
                )
            if real in taken:
                raise InputError("two outputs have this name; choose another for one of them")
            if os.path.isdir(real) or os.fspath(path).endswith(os.sep):
                raise InputError("this is a folder; name a file in it")
            if not os.path.isdir(folder := os.path.dirname(real)):
                raise InputError(f"the folder {folder} does not exist; create it first")
            if not os.access(folder, os.W_OK | os.X_OK) or (
                status and not os.access(real, os.W_OK)
            ):
                raise InputError("cannot be written: permission denied, or a read-only disk")
            if (
                hasattr(os, "statvfs")
                and (disk := os.statvfs(folder)).f_blocks
                and not disk.f_bfree
            ):
                raise MachineError(f"{os.fspath(path)}: cannot be written: the disk is full")
        taken.add(real)


def _status(path: PathLike) -> os.stat_result | None:
    try:
        return os.fstat(0) if path == "-" else os.stat(path)
    except OSError:
        return None


@contextmanager
def writing(path: PathLike) -> Iterator[BinaryIO]:
    """A file that takes `path`'s place only once the block has finished. `-` is standard output."""
    try:
        if path == "-":
            yield sys.stdout.buffer
            sys.stdout.buffer.flush()
        elif _is_stream(path):
            with open(path, "ab") as stream:
                yield stream
        else:
            with _draft(os.path.realpath(path)) as file:
                yield file
    except BrokenPipeError:
        raise
    except OSError as error:
        kind = MachineError if error.errno in _MACHINE_FAULTS else InputError
        name = "standard output" if path == "-" else os.fspath(path)
        raise kind(f"{name}: cannot be written: {error.strerror or error}") from None


@contextmanager
def _draft(path: str) -> Iterator[BinaryIO]:
    draft = os.path.join(os.path.dirname(path), f".regcli-{os.urandom(6).hex()}.part")
    try:
        with open(draft, "xb") as file:
            if status := _status(path):
                os.chmod(draft, stat.S_IMODE(status.st_mode))
            yield file
            file.flush()
            os.fsync(file.fileno())
        os.replace(draft, path)
    finally:
        with suppress(FileNotFoundError):
            os.unlink(draft)
