"""The circuits in NumPy, a block of samples at a time.

A qubit is its Bloch vector, and a gate rotates that about an axis. u is the data of a round: x, or
w * x + b where there are preactivations.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from regcli.backends.threads import in_parallel
from regcli.companions.qkan.inputs import Circuit, Group, per_edge
from regcli.core.arrays import Array, blocks

_BLOCK = 1 << 16  # outputs at a time, so that the temporaries stay in the cache
_MAX_PARTS = 32  # the backward pass splits the samples into parts, each with its own sums
Vector = list[Any]


class _Gate(NamedTuple):
    axis: int
    cosine: Array
    sine: Array
    slot: int  # the index among an edge's thetas; for a rotation by the data, its round
    by_data: bool = False


class _Sums(NamedTuple):
    """The gradients of each edge's parameters, as (parameter, outputs, inputs)."""

    theta: Array
    w: Array
    b: Array


def _rotate(vector: Vector, axis: int, cosine: Array, sine: Array) -> None:
    i = (axis + 1) % 3
    j = (axis + 2) % 3
    first, second = vector[i], vector[j]
    vector[i] = first * cosine - second * sine
    vector[j] = first * sine + second * cosine


def _divide_or_zero(numerator: Any, denominator: Array) -> Array:
    """0 where the denominator is 0, so that a kink gives no gradient."""
    return numerator / np.where(denominator > 1e-15, denominator, np.inf)


class _Edges:
    """The parameters of every edge, with everything that is the same for all samples."""

    def __init__(self, circuit: Circuit, theta: Array, preactivations: Sequence[Array]) -> None:
        self.ansatz = circuit.ansatz
        self.sign = (-1) ** circuit.rounds
        self.rounds = circuit.rounds
        self.trained_gates: list[_Gate] = []
        self.affine: list[Array] = []  # w and b, or nothing where u is x
        if circuit.w_group:
            self.affine = [per_edge(values, circuit.w_group, circuit) for values in preactivations]
        angles = per_edge(theta, circuit.theta_group, circuit)
        if self.ansatz.sinusoid:
            # All rounds merge into one rotation by the sum of u - theta. Each flips its sign.
            w, b = self.affine or (np.ones_like(angles), np.zeros_like(angles))
            self.affine = [self.sign * part.sum(axis=0, keepdims=True) for part in (w, b - angles)]
            self.rounds = 1
        else:
            axes = (self.ansatz.first, self.ansatz.second)
            for slot, angle in enumerate(angles):
                axis = axes[slot % self.ansatz.width]
                self.trained_gates.append(_Gate(axis, np.cos(angle), np.sin(angle), slot))

    def run(self, x: Array) -> tuple[Vector, list[_Gate]]:
        """The final state for x of (samples, 1, inputs), and the gates that led to it."""
        width = self.ansatz.width
        gates = self.trained_gates[:width]
        for k in range(self.rounds):
            if self.affine:
                w, b = self.affine
                cosine, sine = self._data_rotation(w[k] * x + b[k])
            elif k == 0:  # every round rotates by x
                cosine, sine = self._data_rotation(x)
            gates.append(_Gate(self.ansatz.data, cosine, sine, k, by_data=True))
            gates += self.trained_gates[(k + 1) * width : (k + 2) * width]
        state = [x.dtype.type(component) for component in (1, 0, 0)]
        for gate in gates:
            _rotate(state, gate.axis, gate.cosine, gate.sine)
        return state, gates

    def _data_rotation(self, u: Array) -> tuple[Array, Array]:
        """The cosine and sine of the data's angle."""
        if self.ansatz.arccos:
            return u, np.sqrt(np.maximum((1 - u) * (1 + u), 0))
        return np.cos(u), np.sin(u)


