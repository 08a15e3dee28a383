"""Loops that are compiled once, and then run without Numba, whose start takes longer than most jobs.

A loop takes arrays, numbers and tuples of them, and writes its results into arrays. It allocates nothing and raises
nothing, so its machine code stands alone: it is kept in the cache, loaded by LLVM and called through ctypes.
"""

from __future__ import annotations

import ctypes
import functools
import os
import threading
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar, cast

import numpy as np

from regcli_kernels.runtime import cache, compiling

F = TypeVar("F", bound=Callable[..., Any])

Kind = Any  # of an argument: a code from `_NUMBERS`, an `ArrayKind`, or a tuple of kinds
_NUMBERS: dict[type, str] = {int: "i8", float: "f8", bool: "b1", np.float32: "f4"}
_SOURCES = "layout.py", "cpu/*.py", "runtime/cpu_*.py", "runtime/upload.py"
_DIGEST = cache.digest(
    *_SOURCES
)  # now, or an upgrade under a running process would file old code as new
_SETTINGS = ("NUMBA_OPT", "NUMBA_BOUNDSCHECK", "NUMBA_CPU_NAME")  # that change the code

unregistered: list[
    tuple[Callable[..., Any], str]
] = []  # what Numba has yet to hear of, and its decorator's name
_loading = threading.Lock()


class ArrayKind(NamedTuple):
    dtype: np.dtype[Any]
    dimensions: int
    contiguous: bool


class Code(NamedTuple):
    symbol: str
    parameters: list[str]  # names of types in ctypes
    imports: list[
        str
    ]  # from the C library; and from Numba's runtime, if the loop can raise after all
    machine_code: bytes


def helper(function: F) -> F:
    """Compiled into the loops that call it."""
    unregistered.append((function, "helper"))
    return function


def routine(function: F) -> F:
    """A helper with a long loop of its own, which would gain nothing from a copy at each call."""
    unregistered.append((function, "routine"))
    return function


def instruction(emit: Callable[..., Any]) -> Callable[..., int]:
    """What Numba has no word for. A loop calls it with integers; `emit` gets LLVM's builder before them."""
    unregistered.append((emit, "instruction"))
    return emit


def loop(function: F) -> F:
    """Compiled on first use with each kind of arguments. A call releases the GIL."""
    name = f"{function.__module__.rpartition('.')[2]}.{function.__name__.strip('_')}"
    forms: dict[Kind, Callable[..., int]] = {}

    @functools.wraps(function)
    def call(*arguments: Any) -> None:
        words: list[Any] = []
        if (kinds := _flatten(arguments, words)) not in forms:
            with _loading:
                forms[kinds] = forms.get(kinds) or _load(_code(name, function, kinds))
        if not forms[kinds](*words):
            raise RuntimeError(f"the loop {name} failed")

    return cast(F, call)


def _flatten(values: tuple[Any, ...], words: list[Any]) -> Kind:
    """Their kinds. Adds each number to `words`, and each array's address, shape and, unless contiguous, strides."""
    kinds = []
    kind: Kind
    for value in values:
        if kind := _NUMBERS.get(type(value)):
            words.append(value)
        elif isinstance(value, np.ndarray):
            contiguous = value.flags.c_contiguous
            kind = ArrayKind(value.dtype, value.ndim, contiguous)
            words += value.ctypes.data, *value.shape, *(() if contiguous else value.strides)
        elif isinstance(value, tuple):
            kind = _flatten(value, words)
        else:
            (kind,) = _flatten((value.item(),), words)
        kinds.append(kind)
    return tuple(kinds)


def _code(name: str, function: Callable[..., Any], kinds: Kind) -> Code:
    import llvmlite

    key = (
        _DIGEST,
        llvmlite.__version__,
        _host(),
        [os.environ.get(setting) for setting in _SETTINGS],
        kinds,
    )
    if entry := cache.read(name, key):
        (symbol, parameters, imports), machine_code = entry
        return Code(symbol, parameters, imports, machine_code)
    compiling.announce(name)
    from regcli_kernels.runtime import cpu_compiler

    code = cpu_compiler.build(function, kinds)
    cache.write(name, key, code[:3], code.machine_code)
    return code


def _load(code: Code) -> Callable[..., int]:
    import llvmlite.binding as llvm

    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), target_machine())
    if not all(map(llvm.address_of_symbol, code.imports)):
        from regcli_kernels.runtime import cpu_compiler

        cpu_compiler.start_runtime()
    engine.add_object_file(llvm.ObjectFileRef.from_data(code.machine_code))
    engine.finalize_object()
    prototype = ctypes.CFUNCTYPE(
        ctypes.c_int32, *(getattr(ctypes, name) for name in code.parameters)
    )
    address = engine.get_function_address(code.symbol)
    engine.detach()  # the code stays for good: other threads may be in it while Python exits
    return prototype(address)


@functools.cache
def _host() -> tuple[str, str, str]:
    import llvmlite.binding as llvm

    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    try:
        features = llvm.get_host_cpu_features().flatten()
    except RuntimeError:  # LLVM cannot list them on every system
        features = ""
    return llvm.get_process_triple(), llvm.get_host_cpu_name(), features


def target_machine() -> Any:
    """Set up as Numba's own is."""
    import llvmlite.binding as llvm

    triple, cpu, features = _host()
    target = llvm.Target.from_triple(triple)
    relocation = (
        "static"
        if target.name.startswith("x86")
        else "pic"
        if target.name.startswith("ppc")
        else "default"
    )
    return target.create_target_machine(
        cpu, features, opt=3, reloc=relocation, codemodel="jitdefault", jit=True
    )
