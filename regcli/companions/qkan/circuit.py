"""What a layer of circuits is, and the checks on its arrays."""

from __future__ import annotations

import functools
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from regcli.core.arrays import Array
from regcli.core.errors import InputError

Shape = tuple[int, ...]
X, Y, Z, NO_GATE = 0, 1, 2, -1
MOST_EDGES = 1 << 30  # the kernels number them in 32 bits


class Ansatz(NamedTuple):
    """The axes of the fixed gates, which come before and after each gate by the data, and the axis of that gate."""

    name: str
    first: int
    second: int
    data: int
    arccos: bool = False

    @property
    def sinusoid(self) -> bool:
        """Whether the whole circuit collapses into one turn."""
        return self.first == NO_GATE

    @property
    def width(self) -> int:
        return 1 if self.second == NO_GATE else 2


ANSATZES = {
    ansatz.name: ansatz
    for ansatz in (
        Ansatz("pz", Z, Y, Z),
        Ansatz("rpz", Y, NO_GATE, Z),
        Ansatz("real", NO_GATE, NO_GATE, Y),
        Ansatz("px", Z, NO_GATE, X, arccos=True),
        Ansatz("mix", Z, X, Y),
    )
}
# No state is kept between the passes, so nothing is left for fp8 to narrow.
_PRECISIONS = {
    "complex64": "float32",
    "complex128": "float64",
    "float32": "float32",
    "float64": "float64",
}
_PRECISIONS |= dict.fromkeys(("bf16", "bfloat16", "fp8", "float8_e4m3fn"), "bfloat16")


class Gradients(NamedTuple):
    """Of the sum of gy * y, each in its array's shape. Those of `w` and `b` are None if they were not given."""

    x: Any
    theta: Any
    w: Any = None
    b: Any = None


@dataclass(frozen=True)
class Circuit:
    """Edge (o, i) takes entry (o mod rows, i mod columns) of a group. `w_group` is None where the angle is x itself."""

    ansatz: Ansatz
    fast: bool
    rounds: int
    shape: tuple[int, int, int]  # of y: samples, outputs, inputs
    theta_group: tuple[int, int]
    w_group: tuple[int, int] | None

    @property
    def thetas(self) -> int:
        """Per edge."""
        return (self.rounds + (not self.ansatz.sinusoid)) * self.ansatz.width


def ansatz_named(name: str) -> Ansatz:
    if (ansatz := ANSATZES.get(str(name).removesuffix("_encoding"))) is None:
        raise InputError(f"ansatz cannot be {name!r}; choose from {', '.join(ANSATZES)}")
    return ansatz


def precision(dtype: Any, of_x: Any) -> str:
    """float32, float64 or bfloat16, from a name or a NumPy or torch type. By default, the nearest to that of x."""
    chosen = of_x if dtype is None else dtype
    name = (
        getattr(chosen, "__name__", None)
        or getattr(chosen, "name", None)
        or str(chosen).removeprefix("torch.")
    )
    if name not in _PRECISIONS and dtype is not None:
        raise InputError(f"dtype cannot be {name!r}; choose from float32, float64, bf16, fp8")
    return _PRECISIONS.get(name, "float32")


@functools.lru_cache(256)
def describe(
    name: str,
    fast: bool,
    outputs: int | None,
    x: Shape,
    theta: Shape,
    w: Shape | None = None,
    b: Shape | None = None,
) -> Circuit:
    """The circuit that arrays of these shapes make."""
    ansatz = ansatz_named(name)
    if len(x) != 2 or x[1] == 0:
        raise InputError(
            f"x: expected the shape (samples, inputs) with at least one input, and got {x}; reshape it"
        )
    closing = not ansatz.sinusoid
    if len(theta) not in (3, 4) or theta[-1] != ansatz.width or theta[-2] <= closing or 0 in theta:
        tail = f"rounds{' + 1' * closing}, {ansatz.width}"
        raise InputError(
            f"theta: the {ansatz.name} ansatz expects the shape (outputs, inputs, {tail}) or (group, {tail}) with at "
            f"least one round, and got {theta}; check the ansatz"
        )
    rounds, groups = theta[-2] - closing, {"theta": theta[:-2]}
    if w is not None and b is not None:
        if len(w) not in (2, 3) or w[-1] != rounds or 0 in w:
            raise InputError(
                f"w: expected the shape (outputs, inputs, {rounds}) or (group, {rounds}), and got {w}; "
                f"give one value for each round that theta has under the {ansatz.name} ansatz"
            )
        if b != w:
            raise InputError(
                f"b: expected the shape of w, {w}, and got {b}; give one bias for each weight"
            )
        groups["w"] = w[:-1]
    elif w is not None or b is not None:
        raise InputError(f"{'b' if b is None else 'w'} is missing; give both w and b, or neither")
    if outputs is None:
        outputs = max((group[0] for group in groups.values() if len(group) == 2), default=x[1])
    if not isinstance(outputs, int | np.integer) or not 0 < outputs <= MOST_EDGES // x[1]:
        raise InputError(
            f"outputs: expected a whole number from 1 to {MOST_EDGES // x[1]:,}, and got {outputs!r}"
        )
    pairs = {
        role: (group[0] if len(group) == 2 else 1, group[-1]) for role, group in groups.items()
    }
    for role, (rows, columns) in pairs.items():
        if rows > outputs or columns > x[1]:
            raise InputError(
                f"{role}: expected at most {outputs} outputs and the {x[1]} inputs of x, and got {rows} and {columns}; "
                "check the order of the axes"
            )
    return Circuit(ansatz, fast, rounds, (x[0], int(outputs), x[1]), pairs["theta"], pairs.get("w"))


def spread(values: Array, group: tuple[int, int], circuit: Circuit) -> Array:
    """Each edge's own parameters, as (parameter, outputs, inputs)."""
    rows, columns = np.arange(circuit.shape[1]) % group[0], np.arange(circuit.shape[2]) % group[1]
    return np.ascontiguousarray(
        values.reshape(*group, -1)[rows[:, None], columns].transpose(2, 0, 1)
    )


def check_arccos(
    circuit: Circuit, x: Array, w: Array | None = None, b: Array | None = None
) -> None:
    """px's angles must have an arccosine. They are linear in x, so each input's least and greatest value decide."""
    if circuit.ansatz.arccos and len(x):
        u, role = np.stack([x.min(axis=0), x.max(axis=0)])[:, None, None], "x"
        if circuit.w_group and w is not None and b is not None:
            u, role = (
                spread(w, circuit.w_group, circuit) * u + spread(b, circuit.w_group, circuit),
                "w * x + b",
            )
        if (worst := np.abs(u).max()) > 1:
            raise InputError(
                f"{role}: the px ansatz expects values from -1 to 1, and one has size {worst}; scale x"
            )
