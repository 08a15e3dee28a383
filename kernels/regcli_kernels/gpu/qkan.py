"""QKAN's one-qubit circuits, forward and backward.

A lane keeps its edges' parameters in registers and walks through a chunk of the samples. A circuit is a set of fixed
gates about the axes FIRST and SECOND and then, in each round, a gate by the data about DATA and another such set.
Where DATA is FIRST, the two neighbours are one turn. The backward pass runs the circuit again and carries one vector
back through it, so no state is stored. Gradients leave as partial sums, which `total_kernel` adds in a fixed order.
"""

import triton
import triton.language as tl

from regcli_kernels.gpu.qkan_gates import (
    inverse_root,
    joined,
    load,
    measured,
    store,
    torque,
    turn_of,
    turned,
)
from regcli_kernels.gpu.vec3 import Tuple, Vec


@triton.jit
def _edge(
    theta_ptr: tl.tensor, w_ptr: tl.tensor, b_ptr: tl.tensor, mask: tl.tensor, FIRST: tl.constexpr,
    SECOND: tl.constexpr, DATA: tl.constexpr, ROUNDS: tl.constexpr, PRE: tl.constexpr,
) -> Tuple:  # fmt: skip
    """The state before the first data; the slopes and offsets of the data's angles; the first and second gates."""
    WIDTH: tl.constexpr = 1 + (SECOND >= 0)
    zero = tl.zeros_like(load(theta_ptr, mask))
    slopes, offsets, firsts, seconds = (), (), (), ()
    for k in tl.static_range(ROUNDS):
        slope, offset = zero + 1.0, zero
        if PRE:
            slope, offset = load(w_ptr + k, mask), load(b_ptr + k, mask)
            if DATA == FIRST:
                offset += load(theta_ptr + (k + 1) * WIDTH, mask)
        slopes, offsets = slopes + (slope,), offsets + (offset,)
    if (
        FIRST < 0
    ):  # `real`: all rounds are one turn, by the sum of u - theta, which each round reverses
        slope, offset = zero, zero
        for k in tl.static_range(ROUNDS):
            slope, offset = slope + slopes[k], offset + (offsets[k] - load(theta_ptr + k, mask))
        slopes, offsets = (slope * (1 - ROUNDS % 2 * 2),), (offset * (1 - ROUNDS % 2 * 2),)
        firsts, seconds = ((zero, zero), (zero, zero)), ((zero, zero), (zero, zero))
    else:
        for k in tl.static_range(ROUNDS + 1):
            firsts += (turn_of(load(theta_ptr + k * WIDTH, mask)),)
            seconds += (turn_of(load(theta_ptr + k * WIDTH + WIDTH - 1, mask)),)
    start = turned(turned((zero + 1.0, zero, zero), firsts[0], FIRST), seconds[0], SECOND)  # type: ignore[misc]
    return start, slopes, offsets, firsts, seconds


@triton.jit
def _forward(
    edge: Tuple, x: tl.tensor, FIRST: tl.constexpr, SECOND: tl.constexpr, DATA: tl.constexpr, ARCCOS: tl.constexpr,
    STEPS: tl.constexpr, PRE: tl.constexpr,
) -> tuple[Vec, Tuple]:  # fmt: skip
    """The last state, and the data's turns."""
    r, slopes, offsets, firsts, seconds = edge
    turns = ()
    for k in tl.static_range(STEPS):
        u = x  # its sine then serves every round and output
        if PRE or FIRST < 0:
            u = slopes[k] * x + offsets[k]
        if ARCCOS:
            square = (1.0 - u) * (1.0 + u)
            turn = u, square * inverse_root(square)
        else:
            turn = turn_of(u)
        if DATA == FIRST and not PRE:
            turn = joined(turn, firsts[k + 1])
        r = turned(r, turn, DATA)
        if DATA != FIRST:
            r = turned(r, firsts[k + 1], FIRST)
        r = turned(r, seconds[k + 1], SECOND)
        turns += (turn,)
    return r, turns


