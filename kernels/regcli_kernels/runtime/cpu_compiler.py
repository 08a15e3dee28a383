"""From a loop to machine code, through Numba. Imported only when the cache lacks a loop."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import llvmlite.binding as llvm
import numba
from numba.core import compiler
from numba.core.codegen import CPUCodeLibrary
from numba.core.compiler_lock import global_compiler_lock
from numba.core.registry import cpu_target
from numba.extending import intrinsic

from regcli_kernels.runtime.cpu_code import Code, Kind, is_array, target_machine
from regcli_kernels.runtime.cpu_lanes_compiler import Call, array_at, emits

# Sums may be reordered for SIMD. NaN and Inf keep their meaning.
_OPTIONS = {
    "error_model": "numpy",
    "fastmath": {"reassoc", "contract", "nsz", "arcp"},
    "_nrt": False,
}
_SCALARS = {
    "b1": (numba.boolean, "?7x"),
    "i8": (numba.int64, "q"),
    "f4": (numba.float32, "f4x"),
    "f8": (numba.float64, "d"),
}
# The words of NumPy's PyArrayObject, which are part of its binary interface.
_DATA, _, _SHAPE, _STRIDES = (object.__basicsize__ // 8 + k for k in range(4))


@contextmanager
def _jit_enabled() -> Iterator[None]:
    """A program may set NUMBA_DISABLE_JIT to debug itself, but our loops cannot run as Python."""
    disabled = numba.config.DISABLE_JIT
    numba.config.DISABLE_JIT = False
    try:
        yield
    finally:
        numba.config.DISABLE_JIT = disabled


class _Whole(CPUCodeLibrary):  # type: ignore[misc]
    """Numba's own kind of library would generate machine code, which nothing here would run."""

    def _finalize_final_module(self) -> None:
        self._finalized = True


class _Part(_Whole):
    """A helper is optimised as a part of each loop that it is in."""

    def _optimize_final_module(self) -> None:
        pass


def _compile(function: Callable[..., Any], kinds: Any, library: Any, **options: Any) -> Any:
    flags = compiler.Flags()
    cpu_target.options.parse_as_flags(flags, _OPTIONS | options)
    flags.no_compile = flags.no_cpython_wrapper = True
    contexts = cpu_target.typing_context, cpu_target.target_context
    own = library(cpu_target.target_context.codegen(), function.__qualname__)
    with global_compiler_lock:
        return compiler.compile_extra(*contexts, function, kinds, None, flags, {}, own)


@functools.cache
def register(function: Callable[..., Any], inline: bool) -> None:
    """Let loops call `function`.

    Numba's `register_jitable` would compile it again for each set of its callers' flags.
    """

    @functools.cache
    def form(*kinds: Any) -> Any:
        return _compile(function, kinds, _Part, forceinline=inline, no_cfunc_wrapper=True)

    @emits(function, lambda *kinds: form(*kinds).signature.return_type)
    def _(call: Call) -> Any:
        own = form(*call.kinds)
        call.context.add_linking_libs([own.library])
        return call.context.call_internal(call.builder, own.fndesc, own.signature, call.values)


@_jit_enabled()
def build(function: Callable[..., Any], kinds: Kind, in_tasks: bool) -> Code:
    """The C function returns 0 if `function` raised."""
    register(function, inline=True)
    scope = {"function": function, "unpack": _unpacker(kinds), "finished": numba.int32}
    arguments = ["task"] * in_tasks + [f"given[{place}]" for place in range(len(kinds))]
    body = f"given = unpack(packed); function({', '.join(arguments)}); return finished(1)"
    exec(f"def entry(packed, task): {body}", scope)
    parameters = numba.types.CPointer(numba.int64), numba.int64
    entry = _compile(scope["entry"], parameters, _Whole, no_cfunc_wrapper=False)
    symbol = entry.fndesc.llvm_cfunc_wrapper_name

    with global_compiler_lock:
        entry.library.finalize()
    module = llvm.parse_assembly(entry.library.get_llvm_str())
    machine = target_machine()
    _remove_unreachable(module, symbol, machine)
    imports = [
        each.name
        for each in (*module.functions, *module.global_variables)
        if each.is_declaration and not each.name.startswith("llvm.")
    ]
    return Code(symbol, "=" + _packing(kinds), imports, machine.emit_object(module))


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


def _numba_type(kind: Kind) -> Any:
    if is_array(kind):
        dtype, dimensions, contiguous = kind
        return numba.types.Array(numba.from_dtype(dtype), dimensions, "C" if contiguous else "A")
    if isinstance(kind, tuple):
        return numba.types.BaseTuple.from_types([_numba_type(item) for item in kind])
    return _SCALARS[kind][0]


def _packing(kind: Kind) -> str:
    """Eight bytes for each of the numbers that `cpu_code.flatten` gives."""
    if is_array(kind):
        return "Q"
    if isinstance(kind, tuple):
        return "".join(map(_packing, kind))
    return _SCALARS[kind][1]


def _unpacker(kinds: Kind) -> Any:
    """The reverse of `cpu_code.flatten`, for use in compiled code."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        places = itertools.count()

        word_type = context.get_data_type(numba.int64)

        def word(words: Any, place: int, llvm_type: Any = word_type) -> Any:
            pointer = builder.gep(words, [word_type(place)])
            return builder.load(builder.bitcast(pointer, llvm_type.as_pointer()))

        def array(kind: Any, fields: Any) -> Any:
            data = word(fields, _DATA, context.get_data_type(kind.dtype).as_pointer())
            shape, strides = (
                [word(word(fields, field, word_type.as_pointer()), k) for k in range(kind.ndim)]
                for field in (_SHAPE, _STRIDES)
            )
            return array_at(context, builder, kind, data, shape, kind.layout == "A" and strides)

        def value(kind: Any) -> Any:
            if isinstance(kind, numba.types.BaseTuple):
                return context.make_tuple(builder, kind, [value(item) for item in kind])
            if isinstance(kind, numba.types.Array):
                return array(kind, word(values[0], next(places), word_type.as_pointer()))
            stored = word(values[0], next(places), context.get_data_type(kind))
            return context.data_model_manager[kind].from_data(builder, stored)

        return value(signature.return_type)

    return intrinsic(lambda _, packed: (_numba_type(kinds)(packed), emit))
