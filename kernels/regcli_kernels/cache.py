"""Compiled kernels on disk, so that a later process needs no compiler.

An entry is keyed on the kernel sources, the Triton version, the GPU's architecture and the variant. It carries a
checksum and is renamed into place, so a damaged entry or two racing writers cost only a compilation.
"""

from __future__ import annotations

import functools
import hashlib
import importlib.util
import json
import os
import re
from pathlib import Path
from typing import NamedTuple

from regcli_kernels.device import Variant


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
        tempfile.TemporaryFile(dir=folder()).close()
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
def _sources_digest() -> str:
    here = Path(__file__).parent
    files = [here / "compiler.py", here / "layout.py", *sorted((here / "jit").glob("*.py"))]
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()


def _path(variant: Variant, capability: int) -> Path:
    key = hashlib.sha256(repr((_sources_digest(), triton_version(), capability, variant)).encode()).hexdigest()
    return folder() / f"{variant.name}-{key[:24]}.kernel"


def load(variant: Variant, capability: int) -> Binary | None:
    try:
        checksum, _, entry = _path(variant, capability).read_bytes().partition(b"\n")
    except OSError:
        return None
    if hashlib.sha256(entry).hexdigest().encode() != checksum:
        return None
    header, _, cubin = entry.partition(b"\n")
    symbol, threads, shared_bytes = json.loads(header)
    return Binary(symbol, threads, shared_bytes, cubin)


def store(variant: Variant, capability: int, binary: Binary) -> None:
    """Keep `binary` if the disk allows it."""
    entry = json.dumps(binary[:3]).encode() + b"\n" + binary.cubin
    path = _path(variant, capability)
    draft = path.with_suffix(f".{os.urandom(6).hex()}.part")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        draft.write_bytes(hashlib.sha256(entry).hexdigest().encode() + b"\n" + entry)
        draft.replace(path)
    except OSError:
        pass
    finally:
        if os.path.exists(draft):
            draft.unlink()