def _samples_per_block(circuit: Circuit) -> int:
    _, outputs, inputs = circuit.shape
    return max(_BLOCK // (outputs * inputs), 1)


def forward(circuit: Circuit, x: Array, theta: Array, *preactivations: Array) -> Array:
    edges = _Edges(circuit, theta, preactivations)
    y = np.empty(circuit.shape, x.dtype)

    def fill(rows: slice) -> None:
        (rx, ry, rz), _ = edges.run(x[rows, None])
        y[rows] = rz / np.sqrt(1 + np.sqrt(rx * rx + ry * ry)) if circuit.fast_measure else rz

    in_parallel(fill, blocks(len(x), _samples_per_block(circuit)))
    return y


def backward(
    circuit: Circuit, gy: Array, x: Array, theta: Array, *preactivations: Array
) -> list[Array]:
    """The gradients by x, theta and, if they are given, w and b."""
    edges = _Edges(circuit, theta, preactivations)
    gx = np.zeros(x.shape, x.dtype)
    block = _samples_per_block(circuit)

    def sum_part(part: slice) -> _Sums:
        counts = (circuit.thetas, edges.rounds, edges.rounds)
        sums = _Sums(*(np.zeros((count, *circuit.shape[1:])) for count in counts))
        for first in range(part.start, part.stop, block):
            rows = slice(first, min(first + block, part.stop))
            _add_block(edges, circuit.fast_measure, x[rows, None], gy[rows], gx[rows], sums)
        return sums

    part_size = max(-(-len(x) // _MAX_PARTS), block)
    parts = list(blocks(len(x), part_size)) or [slice(0, 0)]
    part_sums = in_parallel(sum_part, parts)
    by_theta, by_w, by_b = (np.sum(sums, axis=0) for sums in zip(*part_sums, strict=True))
    if circuit.ansatz.sinusoid:  # undo the merging of the rounds
        by_w = edges.sign * by_w.repeat(circuit.rounds, axis=0)
        by_b = edges.sign * by_b.repeat(circuit.rounds, axis=0)
        by_theta = -by_b

    gradients = [gx, _per_group(by_theta, circuit.theta_group, theta)]
    if circuit.w_group:
        w, b = preactivations
        gradients += [_per_group(by_w, circuit.w_group, w), _per_group(by_b, circuit.w_group, b)]
    return gradients


def _add_block(
    edges: _Edges, fast_measure: bool, x: Array, gy: Array, gx: Array, sums: _Sums
) -> None:
    """Add a block of samples to `gx` and `sums`."""
    (rx, ry, _), gates = edges.run(x)
    if fast_measure:
        radius = np.sqrt(rx * rx + ry * ry)
        gy = gy * _divide_or_zero(np.sqrt(1 + radius), 2 * radius)
    # The loss's derivatives by a rotation about each axis, carried back through the gates.
    adjoint = [gy * ry, -gy * rx, np.zeros_like(gy)]
    for gate in reversed(gates):
        by_angle = adjoint[gate.axis]
        if gate.by_data:
            by_u = _divide_or_zero(-by_angle, gate.sine) if edges.ansatz.arccos else by_angle
            by_x = by_u
            if edges.affine:
                w, _ = edges.affine
                sums.w[gate.slot] += (by_u * x).sum(axis=0)
                sums.b[gate.slot] += by_u.sum(axis=0)
                by_x = by_u * w[gate.slot]
            gx += by_x.sum(axis=1)
        else:
            sums.theta[gate.slot] += by_angle.sum(axis=0)
        _rotate(adjoint, gate.axis, gate.cosine, -gate.sine)


def _per_group(edges: Array, group: Group, like: Array) -> Array:
    """The reverse of `per_edge`: the sum over the edges that share each entry."""
    count, outputs, inputs = edges.shape
    rows, columns = group
    padded = np.pad(edges, ((0, 0), (0, -outputs % rows), (0, -inputs % columns)))
    tiled = padded.reshape(count, -1, rows, padded.shape[2] // columns, columns)
    total = tiled.sum(axis=(1, 3))
    return np.ascontiguousarray(total.transpose(1, 2, 0), like.dtype).reshape(like.shape)
