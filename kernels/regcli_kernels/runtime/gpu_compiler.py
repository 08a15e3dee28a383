"""Triton source to machine code. It needs neither a GPU nor a C compiler."""

from __future__ import annotations

import importlib
import re
import tempfile
import threading
from typing import Any

from regcli_kernels.runtime.cache import Binary
from regcli_kernels.runtime.device import Variant
from regcli_kernels.runtime.driver import GpuError
from regcli_kernels.runtime.launch import SPARE_ARGUMENTS
from regcli_kernels.runtime.toolchain import triton_version

_WARP_THREADS = 32
_compile_lock = threading.Lock()  # Triton's settings are global


def source_of(name: str) -> Any:
    """The `triton.jit` function behind a name such as "moments.accumulate"."""
    file, operation = name.split(".")
    return getattr(importlib.import_module(f"regcli_kernels.gpu.{file}"), f"{operation}_kernel")


def build(variant: Variant, capability: int) -> Binary:
    """Every way in which the installed Triton can fail us is a `GpuError`."""
    try:
        importlib.import_module("triton")
    except Exception as error:
        raise GpuError(
            f"Triton, the kernel compiler, cannot be imported ({error}); it exists for Linux only"
        ) from None
    try:
        kernel = _compile(variant, capability)
        metadata = kernel.metadata
        threads = _WARP_THREADS * metadata.num_warps
        binary = Binary(metadata.name, threads, metadata.shared, kernel.asm["cubin"])
        parameters = _count_parameters(kernel.asm["ptx"])
    except Exception as error:
        raise GpuError(
            f"Triton cannot compile {variant.name} for sm_{capability}: {_root_cause(error)}"
        ) from error
    if getattr(metadata, "global_scratch_size", 0) or getattr(metadata, "profile_scratch_size", 0):
        raise GpuError(
            f"{variant.name} was compiled to need scratch memory; turn Triton's instrumentation off"
        )
    if not 0 <= parameters - len(variant.types) <= SPARE_ARGUMENTS:
        raise GpuError(
            f"Triton {triton_version()} gives {variant.name} {parameters} arguments in place of "
            f"{len(variant.types)}, which regcli cannot launch; install an earlier Triton"
        )
    return binary


def _compile(variant: Variant, capability: int) -> Any:
    import triton
    from triton.backends.compiler import GPUTarget
    from triton.compiler import ASTSource

    function = source_of(variant.name)
    constants = dict(variant.constants)
    types = iter(variant.types)
    signature = {
        name: "constexpr" if name in constants else next(types) for name in function.arg_names
    }
    with _compile_lock, tempfile.TemporaryDirectory() as folder, triton.knobs.cache.scope():
        # Triton's own cache may be read-only, and ours holds the result.
        triton.knobs.cache.dir = folder
        return triton.compile(
            ASTSource(function, signature, constants),
            target=GPUTarget("cuda", capability, _WARP_THREADS),
            options={"num_warps": variant.warps, "enable_fp_fusion": True},
        )


def _count_parameters(ptx: str) -> int:
    """Of the kernel as the driver sees it, with those that Triton has added."""
    (parameters,) = re.findall(r"\.entry\s+[\w$]+\s*\(([^)]*)\)", ptx)
    return parameters.count(".param ")


def _root_cause(error: BaseException) -> str:
    """The last line of the innermost error: the others quote the kernel's source."""
    while error.__cause__:
        error = error.__cause__
    lines = str(error).strip().splitlines()
    return lines[-1] if lines else type(error).__name__
