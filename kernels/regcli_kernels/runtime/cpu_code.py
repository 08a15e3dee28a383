"""A compiled loop's calling convention and target, which the loader and the compiler share."""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

import numpy as np

# The type of an argument: a code from `_SCALAR_KINDS`, an `ArrayKind`, or a tuple of kinds.
Kind = Any
_SCALAR_KINDS: dict[type, str] = {int: "i8", float: "f8", bool: "b1", np.float32: "f4"}


class ArrayKind(NamedTuple):
    dtype: np.dtype[Any]
    dimensions: int
    contiguous: bool


class Code(NamedTuple):
    """A compiled loop. It imports from the C library, and from Numba's runtime if it can raise."""

    symbol: str
    parameters: list[str]  # names of types in ctypes
    imports: list[str]
    machine_code: bytes


def flatten(values: tuple[Any, ...], c_arguments: list[Any]) -> Kind:
    """Append the values to `c_arguments` as plain numbers, and return their kinds.

    An array becomes its address, its shape and, unless it is contiguous, its strides.
    """
    kinds = []
    kind: Kind
    for value in values:
        kind = _SCALAR_KINDS.get(type(value))
        if kind:
            c_arguments.append(value)
        elif isinstance(value, np.ndarray):
            kind = ArrayKind(value.dtype, value.ndim, value.flags.c_contiguous)
            c_arguments.append(value.ctypes.data)
            c_arguments += value.shape
            if not kind.contiguous:
                c_arguments += value.strides
        elif isinstance(value, tuple):
            kind = flatten(value, c_arguments)
        else:  # any other NumPy scalar
            (kind,) = flatten((value.item(),), c_arguments)
        kinds.append(kind)
    return tuple(kinds)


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