@triton.jit
def _backward(
    edge: Tuple, x: tl.tensor, turns: Tuple, m: Vec, sums: Tuple, FIRST: tl.constexpr, SECOND: tl.constexpr,
    DATA: tl.constexpr, ARCCOS: tl.constexpr, STEPS: tl.constexpr,
) -> tuple[tl.tensor, Tuple]:  # fmt: skip
    """The derivative by x, and `sums` with these samples added. A gate's derivative is m's part along its axis.

    `sums` holds the derivatives by the edge's slopes, offsets, first gates and second gates.
    """
    _, slopes, _, firsts, seconds = edge
    by_x, by_slope, by_offset, by_first, by_second = tl.zeros_like(m[0]), (), (), (), ()
    for k in tl.static_range(STEPS, -1, -1):
        by_second = (sums[3][k] + m[SECOND % 3],) + by_second
        m = turned(m, seconds[k], SECOND, True)
        by_first = (sums[2][k] + m[FIRST % 3],) + by_first
        if k > 0:
            if DATA != FIRST:
                m = turned(m, firsts[k], FIRST, True)
            by_u = m[DATA]
            if ARCCOS:
                by_u *= -inverse_root(turns[k - 1][1] * turns[k - 1][1])
            by_x += by_u * slopes[k - 1]
            by_slope, by_offset = (
                (sums[0][k - 1] + by_u * x,) + by_slope,
                (sums[1][k - 1] + by_u,) + by_offset,
            )
            m = turned(m, turns[k - 1], DATA, True)
    return by_x, (by_slope, by_offset, by_first, by_second)


@triton.jit
def _store_sums(
    pointer: tl.tensor, edges: tl.tensor, mask: tl.tensor, sums: Tuple, FIRST: tl.constexpr, SECOND: tl.constexpr,
    DATA: tl.constexpr, ROUNDS: tl.constexpr, PRE: tl.constexpr,
) -> None:  # fmt: skip
    """One plane of `edges` for each of an edge's thetas, then of its w and of its b."""
    by_slope, by_offset, by_first, by_second = sums
    by_theta, by_w, by_b = (), (), ()
    if FIRST < 0:
        SIGN: tl.constexpr = 1 - ROUNDS % 2 * 2
        for _ in tl.static_range(ROUNDS):
            by_theta += (by_offset[0] * -SIGN,)
            by_w, by_b = by_w + (by_slope[0] * SIGN,), by_b + (by_offset[0] * SIGN,)
    else:
        by_w, by_b = by_slope, by_offset
        for k in tl.static_range(ROUNDS + 1):
            if DATA == FIRST and k > 0:
                by_theta += (by_offset[k - 1],)
            else:
                by_theta += (by_first[k],)
            if SECOND >= 0:
                by_theta += (by_second[k],)
    planes = by_theta
    if PRE:
        planes = by_theta + by_w + by_b
    for k in tl.static_range(len(planes)):
        tl.store(pointer + k * edges, tl.sum(planes[k], 0, keep_dims=True), mask)


