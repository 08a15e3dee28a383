"""A compiled loop's calling convention and target, which the loader and the compiler share."""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

import numpy as np

# The type of an argument: a code from `_SCALAR_KINDS`; for an array, its dtype, its number of
# dimensions and whether it is contiguous; or a tuple of kinds.
Kind = Any
_SCALAR_KINDS: dict[type, str] = {int: "i8", float: "f8", bool: "b1", np.float32: "f4"}


class Code(NamedTuple):
    """A compiled loop: a C function of the address of its packed arguments, and of a task.

    It imports from the C library, and from Numba's runtime if it can raise.
    """

    symbol: str
    packing: str  # of its flattened arguments, as `struct` spells it
    imports: list[str]
    machine_code: bytes


def flatten(values: tuple[Any, ...], words: list[Any]) -> Kind:
    """Append the values to `words` as plain numbers, and return their kinds.

    An array becomes the address of its object, in which the loop finds its data and its shape.
    """
    kinds = []
    kind: Kind
    for value in values:
        if isinstance(value, np.ndarray):
            kind = value.dtype, value.ndim, value.flags.c_contiguous
            words.append(id(value))
        elif kind := _SCALAR_KINDS.get(type(value)):
            words.append(value)
        elif isinstance(value, tuple):
            kind = flatten(value, words)
        else:  # any other NumPy scalar
            (kind,) = flatten((value.item(),), words)
        kinds.append(kind)
    return tuple(kinds)


def is_array(kind: Kind) -> bool:
    return isinstance(kind, tuple) and isinstance(kind[0], np.dtype)


def link(machine_code: bytes, *symbols: str) -> list[int]:
    """Load an object file, and return the addresses of these functions."""
    import llvmlite.binding as llvm

    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), target_machine())
    engine.add_object_file(llvm.ObjectFileRef.from_data(machine_code))
    engine.finalize_object()
    addresses = [engine.get_function_address(symbol) for symbol in symbols]
    engine.detach()  # the code is never freed: other threads may be in it while Python exits
    return addresses


@functools.cache
def host() -> tuple[str, str, str]:
    """LLVM's triple, name and features for this CPU."""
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

    triple, cpu, features = host()
    target = llvm.Target.from_triple(triple)
    if target.name.startswith("x86"):
        relocation = "static"
    elif target.name.startswith("ppc"):
        relocation = "pic"
    else:
        relocation = "default"
    return target.create_target_machine(
        cpu, features, opt=3, reloc=relocation, codemodel="jitdefault", jit=True
    )
