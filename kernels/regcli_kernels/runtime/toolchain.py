"""Which compilers are installed, and whether they suit the launcher and the driver.

Everything here is read from files, because importing Triton or Numba takes longer than most jobs.
"""

from __future__ import annotations

import functools
import importlib.util
import os
import re
from pathlib import Path

OLDEST_TRITON = (3, 4)  # a test holds this to the floor in pyproject.toml

# Triton's environment variables for ptxas, NVIDIA's assembler: the path of another one, or options.
_PTXAS_SETTINGS = (
    "TRITON_PTXAS_PATH",
    "TRITON_PTXAS_BLACKWELL_PATH",
    "PTXAS_OPTIONS",
    "DISABLE_PTXAS_OPT",
)
_OLDEST_DRIVERS = {12: 525, 13: 580}  # by CUDA's major version


@functools.cache
def triton_version() -> str | None:
    return _read_version("triton", "__init__.py", r"""__version__\s*=\s*['"]([^'"]+)""")


@functools.cache
def numba_version() -> str | None:
    return _read_version("numba", "_version.py", r'"version": "([^"]+)')


def why_triton_is_too_old() -> str | None:
    release = _triton_release()
    if release is None or release >= OLDEST_TRITON:
        return None
    major, minor = OLDEST_TRITON
    return (
        f"Triton {triton_version()} is too old for the kernels; "
        f"install Triton {major}.{minor} or later, which comes with torch 2.8 or later"
    )


def assembler_key() -> tuple[object, ...]:
    """Changes when Triton would run another ptxas, or run it with other options."""
    key: list[object] = [_bundled_assembler_sizes()]
    for name in _PTXAS_SETTINGS:
        value = os.environ.get(name)
        key.append(value)
        if value and os.path.isfile(value):  # a toolkit can be upgraded in place
            status = os.stat(value)
            key.append((status.st_size, status.st_mtime_ns))
    return tuple(key)


def why_driver_is_too_old(cubin: bytes, capability: int, driver_version: int) -> str | None:
    """A driver loads only what an assembler of its own major CUDA version, or an older one, built.

    `driver_version` is the CUDA version that the driver supports, as 12040 for 12.4.
    """
    # From CUDA 13 on, ptxas records its version in every cubin.
    match = re.search(rb"Cuda compilation tools, release (\d+)\.(\d+)", cubin)
    driver_major = driver_version // 1000
    if match is None or int(match[1]) <= driver_major:
        return None
    major, minor = int(match[1]), int(match[2])
    if major in _OLDEST_DRIVERS:
        needed = f"NVIDIA driver {_OLDEST_DRIVERS[major]} or later"
    else:
        needed = f"an NVIDIA driver for CUDA {major}"
    return (
        f"Triton {triton_version()} builds sm_{capability} kernels with CUDA {major}.{minor}, "
        f"which needs {needed}, and this driver is for CUDA {cuda_name(driver_version)}; "
        f"update the driver, or {_how_to_change_assembler(capability, driver_major)}"
    )


def cuda_name(version: int) -> str:
    """12040 is "12.4"."""
    return f"{version // 1000}.{version % 1000 // 10}"


def _how_to_change_assembler(capability: int, cuda_major: int) -> str:
    """Some Tritons ship two: `ptxas`, of CUDA 12, and `ptxas-blackwell` for recent GPUs."""
    bundled = _bundled_assemblers()
    first_recent_gpu = 90 if (_triton_release() or OLDEST_TRITON) >= (3, 9) else 100
    if "ptxas-blackwell" in bundled and capability >= first_recent_gpu:
        advice = f"set TRITON_PTXAS_BLACKWELL_PATH to a ptxas of CUDA {cuda_major}"
        if cuda_major == 12 and "ptxas" in bundled:
            advice += f", such as {bundled['ptxas']}"
        return advice
    if os.environ.get("TRITON_PTXAS_PATH"):
        return "unset TRITON_PTXAS_PATH"
    return f"set TRITON_PTXAS_PATH to a ptxas of CUDA {cuda_major}"


def _bundled_assemblers() -> dict[str, Path]:
    folder = _package_folder("triton")
    if folder is None:
        return {}
    files = sorted((folder / "backends" / "nvidia" / "bin").glob("ptxas*"))
    return {file.name: file for file in files if file.is_file()}


@functools.cache
def _bundled_assembler_sizes() -> tuple[int, ...]:
    """Without their dates, so that two installations of one Triton share their entries."""
    return tuple(file.stat().st_size for file in _bundled_assemblers().values())


def _triton_release() -> tuple[int, int] | None:
    match = re.match(r"(\d+)\.(\d+)", triton_version() or "")
    return (int(match[1]), int(match[2])) if match else None


def _package_folder(package: str) -> Path | None:
    spec = importlib.util.find_spec(package)
    if spec is None or spec.origin is None:
        return None
    return Path(spec.origin).parent


def _read_version(package: str, file: str, pattern: str) -> str | None:
    """None if the package is not installed. Importing importlib.metadata would slow every start."""
    folder = _package_folder(package)
    if folder is None:
        return None
    try:
        match = re.search(pattern, (folder / file).read_text("utf-8"))
    except OSError:
        return "unknown"
    return match[1] if match else "unknown"
