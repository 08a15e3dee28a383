"""Reading a record that `numpy.save` pickled, without Python's unpickler.

The opcodes are interpreted here, from a list of those allowed. A name in the file is looked up in a table and is never
imported or called, so the result can only be dicts, lists, text, numbers and numeric arrays. Arrays are views of the
file: a frame costs memory only once it is used.
"""

from __future__ import annotations

import io
import math
import pickletools
import re
import struct
from dataclasses import dataclass
from typing import Any

import numpy as np

from regcli.core.errors import InputError
from regcli.io import npy
from regcli.io.files import Buffer

_NAMES = {
    "numpy.core.multiarray._reconstruct": "array",
    "numpy._core.multiarray._reconstruct": "array",
    "numpy.core.multiarray.scalar": "scalar",
    "numpy._core.multiarray.scalar": "scalar",
    "numpy.ndarray": "ndarray",
    "numpy.dtype": "dtype",
    "depth_anything_3.specs.Prediction": "record",
    "addict.addict.Dict": "record",
    "addict.Dict": "record",
    "collections.OrderedDict": "record",
}
_OPCODES = {opcode.code.encode("latin-1"): opcode for opcode in pickletools.opcodes}
_LITERALS = ("BININT", "BININT1", "BININT2", "LONG1", "BINFLOAT", "SHORT_BINUNICODE", "BINUNICODE")
_CONSTANTS = {"NONE": None, "NEWTRUE": True, "NEWFALSE": False, "EMPTY_TUPLE": ()}
_BYTES = {"SHORT_BINBYTES": "<B", "BINBYTES": "<I", "BINBYTES8": "<Q"}
_MOST_OPCODES = 1_000_000  # a chunk has a few hundred


@dataclass(frozen=True)
class _Name:
    """Stands in for an allowed class or function."""

    role: str


@dataclass(eq=False)
class _Pending:
    """An array or a dtype that awaits its state."""

    code: str | None = None  # a dtype's
    built: Any = None


@dataclass(eq=False)
class _Boxed:
    """The 0-d object array that `numpy.save` puts around anything else."""

    content: Any


def _refusal(what: str) -> InputError:
    return InputError(
        f"the pickle holds {what}, which is not allowed, and nothing was run; save the arrays as NPZ"
    )


def read_record(data: Buffer) -> dict[Any, Any]:
    """The dict, or the fields of the dataclass, in an NPY file."""
    if data[: len(npy.MAGIC)] != npy.MAGIC:
        raise InputError("this is neither NPY nor NPZ; save the arrays with numpy.savez")
    header = npy.read_header(io.BytesIO(data[: 1 << 16]))
    if header.dtype != object or header.shape:
        raise InputError(
            f"it holds one {header.dtype} array of shape {header.shape}, not named arrays; use an NPZ"
        )
    try:
        found = _Machine(data, header.length).run()
    except InputError:
        raise
    except (ValueError, TypeError, LookupError, OverflowError, struct.error):
        raise InputError("the pickle is damaged or truncated; copy the file again") from None
    if not (isinstance(found, _Boxed) and isinstance(found.content, dict)):
        raise _refusal("something other than a dict or a Prediction")
    _check_plain(found.content)
    return found.content


def _check_plain(record: dict[Any, Any]) -> None:
    waiting: list[Any] = [record]
    seen = set()
    while waiting:
        value = waiting.pop()
        if isinstance(value, dict | list | tuple):
            if id(value) not in seen:
                seen.add(id(value))
                waiting += value.values() if isinstance(value, dict) else value
        elif isinstance(value, _Boxed):
            raise _refusal("an object array")
        elif isinstance(value, memoryview):
            raise _refusal("raw bytes, such as another pickle")
        elif not (
            value is None
            or isinstance(value, str | int | float | np.ndarray | np.number | np.bool_)
        ):
            raise _refusal("a class or a type in place of a value")