@triton.jit
def circuit_kernel(
    x_ptr: tl.tensor, theta_ptr: tl.tensor, w_ptr: tl.tensor, b_ptr: tl.tensor, y_ptr: tl.tensor,
    x_parts_ptr: tl.tensor, parts_ptr: tl.tensor, batch: tl.tensor, chunk: tl.tensor, outputs: tl.tensor,
    inputs: tl.tensor, theta_rows: tl.tensor, theta_columns: tl.tensor, w_rows: tl.tensor, w_columns: tl.tensor,
    FIRST: tl.constexpr, SECOND: tl.constexpr, DATA: tl.constexpr, ARCCOS: tl.constexpr, ROUNDS: tl.constexpr,
    THETAS: tl.constexpr, PRE: tl.constexpr, FAST: tl.constexpr, BACKWARD: tl.constexpr, SAMPLES: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    """Writes y; or, if BACKWARD, reads the loss's gradient there and writes partial sums.

    `x_parts` is (tiles of outputs, batch, inputs), and `parts` is (chunks, an edge's parameters, outputs, inputs).
    """
    STEPS: tl.constexpr = 1 if FIRST < 0 else ROUNDS
    across, down, program = tl.cdiv(inputs, COLUMNS), tl.cdiv(outputs, ROWS), tl.program_id(0)
    band, part = program // across % down, (program // (across * down)).to(tl.int64)
    o = band * ROWS + tl.arange(0, ROWS)[None, :, None]
    i = program % across * COLUMNS + tl.arange(0, COLUMNS)[None, None, :]
    edges, at, exists = outputs.to(tl.int64) * inputs, o * inputs + i, (o < outputs) & (i < inputs)
    theta_at = (o % theta_rows * theta_columns + i % theta_columns).to(tl.int64) * THETAS
    w_at = (o % w_rows * w_columns + i % w_columns).to(tl.int64) * ROUNDS
    edge = _edge(
        theta_ptr + theta_at, w_ptr + w_at, b_ptr + w_at, exists, FIRST, SECOND, DATA, ROUNDS, PRE
    )

    ahead = tl.arange(0, SAMPLES)[:, None, None]
    n, left = part * chunk + ahead, tl.minimum(chunk, batch - part * chunk).to(tl.int32)
    x_at, y_at = n * inputs + i, y_ptr + n * edges + at
    x = load(x_ptr + x_at, (ahead < left) & (i < inputs))
    if BACKWARD:
        gy = load(y_at, (ahead < left) & exists)
        zeros = (tl.zeros_like(gy),)
        for _ in tl.static_range(STEPS):
            some, zeros = zeros, zeros + (zeros[0],)
        sums = some, some, zeros, zeros
        x_parts_ptr += band * batch * inputs
    while left > 0:  # each pass asks for the next one's data before it computes
        next_x = load(x_ptr + x_at + SAMPLES * inputs, (ahead + SAMPLES < left) & (i < inputs))
        if BACKWARD:
            next_gy = load(y_at + SAMPLES * edges, (ahead + SAMPLES < left) & exists)
        r, turns = _forward(edge, x, FIRST, SECOND, DATA, ARCCOS, STEPS, PRE)
        if BACKWARD:
            by_x, sums = _backward(
                edge, x, turns, torque(r, gy, FAST), sums, FIRST, SECOND, DATA, ARCCOS, STEPS
            )
            tl.store(
                x_parts_ptr + x_at, tl.sum(by_x, 1, keep_dims=True), (ahead < left) & (i < inputs)
            )
            gy = next_gy
        else:
            store(y_at, measured(r, FAST), (ahead < left) & exists)
        x, left = next_x, left - SAMPLES
        x_at, y_at = x_at + SAMPLES * inputs, y_at + SAMPLES * edges
    if BACKWARD:
        parts_ptr += part * (THETAS + 2 * ROUNDS * PRE) * edges
        _store_sums(parts_ptr + at, edges, exists, sums, FIRST, SECOND, DATA, ROUNDS, PRE)


@triton.jit
def total_kernel(
    parts_ptr: tl.tensor, out_ptr: tl.tensor, parts: tl.tensor, stride: tl.tensor,
    planes: tl.tensor, rows: tl.tensor, columns: tl.tensor, group_rows: tl.tensor, group_columns: tl.tensor,
    GROUPED: tl.constexpr, TERMS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """Add up `parts` arrays of (planes, rows, columns), `stride` apart, into (group, planes)."""
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)[None, :]
    entries = group_rows * group_columns
    plane, entry, wanted = at // entries, at % entries, at < planes * entries
    down, across = tl.cdiv(rows, group_rows), tl.cdiv(columns, group_columns)
    total, done = tl.zeros((TERMS, BLOCK), out_ptr.dtype.element_ty), 0
    while done < parts * down * across:
        part, source, mask = done + tl.arange(0, TERMS).to(tl.int64)[:, None], at, wanted
        if GROUPED:
            row = entry // group_columns + part // across % down * group_rows
            column = entry % group_columns + part % across * group_columns
            part, source = part // (across * down), (plane * rows + row) * columns + column
            mask = wanted & (row < rows) & (column < columns)
        total += tl.load(parts_ptr + part * stride + source, mask & (part < parts), other=0)
        done += TERMS
    tl.store(out_ptr + entry * planes + plane, tl.sum(total, 0, keep_dims=True), wanted)
