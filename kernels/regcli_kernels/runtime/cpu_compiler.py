"""From a loop to machine code, through Numba. Imported only when the cache lacks a loop."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import llvmlite.binding as llvm
import numba
import numpy as np
from numba.core import cgutils
from numba.extending import intrinsic, overload, register_jitable

from regcli_kernels.runtime import cpu_loop
from regcli_kernels.runtime.cpu_loop import ArrayKind, Code, Kind

# Sums may be reordered into vector lanes; NaN and Inf keep their meaning.
_OPTIONS = {"error_model": "numpy", "fastmath": {"reassoc", "contract", "nsz", "arcp"}}
_C_TYPES = {"float32": "c_float", "float64": "c_double", "int64": "c_int64"}


@contextmanager
def _jit_enabled() -> Iterator[None]:
    """NUMBA_DISABLE_JIT is set to debug a program's own functions; these loops cannot run as plain Python."""
    disabled, numba.config.DISABLE_JIT = numba.config.DISABLE_JIT, False
    try:
        yield
    finally:
        numba.config.DISABLE_JIT = disabled


@_jit_enabled()
def build(function: Callable[..., Any], kinds: Kind) -> Code:
    """A C function of `compiled._flatten`'s words, which calls `function` and returns 1 if that did not raise."""
    while cpu_loop.unregistered:
        _register(*cpu_loop.unregistered.pop())
    words: list[Any] = []
    call = f"function{_rebuilt(kinds, words)}"
    inlined = numba.njit(inline="always")(function)  # or LLVM would optimise it twice
    scope = {
        "function": inlined,
        "carray": numba.carray,
        "strided": np.lib.stride_tricks.as_strided,
    }
    exec(
        f"def entry({', '.join(f'w{k}' for k in range(len(words)))}):\n    {call}\n    return 1",
        scope,
    )
    entry = numba.cfunc(numba.int32(*words), **_OPTIONS)(scope["entry"])

    module, machine = llvm.parse_assembly(entry.inspect_llvm()), cpu_loop.target_machine()
    _prune(module, entry.native_name, machine)
    symbols = (*module.functions, *module.global_variables)
    imports = [
        symbol.name
        for symbol in symbols
        if symbol.is_declaration and not symbol.name.startswith("llvm.")
    ]
    parameters = [
        "c_void_p" if isinstance(w, numba.types.CPointer) else _C_TYPES[w.name] for w in words
    ]
    return Code(entry.native_name, parameters, imports, machine.emit_object(module))


def _register(function: Callable[..., Any], role: str) -> None:
    if role != "instruction":
        register_jitable(forceinline=role == "helper", no_cfunc_wrapper=True, **_OPTIONS)(function)
        return

    def emit(_: Any, builder: Any, __: Any, values: Any) -> Any:
        return function(builder, *cgutils.unpack_tuple(builder, values[0]))

    emitted = intrinsic(
        lambda _, words: (numba.int64(numba.types.UniTuple(numba.int64, len(words))), emit)
    )
    overload(function, jit_options={"forceinline": True})(
        lambda *words: lambda *words: emitted(words)
    )


@functools.cache
@_jit_enabled()
def start_runtime() -> None:
    """Numba makes its runtime's symbols known to LLVM when it first compiles something."""
    numba.njit("void()")(lambda: None)


def _prune(module: Any, entry: str, machine: Any) -> None:
    """Remove what `entry` cannot reach, and with it Numba's code for reporting errors that cannot occur."""
    for symbol in (*module.functions, *module.global_variables):
        if not symbol.is_declaration and symbol.name != entry:
            symbol.linkage = "internal"
    builder = llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options())
    if hasattr(passes := llvm.create_new_module_pass_manager(), "add_ipsccp_pass"):
        passes.add_ipsccp_pass()
        passes.add_simplify_cfg_pass()
        passes.add_global_dead_code_eliminate_pass()
    else:  # llvmlite 0.44 has these only within a whole pipeline
        passes = builder.getModulePassManager()
    passes.run(module, builder)


def _rebuilt(kind: Kind, words: list[Any]) -> str:
    """Source text that makes a value of this kind from the next words, whose types are added to `words`."""

    def word(numba_type: Any) -> str:
        words.append(numba_type)
        return f"w{len(words) - 1}"

    if isinstance(kind, ArrayKind):
        address, sizes = (
            word(numba.types.CPointer(numba.from_dtype(kind.dtype))),
            ("i8",) * kind.dimensions,
        )
        shape = _rebuilt(sizes, words)
        array = f"carray({address}, {shape})"
        return array if kind.contiguous else f"strided({array}, {shape}, {_rebuilt(sizes, words)})"
    if isinstance(kind, tuple):
        return f"({''.join(_rebuilt(part, words) + ', ' for part in kind)})"
    if kind == "b1":
        return f"{word(numba.int64)} != 0"
    return word(numba.float32 if kind == "f4" else numba.float64 if kind == "f8" else numba.int64)