class _Machine:
    def __init__(self, data: Buffer, start: int) -> None:
        self.view = memoryview(data)
        self.file: Any = io.BytesIO(data) if isinstance(data, bytes) else data
        self.file.seek(start)
        self.stack: list[Any] = []
        self.under_marks: list[list[Any]] = []
        self.memo: dict[int, Any] = {}

    def run(self) -> Any:
        for _ in range(_MOST_OPCODES):
            opcode = _OPCODES[self.file.read(1)]
            if opcode.name == "STOP":
                if self.file.read(1):
                    raise _refusal("more data after its end, such as another pickle")
                return self.stack.pop()
            if opcode.name in _BYTES:
                self.stack.append(self._bytes(_BYTES[opcode.name]))
            elif opcode.name == "GLOBAL":
                self.stack.append(
                    _look_up(self.file.readline().decode()[:-1], self.file.readline().decode()[:-1])
                )
            else:
                self._step(opcode)
        raise _refusal(f"over {_MOST_OPCODES:,} instructions")

    def _bytes(self, counter: str) -> memoryview:
        (size,) = struct.unpack(counter, self.file.read(struct.calcsize(counter)))
        start = self.file.tell()
        self.file.seek(start + size)
        return self.view[start : start + size]

    def _take(self, count: int | None) -> list[Any]:
        """The top of the stack; down to the mark for None."""
        if count is None:
            taken, self.stack = self.stack, self.under_marks.pop()
            return taken
        return [self.stack.pop() for _ in range(count)][::-1]

    def _step(self, opcode: Any) -> None:
        def argument() -> Any:
            return opcode.arg.reader(self.file)

        made: Any
        match name := opcode.name:
            case "PROTO" | "FRAME":
                argument()
                return
            case "MARK":
                self.under_marks.append(self.stack)
                self.stack = []
                return
            case "MEMOIZE" | "BINPUT" | "LONG_BINPUT":
                self.memo[argument() if opcode.arg else len(self.memo)] = self.stack[-1]
                return
            case "BINGET" | "LONG_BINGET":
                made = self.memo[argument()]
                made = made.built if isinstance(made, _Pending) and made.built is not None else made
            case "EMPTY_DICT" | "EMPTY_LIST":
                made = {} if name == "EMPTY_DICT" else []
            case "TUPLE" | "TUPLE1" | "TUPLE2" | "TUPLE3":
                made = tuple(self._take(None if name == "TUPLE" else int(name[-1])))
            case "APPEND" | "APPENDS":
                items = self._take(1 if name == "APPEND" else None)
                list.extend(made := self.stack.pop(), items)
            case "SETITEM" | "SETITEMS":
                items = self._take(2 if name == "SETITEM" else None)
                if not all(isinstance(key, str | int) for key in items[::2]):
                    raise _refusal("a key that is neither text nor a whole number")
                dict.update(made := self.stack.pop(), zip(items[::2], items[1::2], strict=True))
            case "STACK_GLOBAL":
                made = _look_up(*self._take(2))
            case "REDUCE" | "NEWOBJ":
                made = _begin(*self._take(2))
            case "BUILD":
                made = _finish(*self._take(2))
            case _ if name in _LITERALS:
                made = argument()
            case _ if name in _CONSTANTS:
                made = _CONSTANTS[name]
            case _:
                raise _refusal(f"the instruction {name}")
        self.stack.append(made)


def _look_up(module: Any, name: Any) -> _Name:
    if (full := ".".join((module, name))) not in _NAMES:
        raise _refusal(repr(full[:80]))
    return _Name(_NAMES[full])


def _begin(maker: Any, arguments: Any) -> Any:
    match maker, arguments:
        case _Name("record"), tuple():  # addict passes its items here, and then sets them again
            return {}
        case _Name("array"), (_Name("ndarray"), _, _):
            return _Pending()
        case _Name("dtype"), (str(code), _, _):
            if not re.fullmatch(r"b1|[iu][1248]|f[248]|O[48]", code):
                raise _refusal(f"an array of the type {code[:20]!r}")
            return _Pending(code[:1] if code[0] == "O" else code)
        case _Name("scalar"), (np.dtype(hasobject=False) as dtype, memoryview() as stored):
            return np.frombuffer(stored, dtype).reshape(())[()]
    raise _refusal("a call that makes no plain array or record")


def _finish(begun: Any, state: Any) -> Any:
    match begun, state:
        case dict(), dict():
            begun.update(state)
            return begun
        case _Pending(str(code), None), (
            3,
            str("<" | ">" | "|" | "=") as order,
            None,
            None,
            None,
            _,
            _,
            _,
        ):
            begun.built = np.dtype(order + code)
        case _Pending(None, None), (1, tuple(shape), np.dtype(hasobject=True), _, list(items)):
            if shape or len(items) != 1:
                raise _refusal("an object array")
            begun.built = _Boxed(items[0])
        case _Pending(None, None), (
            1,
            tuple(shape),
            np.dtype(hasobject=False) as dtype,
            bool(fortran),
            memoryview(),
        ):
            sound = len(shape) <= 32 and all(type(size) is int and size >= 0 for size in shape)
            if not sound or math.prod(shape) * dtype.itemsize != len(state[4]):
                raise ValueError("the shape and the data disagree")
            begun.built = np.frombuffer(state[4], dtype).reshape(
                shape, order="F" if fortran else "C"
            )
        case _:
            raise _refusal("a state that belongs to no plain array or record")
    return begun.built
