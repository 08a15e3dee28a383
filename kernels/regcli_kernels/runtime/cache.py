"""Compiled kernels on disk, for the GPU and the CPU, so that a later process needs no compiler.

An entry is keyed on the kernel sources, the compiler's version, the hardware and the variant. It carries a checksum
and is renamed into place, so a damaged entry or two racing writers cost only a compilation.
"""

from __future__ import annotations

import contextlib
import functools
import hashlib
import importlib.util
import json
import os
import re
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:
    from regcli_kernels.runtime.device import Variant


class Binary(NamedTuple):
    symbol: str
    threads: int
    shared_bytes: int
    cubin: bytes


def folder() -> Path:
    if chosen := os.environ.get("REGCLI_CACHE"):
        return Path(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")) / "regcli"


def why_unwritable() -> str | None:
    import tempfile

    try:
        folder().mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryFile(dir=folder(), buffering=0) as probe:
            probe.write(bytes(4096))  # a full disk still has room for an empty file
    except OSError as error:
        return f"the kernel cache {folder()} cannot be written ({error.strerror}); set REGCLI_CACHE to another folder"
    return None


@functools.cache
def triton_version() -> str | None:
    """Read from the installed package's text: importing it takes longer than most jobs."""
    spec = importlib.util.find_spec("triton")
    if spec is None or spec.origin is None:
        return None
    found = re.search(r"__version__\s*=\s*['\"]([^'\"]+)", Path(spec.origin).read_text("utf-8"))
    return found[1] if found else "unknown"


@functools.cache
def digest(*patterns: str) -> str:
    """Of this package's files that match."""
    files = [
        file for pattern in patterns for file in sorted(Path(__file__).parent.parent.glob(pattern))
    ]
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()


def load(variant: Variant, capability: int) -> Binary | None:
    if not (entry := read(variant.name, _gpu_key(variant, capability))):
        return None
    (symbol, threads, shared_bytes), cubin = entry
    return Binary(symbol, threads, shared_bytes, cubin)


def store(variant: Variant, capability: int, binary: Binary) -> None:
    write(variant.name, _gpu_key(variant, capability), binary[:3], binary.cubin)


def read(name: str, key: object) -> tuple[Any, bytes] | None:
    """The header and the code that `write` was given, if they are there and whole."""
    path = _path(name, key)
    try:
        checksum, _, entry = path.read_bytes().partition(b"\n")
    except OSError:
        return None
    if checksum != _checksum(path, entry):
        return None
    header, _, code = entry.partition(b"\n")
    return json.loads(header), code


def write(name: str, key: object, header: object, code: bytes) -> None:
    """Keep them if the disk allows it."""
    entry, path = json.dumps(header).encode() + b"\n" + code, _path(name, key)
    draft = path.with_suffix(f".{os.urandom(6).hex()}.part")
    try:
        with contextlib.suppress(OSError):
            path.parent.mkdir(parents=True, exist_ok=True)
            draft.write_bytes(_checksum(path, entry) + b"\n" + entry)
            draft.replace(path)
    finally:
        with contextlib.suppress(OSError):
            draft.unlink()


def _gpu_key(variant: Variant, capability: int) -> object:
    return (
        digest("runtime/gpu_compiler.py", "layout.py", "gpu/*.py"),
        triton_version(),
        capability,
        variant,
    )


def _path(name: str, key: object) -> Path:
    return folder() / f"{name}-{hashlib.sha256(repr(key).encode()).hexdigest()[:24]}.kernel"


def _checksum(path: Path, entry: bytes) -> bytes:
    """It covers the name, so that one entry's content cannot pass for another's."""
    return hashlib.sha256(path.name.encode() + entry).hexdigest().encode()
