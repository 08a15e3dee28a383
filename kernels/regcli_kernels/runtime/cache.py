"""Compiled kernels on disk, for the GPU and the CPU, so that a later process needs no compiler.

An entry is keyed on the kernel sources, the compilers, the hardware and the variant. It carries a
checksum and is renamed into place, so a damaged entry or two racing writers cost only a
compilation. The file holds a line with the checksum, a line of JSON, and then the machine code.
"""

from __future__ import annotations

import contextlib
import functools
import hashlib
import json
import os
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from regcli_kernels.runtime.toolchain import assembler_key, triton_version

if TYPE_CHECKING:
    from regcli_kernels.runtime.device import Variant


class Binary(NamedTuple):
    """A compiled GPU kernel, and what a launch must give each of its blocks."""

    symbol: str
    threads: int
    shared_bytes: int
    cubin: bytes


def folder() -> Path:
    chosen = os.environ.get("REGCLI_CACHE")
    if chosen:
        return Path(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")) / "regcli"


def why_unwritable() -> str | None:
    import tempfile

    try:
        folder().mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryFile(dir=folder(), buffering=0) as probe:
            probe.write(bytes(4096))  # a full disk still has room for an empty file
    except OSError as error:
        return (
            f"the kernel cache {folder()} cannot be written ({error.strerror}); "
            "set REGCLI_CACHE to another folder"
        )
    return None


@functools.cache
def digest(*patterns: str) -> str:
    """A hash of the files in `regcli_kernels` that match the glob patterns."""
    package = Path(__file__).parent.parent
    sources = hashlib.sha256()
    for pattern in patterns:
        for file in sorted(package.glob(pattern)):
            sources.update(file.read_bytes())
    return sources.hexdigest()


def load(variant: Variant, capability: int) -> Binary | None:
    entry = read(variant.name, _gpu_key(variant, capability))
    if entry is None:
        return None
    (symbol, threads, shared_bytes), cubin = entry
    return Binary(symbol, threads, shared_bytes, cubin)


def store(variant: Variant, capability: int, binary: Binary) -> None:
    header = (binary.symbol, binary.threads, binary.shared_bytes)
    write(variant.name, _gpu_key(variant, capability), header, binary.cubin)


def read(name: str, key: object) -> tuple[Any, bytes] | None:
    """The header and the code that `write` was given, or None if they are missing or damaged."""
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
    """Store an entry. A disk that refuses it is no error: `why_unwritable` explains that."""
    path = _path(name, key)
    entry = json.dumps(header).encode() + b"\n" + code
    temporary = path.with_suffix(f".{os.urandom(6).hex()}.part")
    try:
        with contextlib.suppress(OSError):
            path.parent.mkdir(parents=True, exist_ok=True)
            temporary.write_bytes(_checksum(path, entry) + b"\n" + entry)
            temporary.replace(path)
    finally:
        with contextlib.suppress(OSError):
            temporary.unlink()


def _gpu_key(variant: Variant, capability: int) -> object:
    sources = digest("runtime/gpu_compiler.py", "*.py", "gpu/*.py")
    return sources, triton_version(), assembler_key(), capability, variant


def _path(name: str, key: object) -> Path:
    key_hash = hashlib.sha256(repr(key).encode()).hexdigest()[:24]
    return folder() / f"{name}-{key_hash}.kernel"


def _checksum(path: Path, entry: bytes) -> bytes:
    """It covers the file's name too, so that one entry's content cannot pass for another's."""
    return hashlib.sha256(path.name.encode() + entry).hexdigest().encode()
