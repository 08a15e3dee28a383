"""This machine's hardware and software, in words."""

from __future__ import annotations

import importlib.metadata
import platform
import re
from ctypes import c_int
from pathlib import Path

import regcli
from regcli.backends.threads import thread_count
from regcli_kernels.runtime import driver
from regcli_kernels.runtime.card import card


def versions(*more: str) -> dict[str, str | None]:
    def installed(package: str) -> str | None:
        try:
            return importlib.metadata.version(package)
        except importlib.metadata.PackageNotFoundError:
            return None

    packages = ("numpy", "numba", "triton", "torch", "open3d", *more)
    return {"regcli": regcli.__version__, "python": platform.python_version()} | {
        p: installed(p) for p in packages
    }


def cpu() -> str:
    listing = Path("/proc/cpuinfo")
    found = re.search(r"model name\s*: (.*)", listing.read_text()) if listing.exists() else None
    return f"{found[1] if found else platform.processor() or platform.machine()}, {thread_count()} threads"


def gpu(ordinal: int) -> str:
    chosen, version = card(ordinal), driver.get(c_int, "cuDriverGetVersion")
    free, total = chosen.memory()
    return (
        f"{chosen.name}, sm_{chosen.capability}, {free / 2**30:.1f} of {total / 2**30:.1f} GiB free, "
        f"CUDA driver {version // 1000}.{version % 1000 // 10}"
    )
