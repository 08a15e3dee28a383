"""This machine's hardware and software, in words."""

from __future__ import annotations

import importlib.metadata
import platform
import re
from pathlib import Path

import regcli
from regcli.backends.threads import thread_count
from regcli_kernels.runtime import driver, toolchain
from regcli_kernels.runtime.card import card


def versions(*more: str) -> dict[str, str | None]:
    """Of regcli, Python, the main packages and `more`; None for one that is not installed."""
    by_name: dict[str, str | None] = {
        "regcli": regcli.__version__,
        "python": platform.python_version(),
    }
    for package in ("numpy", "numba", "triton", "torch", "open3d", *more):
        try:
            by_name[package] = importlib.metadata.version(package)
        except importlib.metadata.PackageNotFoundError:
            by_name[package] = None
    return by_name


def cpu() -> str:
    cpuinfo = Path("/proc/cpuinfo")
    match = re.search(r"model name\s*: (.*)", cpuinfo.read_text()) if cpuinfo.exists() else None
    model = match[1] if match else platform.processor() or platform.machine()
    return f"{model}, {thread_count()} threads"


def gpu(ordinal: int) -> str:
    chosen = card(ordinal)
    free, total = chosen.memory()
    memory = f"{free / 2**30:.1f} of {total / 2**30:.1f} GiB free"
    cuda = toolchain.cuda_name(driver.version())
    return f"{chosen.name}, sm_{chosen.capability}, {memory}, CUDA driver {cuda}"
