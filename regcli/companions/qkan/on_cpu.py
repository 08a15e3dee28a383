"""The circuits in NumPy, a block of samples at a time. A qubit is a unit vector, and a gate turns it about an axis."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from regcli.backends.threads import in_parallel
from regcli.companions.qkan.circuit import Circuit, spread
from regcli.core.arrays import Array, blocks

_BLOCK = 1 << 16  # outputs at a time, so that the temporaries stay in cache
_MOST_PARTS = 32  # of the samples; each has its own sums
Vector = list[Any]


class _Gate(NamedTuple):
    axis: int
    cosine: Array
    sine: Array
    slot: int  # the index among an edge's thetas; for a gate by the data, its round
    by_data: bool = False


def _turn(r: Vector, axis: int, cosine: Array, sine: Array) -> None:
    p, q = (axis + 1) % 3, (axis + 2) % 3
    r[p], r[q] = r[p] * cosine - r[q] * sine, r[p] * sine + r[q] * cosine


def _over(top: Any, bottom: Array) -> Array:
    """0 where `bottom` is, so that a kink gives no gradient."""
    return top / np.where(bottom > 1e-15, bottom, np.inf)


class _Edges:
    """The parameters of every edge, with all that does not depend on the sample worked out."""

    def __init__(self, circuit: Circuit, theta: Array, pre: Sequence[Array]) -> None:
        self.ansatz, self.sign = circuit.ansatz, (-1) ** circuit.rounds
        angles = spread(theta, circuit.theta_group, circuit)
        self.lines = (
            [spread(values, circuit.w_group, circuit) for values in pre] if circuit.w_group else []
        )
        self.steps, self.fixed = circuit.rounds, []
        if self.ansatz.sinusoid:  # one turn, by the sum of u - theta, which each round reverses
            w, b = self.lines or (np.ones_like(angles), np.zeros_like(angles))
            self.steps, self.lines = (
                1,
                [self.sign * part.sum(axis=0, keepdims=True) for part in (w, b - angles)],
            )
        else:
            axes = (self.ansatz.first, self.ansatz.second)
            self.fixed = [
                _Gate(axes[k % self.ansatz.width], np.cos(a), np.sin(a), k)
                for k, a in enumerate(angles)
            ]

    def run(self, x: Array) -> tuple[Vector, list[_Gate]]:
        """The last state for x of (samples, 1, inputs), and the gates that led to it."""
        width = self.ansatz.width
        gates = self.fixed[:width]
        for k in range(self.steps):
            if self.lines or k == 0:
                u = self.lines[0][k] * x + self.lines[1][k] if self.lines else x
                turn = (
                    (u, np.sqrt(np.maximum((1 - u) * (1 + u), 0)))
                    if self.ansatz.arccos
                    else (np.cos(u), np.sin(u))
                )
            gates += [
                _Gate(self.ansatz.data, *turn, k, True),
                *self.fixed[(k + 1) * width : (k + 2) * width],
            ]
        r = [x.dtype.type(part) for part in (1, 0, 0)]
        for gate in gates:
            _turn(r, gate.axis, gate.cosine, gate.sine)
        return r, gates


def _samples_per_block(circuit: Circuit) -> int:
    return max(_BLOCK // (circuit.shape[1] * circuit.shape[2]), 1)


def forward(circuit: Circuit, x: Array, theta: Array, *pre: Array) -> Array:
    edges, y = _Edges(circuit, theta, pre), np.empty(circuit.shape, x.dtype)

    def fill(some: slice) -> None:
        (rx, ry, rz), _ = edges.run(x[some, None])
        y[some] = rz / np.sqrt(1 + np.sqrt(rx * rx + ry * ry)) if circuit.fast else rz

    in_parallel(fill, blocks(len(x), _samples_per_block(circuit)))
    return y


def backward(circuit: Circuit, gy: Array, x: Array, theta: Array, *pre: Array) -> list[Array]:
    """The gradients by x, theta and, if they are given, w and b."""
    edges, gx, block = (
        _Edges(circuit, theta, pre),
        np.zeros(x.shape, x.dtype),
        _samples_per_block(circuit),
    )

    def part_sums(part: slice) -> list[Array]:
        sums = [
            np.zeros((count, *circuit.shape[1:]))
            for count in (circuit.thetas, edges.steps, edges.steps)
        ]
        for some in blocks(part.stop - part.start, block):
            _add_block(
                edges, circuit.fast, x[part][some, None], gy[part][some], gx[part][some], sums
            )
        return sums

    parts = list(blocks(len(x), max(-(-len(x) // _MOST_PARTS), block))) or [slice(0, 0)]
    by_theta, by_w, by_b = (
        np.sum(each, axis=0) for each in zip(*in_parallel(part_sums, parts), strict=True)
    )
    if circuit.ansatz.sinusoid:
        by_theta, by_w, by_b = (
            edges.sign * each.repeat(circuit.rounds, axis=0) for each in (-by_b, by_w, by_b)
        )
    found = [gx, _gathered(by_theta, circuit.theta_group, theta)]
    return found + [
        _gathered(each, circuit.w_group, pre[0]) for each in (by_w, by_b) if circuit.w_group
    ]


def _add_block(
    edges: _Edges, fast: bool, x: Array, gy: Array, gx: Array, sums: list[Array]
) -> None:
    """m holds the loss's derivatives by a turn about each axis, and is carried back through the gates."""
    (rx, ry, _), gates = edges.run(x)
    if fast:
        radius = np.sqrt(rx * rx + ry * ry)
        gy = gy * _over(np.sqrt(1 + radius), 2 * radius)
    m, (by_theta, by_w, by_b) = [gy * ry, -gy * rx, np.zeros_like(gy)], sums
    for gate in reversed(gates):
        by_angle = m[gate.axis]
        if not gate.by_data:
            by_theta[gate.slot] += by_angle.sum(axis=0)
        else:
            by_u = _over(-by_angle, gate.sine) if edges.ansatz.arccos else by_angle
            if edges.lines:
                by_w[gate.slot] += (by_u * x).sum(axis=0)
                by_b[gate.slot] += by_u.sum(axis=0)
                by_u = by_u * edges.lines[0][gate.slot]
            gx += by_u.sum(axis=1)
        _turn(m, gate.axis, gate.cosine, -gate.sine)


def _gathered(planes: Array, group: tuple[int, int], like: Array) -> Array:
    """The reverse of `spread`: the sum over the edges that share each entry."""
    count, outputs, inputs = planes.shape
    padded = np.pad(planes, ((0, 0), (0, -outputs % group[0]), (0, -inputs % group[1])))
    total = padded.reshape(count, -1, group[0], padded.shape[2] // group[1], group[1]).sum(
        axis=(1, 3)
    )
    return np.ascontiguousarray(total.transpose(1, 2, 0), like.dtype).reshape(like.shape)
