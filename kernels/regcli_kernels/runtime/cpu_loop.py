"""Loops that are compiled once and then run without Numba, whose import outlasts most jobs.

A loop takes arrays, numbers and tuples of them, and writes its results into arrays. It allocates
nothing and raises nothing, so its machine code stands alone: it is kept in the cache, loaded by
LLVM and called through ctypes.
"""

from __future__ import annotations

import ctypes
import functools
import os
import threading
from collections.abc import Callable
from typing import Any, TypeVar, cast

from regcli_kernels.runtime import cache, compiling, toolchain
from regcli_kernels.runtime.cpu_code import Code, Kind, flatten, host, target_machine

F = TypeVar("F", bound=Callable[..., Any])

# Both are read on import. Otherwise an upgrade under a running process would store old code under
# the new key.
_SOURCES = ("*.py", "cpu/*.py", "runtime/cpu_*.py")
_DIGEST = cache.digest(*_SOURCES)
_NUMBA_VERSION = toolchain.numba_version()
_NUMBA_SETTINGS = ("NUMBA_OPT", "NUMBA_BOUNDSCHECK", "NUMBA_CPU_NAME")  # these change the code

# Functions that loops may call, each with whether to inline it. Numba is told when it compiles.
_unregistered: list[tuple[Callable[..., Any], bool]] = []
_load_lock = threading.Lock()


def helper(function: F) -> F:
    """A function that is inlined into the loops that call it."""
    _unregistered.append((function, True))
    return function


def routine(function: F) -> F:
    """A helper that is not inlined, because it has a long loop of its own."""
    _unregistered.append((function, False))
    return function


def loop(function: F) -> F:
    """Compiled on first use with each kind of arguments. A call releases the GIL."""
    module = function.__module__.rpartition(".")[2]
    name = f"{module}.{function.__name__.strip('_')}"
    loaded: dict[Kind, Callable[..., int]] = {}

    @functools.wraps(function)
    def call(*arguments: Any) -> None:
        c_arguments: list[Any] = []
        kinds = flatten(arguments, c_arguments)
        if kinds not in loaded:
            with _load_lock:
                if kinds not in loaded:
                    loaded[kinds] = _load(_code(name, function, kinds))
        if not loaded[kinds](*c_arguments):
            raise RuntimeError(f"the loop {name} failed")

    return cast(F, call)


def _code(name: str, function: Callable[..., Any], kinds: Kind) -> Code:
    """From the cache, or else newly compiled."""
    import llvmlite

    settings = [os.environ.get(setting) for setting in _NUMBA_SETTINGS]
    key = (_DIGEST, _NUMBA_VERSION, llvmlite.__version__, host(), settings, kinds)
    entry = cache.read(name, key)
    if entry:
        (symbol, parameters, imports), machine_code = entry
        return Code(symbol, parameters, imports, machine_code)

    compiling.announce(name)
    from regcli_kernels.runtime import cpu_compiler

    while _unregistered:
        cpu_compiler.register(*_unregistered.pop())
    code = cpu_compiler.build(function, kinds)
    cache.write(name, key, (code.symbol, code.parameters, code.imports), code.machine_code)
    return code


def _load(code: Code) -> Callable[..., int]:
    import llvmlite.binding as llvm

    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), target_machine())
    if not all(map(llvm.address_of_symbol, code.imports)):
        from regcli_kernels.runtime import cpu_compiler

        cpu_compiler.start_runtime()
    engine.add_object_file(llvm.ObjectFileRef.from_data(code.machine_code))
    engine.finalize_object()
    address = engine.get_function_address(code.symbol)
    engine.detach()  # the code is never freed: other threads may be in it while Python exits
    parameter_types = [getattr(ctypes, name) for name in code.parameters]
    return ctypes.CFUNCTYPE(ctypes.c_int32, *parameter_types)(address)
