"""Reading a record that `numpy.save` pickled, without Python's unpickler.

The opcodes are interpreted here, from a list of those allowed. A name in the file is looked up in a
table and is never imported or called, so the result can only be dicts, lists, text, numbers and
numeric arrays. Arrays are views of the file: a frame costs memory only once it is used.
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

# The classes and functions that a pickle may name, and what each is taken for.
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
_BYTES = {"SHORT_BINBYTES": "<B", "BINBYTES": "<I", "BINBYTES8": "<Q"}  # the format of the size
_MOST_OPCODES = 1_000_000  # a chunk has a few hundred
_BYTE_ORDERS = ("<", ">", "|", "=")
_BAD_STATE = "a state that belongs to no plain array or record"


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
        f"the pickle holds {what}, which is not allowed, and nothing was run; save the arrays as "
        "NPZ"
    )


def read_record(data: Buffer) -> dict[Any, Any]:
    """The dict, or the fields of the dataclass, in an NPY file."""
    if data[: len(npy.MAGIC)] != npy.MAGIC:
        raise InputError("this is neither NPY nor NPZ; save the arrays with numpy.savez")
    header = npy.read_header(io.BytesIO(data[: 1 << 16]))
    if header.dtype != object or header.shape:
        raise InputError(
            f"it holds one {header.dtype} array of shape {header.shape}, not named arrays; "
            "use an NPZ"
        )
    try:
        found = _Interpreter(data, header.length).run()
    except InputError:
        raise
    except (ValueError, TypeError, LookupError, OverflowError, struct.error):
        raise InputError("the pickle is damaged or truncated; copy the file again") from None
    if not (isinstance(found, _Boxed) and isinstance(found.content, dict)):
        raise _refusal("something other than a dict or a Prediction")
    _check_plain(found.content)
    return found.content


def _check_plain(record: dict[Any, Any]) -> None:
    """Refuse anything left inside the record that is not data."""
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
        elif not isinstance(value, str | int | float | np.ndarray | np.number | np.bool_ | None):
            raise _refusal("a class or a type in place of a value")


class _Interpreter:
    """Pickle's stack machine, for the opcodes that NumPy's own pickles use."""

    def __init__(self, data: Buffer, start: int) -> None:
        self.view = memoryview(data)
        self.file: Any = io.BytesIO(data) if isinstance(data, bytes) else data
        self.file.seek(start)
        self.stack: list[Any] = []
        self.outer_stacks: list[list[Any]] = []  # each MARK starts a new stack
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
                module = self.file.readline().decode()[:-1]
                name = self.file.readline().decode()[:-1]
                self.stack.append(_look_up(module, name))
            else:
                self._step(opcode)
        raise _refusal(f"over {_MOST_OPCODES:,} instructions")

    def _bytes(self, size_format: str) -> memoryview:
        (size,) = struct.unpack(size_format, self.file.read(struct.calcsize(size_format)))
        start = self.file.tell()
        self.file.seek(start + size)
        return self.view[start : start + size]

    def _take(self, count: int | None) -> list[Any]:
        """Pop `count` items, or for None all since the last MARK. They keep their order."""
        if count is None:
            taken = self.stack
            self.stack = self.outer_stacks.pop()
            return taken
        return [self.stack.pop() for _ in range(count)][::-1]

    def _step(self, opcode: Any) -> None:
        def argument() -> Any:
            return opcode.arg.reader(self.file)

        made: Any
        name = opcode.name
        match name:
            case "PROTO" | "FRAME":
                argument()
                return
            case "MARK":
                self.outer_stacks.append(self.stack)
                self.stack = []
                return
            case "MEMOIZE" | "BINPUT" | "LONG_BINPUT":
                slot = argument() if opcode.arg else len(self.memo)
                self.memo[slot] = self.stack[-1]
                return
            case "BINGET" | "LONG_BINGET":
                made = self.memo[argument()]
                if isinstance(made, _Pending) and made.built is not None:
                    made = made.built
            case "EMPTY_DICT" | "EMPTY_LIST":
                made = {} if name == "EMPTY_DICT" else []
            case "TUPLE" | "TUPLE1" | "TUPLE2" | "TUPLE3":
                made = tuple(self._take(None if name == "TUPLE" else int(name[-1])))
            case "APPEND" | "APPENDS":
                items = self._take(1 if name == "APPEND" else None)
                made = self.stack.pop()
                list.extend(made, items)  # a TypeError for anything but a list
            case "SETITEM" | "SETITEMS":
                items = self._take(2 if name == "SETITEM" else None)
                if not all(isinstance(key, str | int) for key in items[::2]):
                    raise _refusal("a key that is neither text nor a whole number")
                made = self.stack.pop()
                dict.update(made, zip(items[::2], items[1::2], strict=True))
            case "STACK_GLOBAL":
                made = _look_up(*self._take(2))
            case "REDUCE" | "NEWOBJ":
                made = _create(*self._take(2))
            case "BUILD":
                made = _set_state(*self._take(2))
            case _ if name in _LITERALS:
                made = argument()
            case _ if name in _CONSTANTS:
                made = _CONSTANTS[name]
            case _:
                raise _refusal(f"the instruction {name}")
        self.stack.append(made)


def _look_up(module: Any, name: Any) -> _Name:
    full = ".".join((module, name))
    if full not in _NAMES:
        raise _refusal(repr(full[:80]))
    return _Name(_NAMES[full])


def _create(maker: Any, arguments: Any) -> Any:
    """What calling `maker` would give."""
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


def _set_state(target: Any, state: Any) -> Any:
    """What `target.__setstate__(state)` would leave. NumPy's states start with a version."""
    match target, state:
        case dict(), dict():
            target.update(state)
            return target
        case _Pending(str(code), None), (3, str(order), None, None, None, _, _, _) if (
            order in _BYTE_ORDERS
        ):
            target.built = np.dtype(order + code)
        case _Pending(None, None), (1, tuple(shape), np.dtype() as dtype, fortran, content):
            target.built = _array(shape, dtype, fortran, content)
        case _:
            raise _refusal(_BAD_STATE)
    return target.built


def _array(shape: tuple[Any, ...], dtype: np.dtype[Any], fortran: Any, content: Any) -> Any:
    if dtype.hasobject and isinstance(content, list):
        if shape or len(content) != 1:
            raise _refusal("an object array")
        return _Boxed(content[0])
    if dtype.hasobject or not isinstance(fortran, bool) or not isinstance(content, memoryview):
        raise _refusal(_BAD_STATE)
    valid_shape = len(shape) <= 32 and all(type(size) is int and size >= 0 for size in shape)
    if not valid_shape or math.prod(shape) * dtype.itemsize != len(content):
        raise ValueError("the shape and the data disagree")
    return np.frombuffer(content, dtype).reshape(shape, order="F" if fortran else "C")
