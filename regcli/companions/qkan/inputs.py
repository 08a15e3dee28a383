"""The description of a layer of circuits, and the checks on its arrays."""

from __future__ import annotations

import functools
import math
import os
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np

from regcli.backends.tensors import to_host
from regcli.companions.choices import (
    ANSATZ_ALIASES,
    ANSATZES,
    QKAN_DTYPES,
    QKAN_TORCH_DTYPES,
    Ansatz,
)
from regcli.core.arrays import Array
from regcli.core.errors import InputError

Shape = tuple[int, ...]
Group = tuple[int, int]
MAX_EDGES = 1 << 30  # the kernels number them in 32 bits
LAYER_DEFAULTS = {"post_w": 1.0, "post_b": 0.0, "base_w": 0.5, "mask": 1.0}
_PRECISIONS = QKAN_DTYPES | QKAN_TORCH_DTYPES
_ANSATZES = ANSATZES | ANSATZ_ALIASES


class Gradients(NamedTuple):
    """The gradients of the sum of gy * y, each in its array's shape.

    Those of `w` and `b` are None if they were not given.
    """

    x: Any
    theta: Any
    w: Any = None
    b: Any = None


@dataclass(frozen=True)
class Circuit:
    """A layer's gates and sizes.

    Edges can share a group of parameters: edge (o, i) takes entry (o mod rows, i mod columns).
    """

    ansatz: Ansatz
    fast_measure: bool
    rounds: int
    shape: tuple[int, int, int]  # of y: samples, outputs, inputs
    theta_group: Group
    w_group: Group | None  # None where the data's angle is x itself

    @property
    def thetas(self) -> int:
        """The number of trained angles on each edge."""
        return (self.rounds + self.ansatz.closing_sets) * self.ansatz.width


def ansatz_named(name: str) -> Ansatz:
    ansatz = _ANSATZES.get(str(name))
    if ansatz is None:
        raise InputError(f"ansatz cannot be {name!r}; choose from {', '.join(ANSATZES)}")
    return ansatz


def precision_of(dtype: Any, x_dtype: Any) -> str:
    """float32, float64 or bfloat16, from a name or a NumPy or torch type.

    Without `dtype`, it is the nearest to the type of x.
    """
    if dtype is None:
        return _PRECISIONS.get(_type_name(x_dtype), "float32")
    name = _type_name(dtype)
    if name not in _PRECISIONS:
        raise InputError(f"dtype cannot be {name!r}; choose from {', '.join(QKAN_DTYPES)}")
    return _PRECISIONS[name]


def _type_name(dtype: Any) -> str:
    numpy_name = getattr(dtype, "__name__", None) or getattr(dtype, "name", None)
    return numpy_name or str(dtype).removeprefix("torch.")


@functools.lru_cache(256)
def describe(
    name: str,
    fast_measure: bool,
    outputs: int | None,
    x: Shape,
    theta: Shape,
    w: Shape | None = None,
    b: Shape | None = None,
) -> Circuit:
    """The circuit that the ansatz `name` and arrays of these shapes make."""
    ansatz = ansatz_named(name)
    if len(x) != 2 or x[1] == 0:
        raise InputError(
            f"x: expected the shape (samples, inputs) with at least one input, and got {x}; "
            "reshape it"
        )
    samples, inputs = x
    rounds = _count_rounds(ansatz, theta)
    _check_preactivations(ansatz, rounds, w, b)
    leading = {"theta": theta[:-2]}
    if w is not None:
        leading["w"] = w[:-1]

    if outputs is None:
        outputs = max((axes[0] for axes in leading.values() if len(axes) == 2), default=inputs)
    max_outputs = MAX_EDGES // inputs
    if not isinstance(outputs, int | np.integer) or not 0 < outputs <= max_outputs:
        raise InputError(
            f"outputs: expected a whole number from 1 to {max_outputs:,}, and got {outputs!r}"
        )

    groups = {}
    for role, axes in leading.items():
        rows = axes[0] if len(axes) == 2 else 1
        columns = axes[-1]
        if rows > outputs or columns > inputs:
            raise InputError(
                f"{role}: expected at most {outputs} outputs and the {inputs} inputs of x, "
                f"and got {rows} and {columns}; check the order of the axes"
            )
        groups[role] = (rows, columns)
    shape = (samples, int(outputs), inputs)
    return Circuit(ansatz, fast_measure, rounds, shape, groups["theta"], groups.get("w"))


def _count_rounds(ansatz: Ansatz, theta: Shape) -> int:
    if len(theta) in (3, 4) and 0 not in theta and theta[-1] == ansatz.width:
        rounds = theta[-2] - ansatz.closing_sets
        if rounds > 0:
            return rounds
    sets = "rounds + 1" if ansatz.closing_sets else "rounds"
    tail = f"{sets}, {ansatz.width}"
    raise InputError(
        f"theta: the {ansatz.name} ansatz expects the shape (outputs, inputs, {tail}) or "
        f"(group, {tail}) with at least one round, and got {theta}; check the ansatz"
    )


