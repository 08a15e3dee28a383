"""From a loop to machine code, through Numba. Imported only when the cache lacks a loop."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import llvmlite.binding as llvm
import numba
import numpy as np
from numba.extending import register_jitable

from regcli_kernels.runtime.cpu_code import ArrayKind, Code, Kind, target_machine

# Sums may be reordered for SIMD. NaN and Inf keep their meaning.
_OPTIONS = {"error_model": "numpy", "fastmath": {"reassoc", "contract", "nsz", "arcp"}}
_SCALAR_TYPES = {"b1": numba.int64, "i8": numba.int64, "f4": numba.float32, "f8": numba.float64}
_CTYPES_NAMES = {"float32": "c_float", "float64": "c_double", "int64": "c_int64"}


@contextmanager
def _jit_enabled() -> Iterator[None]:
    """A program may set NUMBA_DISABLE_JIT to debug itself, but our loops cannot run as Python."""
    disabled = numba.config.DISABLE_JIT
    numba.config.DISABLE_JIT = False
    try:
        yield
    finally:
        numba.config.DISABLE_JIT = disabled


@_jit_enabled()
def register(function: Callable[..., Any], inline: bool) -> None:
    """Let loops call `function`."""
    register_jitable(forceinline=inline, no_cfunc_wrapper=True, **_OPTIONS)(function)


@_jit_enabled()
def build(function: Callable[..., Any], kinds: Kind) -> Code:
    """A C function that takes `function`'s flattened arguments, and returns 0 if that raised."""
    parameter_types: list[Any] = []
    arguments = _unflatten(kinds, parameter_types)
    parameters = ", ".join(f"p{index}" for index in range(len(parameter_types)))
    scope = {
        "function": numba.njit(inline="always")(function),  # or LLVM would optimise it twice
        "carray": numba.carray,
        "strided": np.lib.stride_tricks.as_strided,
    }
    exec(f"def entry({parameters}):\n    function{arguments}\n    return 1", scope)
    entry = numba.cfunc(numba.int32(*parameter_types), **_OPTIONS)(scope["entry"])

    module = llvm.parse_assembly(entry.inspect_llvm())
    machine = target_machine()
    _remove_unreachable(module, entry.native_name, machine)
    imports = [
        symbol.name
        for symbol in (*module.functions, *module.global_variables)
        if symbol.is_declaration and not symbol.name.startswith("llvm.")
    ]
    ctypes_names = [_ctypes_name(numba_type) for numba_type in parameter_types]
    return Code(entry.native_name, ctypes_names, imports, machine.emit_object(module))


@functools.cache
@_jit_enabled()
def start_runtime() -> None:
    """Numba makes its runtime's symbols known to LLVM when it first compiles something."""
    numba.njit("void()")(lambda: None)


def _remove_unreachable(module: Any, entry: str, machine: Any) -> None:
    """What `entry` cannot reach includes Numba's code for reporting errors that cannot occur."""
    for symbol in (*module.functions, *module.global_variables):
        if not symbol.is_declaration and symbol.name != entry:
            symbol.linkage = "internal"
    builder = llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options())
    passes = llvm.create_new_module_pass_manager()
    if hasattr(passes, "add_ipsccp_pass"):
        passes.add_ipsccp_pass()
        passes.add_simplify_cfg_pass()
        passes.add_global_dead_code_eliminate_pass()
    else:  # llvmlite 0.44 has these only within a whole pipeline
        passes = builder.getModulePassManager()
    passes.run(module, builder)


def _unflatten(kind: Kind, parameter_types: list[Any]) -> str:
    """The reverse of `cpu_code.flatten`, as source text that builds a value from C parameters.

    The types of the parameters that it uses are appended to `parameter_types`.
    """

    def add_parameter(numba_type: Any) -> str:
        parameter_types.append(numba_type)
        return f"p{len(parameter_types) - 1}"

    if isinstance(kind, ArrayKind):
        address = add_parameter(numba.types.CPointer(numba.from_dtype(kind.dtype)))
        one_per_axis = ("i8",) * kind.dimensions
        shape = _unflatten(one_per_axis, parameter_types)
        array = f"carray({address}, {shape})"
        if kind.contiguous:
            return array
        strides = _unflatten(one_per_axis, parameter_types)
        return f"strided({array}, {shape}, {strides})"
    if isinstance(kind, tuple):
        items = "".join(_unflatten(item, parameter_types) + ", " for item in kind)
        return f"({items})"
    parameter = add_parameter(_SCALAR_TYPES[kind])
    return f"{parameter} != 0" if kind == "b1" else parameter


def _ctypes_name(numba_type: Any) -> str:
    if isinstance(numba_type, numba.types.CPointer):
        return "c_void_p"
    return _CTYPES_NAMES[numba_type.name]
