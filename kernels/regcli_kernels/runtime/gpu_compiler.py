"""Triton source to machine code. It needs neither a GPU nor a C compiler."""

from __future__ import annotations

import importlib
import tempfile
import threading
from typing import Any

from regcli_kernels.runtime.cache import Binary
from regcli_kernels.runtime.device import Variant
from regcli_kernels.runtime.driver import GpuError

_one_at_a_time = threading.Lock()  # Triton's settings are global


def source_of(name: str) -> Any:
    """The `triton.jit` function behind a name such as "moments.accumulate"."""
    file, operation = name.split(".")
    return getattr(importlib.import_module(f"regcli_kernels.gpu.{file}"), f"{operation}_kernel")


def build(variant: Variant, capability: int) -> Binary:
    try:
        import triton
        from triton.backends.compiler import GPUTarget
        from triton.compiler import ASTSource
    except ImportError as error:
        raise GpuError(
            f"Triton, the kernel compiler, cannot be imported ({error}); it exists for Linux only"
        ) from None

    function, constants = source_of(variant.name), dict(variant.constants)
    types = iter(variant.types)
    signature = {
        name: "constexpr" if name in constants else next(types) for name in function.arg_names
    }
    try:
        with _one_at_a_time, tempfile.TemporaryDirectory() as scratch, triton.knobs.cache.scope():
            triton.knobs.cache.dir = (
                scratch  # Triton's own cache may be read-only, and ours holds the result
            )
            kernel = triton.compile(
                ASTSource(function, signature, constants),
                target=GPUTarget("cuda", capability, 32),
                options={"num_warps": variant.warps, "enable_fp_fusion": True},
            )
    except Exception as error:
        root: BaseException = error
        while root.__cause__:
            root = root.__cause__
        cause = (str(root).strip().splitlines() or [type(root).__name__])[-1]
        raise GpuError(
            f"Triton cannot compile {variant.name} for sm_{capability}: {cause}"
        ) from error
    facts = kernel.metadata
    if getattr(facts, "global_scratch_size", 0) or getattr(facts, "profile_scratch_size", 0):
        raise GpuError(
            f"{variant.name} was compiled to need scratch memory; turn Triton's instrumentation off"
        )
    return Binary(facts.name, 32 * facts.num_warps, facts.shared, kernel.asm["cubin"])