def _check_preactivations(ansatz: Ansatz, rounds: int, w: Shape | None, b: Shape | None) -> None:
    if w is None and b is None:
        return
    if w is None or b is None:
        raise InputError(f"{'b' if b is None else 'w'} is missing; give both w and b, or neither")
    if len(w) not in (2, 3) or w[-1] != rounds or 0 in w:
        raise InputError(
            f"w: expected the shape (outputs, inputs, {rounds}) or (group, {rounds}), and got {w}; "
            f"give one value for each round that theta has under the {ansatz.name} ansatz"
        )
    if b != w:
        raise InputError(
            f"b: expected the shape of w, {w}, and got {b}; give one bias for each weight"
        )


def per_edge(values: Array, group: Group, circuit: Circuit) -> Array:
    """A group's parameters repeated for every edge, as (parameter, outputs, inputs)."""
    _, outputs, inputs = circuit.shape
    rows = np.arange(outputs) % group[0]
    columns = np.arange(inputs) % group[1]
    edges = values.reshape(*group, -1)[rows[:, None], columns]
    return np.ascontiguousarray(edges.transpose(2, 0, 1))


def check_arccos(
    circuit: Circuit, x: Array, w: Array | None = None, b: Array | None = None
) -> None:
    """The px ansatz takes the arccosine of its data.

    The data is linear in x, so it is enough to check each input's least and greatest value.
    """
    if not circuit.ansatz.arccos or not len(x):
        return
    role = "x"
    extremes = np.stack([x.min(axis=0), x.max(axis=0)])[:, None, None]
    if circuit.w_group and w is not None and b is not None:
        role = "w * x + b"
        weights = per_edge(w, circuit.w_group, circuit)
        extremes = weights * extremes + per_edge(b, circuit.w_group, circuit)
    largest = np.abs(extremes).max()
    if largest > 1:
        raise InputError(
            f"{role}: the px ansatz expects values from -1 to 1, and one has size {largest}; "
            "scale x"
        )


def bfloat16_bits(values: Array) -> Array:
    """Finite float32 values as bfloat16, rounded to the nearest with ties to even."""
    bits = values.view(np.uint32)
    return ((bits + 0x7FFF + ((bits >> 16) & 1)) >> 16).astype(np.uint16)


def from_bfloat16(bits: Array) -> Array:
    return (bits.astype(np.uint32) << np.uint32(16)).view(np.float32)


def finite_array(role: str, value: Any, precision: str) -> Array:
    """`value`, contiguous and in `precision`. NumPy has no bfloat16, so float32 holds those."""
    given = to_host(value, role)
    if given.dtype.names:
        raise InputError(f"{role}: expected real numbers, and got records; save a plain array")
    with np.errstate(over="ignore", invalid="ignore"):
        array = np.asarray(given, np.float64 if precision == "float64" else np.float32, order="C")
        if precision == "bfloat16":
            array = np.where(np.isfinite(array), from_bfloat16(bfloat16_bits(array)), array)
    finite = np.isfinite(array)
    if not finite.all():
        index = tuple(np.argwhere(~finite)[0].tolist())
        raise InputError(
            f"{role}: expected numbers that are finite in {precision}, "
            f"and got {given[index]} at {index}; replace it"
        )
    return array


@dataclass(frozen=True)
class Job:
    """A circuit, with its checked NumPy arrays."""

    circuit: Circuit
    precision: str
    arrays: list[Array]  # x and theta, and w and b if there are any

    @classmethod
    def of(
        cls,
        x: Any,
        theta: Any,
        w: Any,
        b: Any,
        ansatz: str,
        fast_measure: bool,
        outputs: int | None,
        dtype: Any,
    ) -> Self:
        precision = precision_of(dtype, getattr(x, "dtype", np.float64))
        given = {"x": x, "theta": theta}
        given |= {role: value for role, value in (("w", w), ("b", b)) if value is not None}
        arrays = {role: finite_array(role, value, precision) for role, value in given.items()}
        shapes = {role: array.shape for role, array in arrays.items()}
        circuit = describe(ansatz, bool(fast_measure), outputs, **shapes)
        _check_memory(circuit, arrays["x"].itemsize)
        check_arccos(circuit, arrays["x"], arrays.get("w"), arrays.get("b"))
        return cls(circuit, precision, list(arrays.values()))

    def upstream(self, gy: Any) -> Array:
        """The checked gradient by y, or ones if there is none."""
        if gy is None:
            return np.broadcast_to(self.arrays[0].dtype.type(1), self.circuit.shape)
        array = finite_array("gy", gy, self.precision)
        if array.shape != self.circuit.shape:
            raise InputError(
                f"gy: expected the shape of y, {self.circuit.shape}, and got {array.shape}; "
                "reshape it"
            )
        return array


def _check_memory(circuit: Circuit, itemsize: int) -> None:
    """A small file can ask for a huge y, and the system would kill the process with no message."""
    if not hasattr(os, "sysconf"):
        return
    needed = math.prod(circuit.shape) * itemsize
    installed = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    if needed > installed:
        raise InputError(
            f"y: the shape {circuit.shape} needs {needed / 1e9:,.1f} GB, and this machine has "
            f"{installed / 1e9:,.1f} GB; use fewer samples or outputs"
        )
