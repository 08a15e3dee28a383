"""Loops that are compiled once and then run without Numba, whose import outlasts most jobs.

A loop takes arrays, numbers and tuples of them, and writes its results into arrays. It allocates
nothing and raises nothing, so its machine code stands alone: it is kept in the cache, loaded by
LLVM and called through ctypes.
"""

from __future__ import annotations

import ctypes
import functools
import os
import struct
import threading
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar, cast

from regcli_kernels.runtime import cache, compiling, cpu_team, toolchain
from regcli_kernels.runtime.cpu_code import Code, Kind, flatten, host, link

F = TypeVar("F", bound=Callable[..., Any])

# Both are read on import. Otherwise an upgrade under a running process would store old code under
# the new key.
_SOURCES = ("*.py", "cpu/*.py", "runtime/cpu_*.py")
_DIGEST = cache.digest(*_SOURCES)
_NUMBA_VERSION = toolchain.numba_version()
# These change the code.
_NUMBA_SETTINGS = ("NUMBA_OPT", "NUMBA_BOUNDSCHECK", "NUMBA_CPU_NAME", "NUMBA_CPU_FEATURES")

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


class _Loaded(NamedTuple):
    address: int
    call: Callable[[bytes, int], int]
    pack: Callable[..., bytes]


class Loop:
    """Compiled on first use with each kind of arguments. A call releases the GIL."""

    def __init__(self, function: Callable[..., None], in_tasks: bool) -> None:
        module = function.__module__.rpartition(".")[2]
        self.name = f"{module}.{function.__name__.strip('_')}"
        self.__wrapped__ = function
        self.in_tasks = in_tasks
        self._loaded: dict[Kind, _Loaded] = {}

    def __call__(self, *arguments: Any) -> None:
        self.bind(*arguments)()

    def bind(self, *arguments: Any) -> Callable[[], None]:
        """A call that can be repeated. It keeps its arguments alive."""
        words: list[Any] = []
        kinds = flatten(arguments[self.in_tasks :], words)
        if kinds not in self._loaded:
            with _load_lock:
                if kinds not in self._loaded:
                    self._loaded[kinds] = _load(_code(self, kinds))
        loaded = self._loaded[kinds]
        return functools.partial(self._run, loaded, loaded.pack(*words), arguments)

    def _run(self, loaded: _Loaded, packed: bytes, arguments: tuple[Any, ...]) -> None:
        if self.in_tasks and arguments[0] != 1:
            finished = cpu_team.run(loaded.address, packed, arguments[0])
        else:
            finished = bool(loaded.call(packed, 0))
        if not finished:
            raise RuntimeError(f"the loop {self.name} failed")


def loop(function: F) -> F:
    return cast(F, Loop(function, in_tasks=False))


def parallel_loop(function: Callable[..., None]) -> Loop:
    """The function's first parameter is a task's number, and the caller gives how many there are.

    Tasks run side by side in any order, so each must write only its own results.
    """
    return Loop(function, in_tasks=True)


def _code(loop: Loop, kinds: Kind) -> Code:
    """From the cache, or else newly compiled."""
    import llvmlite

    settings = [os.environ.get(setting) for setting in _NUMBA_SETTINGS]
    key = (_DIGEST, _NUMBA_VERSION, llvmlite.__version__, host(), settings, kinds)
    entry = cache.read(loop.name, key)
    if entry:
        (symbol, packing, imports), machine_code = entry
        return Code(symbol, packing, imports, machine_code)

    compiling.announce(loop.name)
    from regcli_kernels.runtime import cpu_compiler

    while _unregistered:
        cpu_compiler.register(*_unregistered.pop())
    code = cpu_compiler.build(loop.__wrapped__, kinds, loop.in_tasks)
    cache.write(loop.name, key, (code.symbol, code.packing, code.imports), code.machine_code)
    return code


def _load(code: Code) -> _Loaded:
    import llvmlite.binding as llvm

    cpu_team.load()  # its engine also makes the C library known to LLVM
    if not all(map(llvm.address_of_symbol, code.imports)):
        from regcli_kernels.runtime import cpu_compiler

        cpu_compiler.start_runtime()
    (address,) = link(code.machine_code, code.symbol)
    call = ctypes.CFUNCTYPE(ctypes.c_int32, ctypes.c_char_p, ctypes.c_int64)(address)
    return _Loaded(address, call, struct.Struct(code.packing).pack)
