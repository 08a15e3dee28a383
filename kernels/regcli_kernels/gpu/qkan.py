"""QKAN's one-qubit circuits, forward and backward.

The qubit is its Bloch vector, three reals, and a gate rotates it about x, y or z (axis 0, 1 or 2;
a negative axis stands for no gate). A rotation is held as its angle's cosine and sine.

A circuit starts with the trainable gates about the axes FIRST and SECOND. Each of its ROUNDS then
has a data gate about DATA, and two more trainable gates. The data gate's angle is x, or with PRE
`w x + b`. Where DATA is FIRST, the data gate and the gate after it are merged into one rotation.

A lane keeps the parameters of its edges in registers and walks through a chunk of the samples. The
backward pass runs the circuit again and carries one vector back through it, so no state is stored.
Gradients leave as partial sums, which `total_kernel` adds in a fixed order.
"""

import triton
import triton.language as tl

from regcli_kernels.gpu.approximate import COMPILED
from regcli_kernels.gpu.vec3 import Tuple, Vec

# The special-function unit is good to 5e-7 within half a turn, so whole turns are taken off first:
# adding 1.5 * 2^23 rounds to an integer, and 2 pi is subtracted in two parts.
_COSINE_AND_SINE = tl.constexpr("""{
    .reg .f32 turns, rest;
    fma.rn.f32 turns, $2, 0f3E22F983, 0f4B400000;
    sub.rn.f32 turns, turns, 0f4B400000;
    fma.rn.f32 rest, turns, 0fC0C90FDB, $2;
    fma.rn.f32 rest, turns, 0f343BBD2E, rest;
    cos.approx.ftz.f32 $0, rest;
    sin.approx.ftz.f32 $1, rest;
}""")


@triton.jit
def _load(pointer: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """An array of uint16 holds the bits of bfloat16, which are widened to float32."""
    value = tl.load(pointer, mask, other=0)
    if value.dtype == tl.uint16:
        value = (value.to(tl.uint32) << 16).to(tl.float32, bitcast=True)
    return value


@triton.jit
def _store(pointer: tl.tensor, value: tl.tensor, mask: tl.tensor) -> None:
    """Into uint16, float32 is rounded to the nearest bfloat16, with ties to even."""
    if pointer.dtype.element_ty == tl.uint16:
        bits = value.to(tl.uint32, bitcast=True)
        is_number = value == value
        rounded = (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16
        value = tl.where(is_number, rounded, 0x7FC0).to(tl.uint16)
    tl.store(pointer, value, mask)


@triton.jit
def _rotation(angle: tl.tensor) -> Tuple:
    if COMPILED and angle.dtype == tl.float32:
        cosine, sine = tl.inline_asm_elementwise(
            _COSINE_AND_SINE, "=f,=f,f", [angle], (tl.float32, tl.float32), is_pure=True, pack=1
        )
    else:
        cosine = tl.cos(angle)
        sine = tl.sin(angle)
    return cosine, sine


@triton.jit
def _complex_product(a: Tuple, b: Tuple) -> Tuple:
    """Composes two rotations, or rotates the plane vector `a` by `b`."""
    return a[0] * b[0] - a[1] * b[1], a[1] * b[0] + a[0] * b[1]


@triton.jit
def _rotate(vector: Vec, rotation: Tuple, AXIS: tl.constexpr, INVERSE: tl.constexpr = False) -> Vec:
    cosine, sine = rotation
    x, y, z = vector
    if INVERSE:
        sine = sine * -1.0
    if AXIS == 0:
        y, z = _complex_product((y, z), (cosine, sine))
    if AXIS == 1:
        z, x = _complex_product((z, x), (cosine, sine))
    if AXIS == 2:
        x, y = _complex_product((x, y), (cosine, sine))
    return x, y, z


@triton.jit
def _rsqrt_or_zero(square: tl.tensor) -> tl.tensor:
    """0 at 0, so that a kink gives no gradient."""
    return tl.where(square > 1e-30, tl.rsqrt(square), 0.0)


@triton.jit
def _measure(state: Vec, FAST: tl.constexpr) -> tl.tensor:
    """|psi0|^2 - |psi1|^2, which is the state's z; or if FAST, |psi0| - |psi1|."""
    y = state[2]
    if FAST:
        square = state[0] * state[0] + state[1] * state[1]
        y *= tl.rsqrt(1.0 + square * _rsqrt_or_zero(square))
    return y


@triton.jit
def _measure_backward(state: Vec, grad_y: tl.tensor, FAST: tl.constexpr) -> Vec:
    """The loss's derivatives by a further rotation of the final state about each axis."""
    if FAST:
        square = state[0] * state[0] + state[1] * state[1]
        inverse_radius = _rsqrt_or_zero(square)
        one_plus_radius = 1.0 + square * inverse_radius
        grad_y *= 0.5 * inverse_radius * one_plus_radius * tl.rsqrt(one_plus_radius)
    return grad_y * state[1], grad_y * state[0] * -1.0, tl.zeros_like(grad_y)


@triton.jit
def _load_edge(
    theta_ptr: tl.tensor,
    w_ptr: tl.tensor,
    b_ptr: tl.tensor,
    mask: tl.tensor,
    FIRST: tl.constexpr,
    SECOND: tl.constexpr,
    DATA: tl.constexpr,
    ROUNDS: tl.constexpr,
    PRE: tl.constexpr,
) -> Tuple:
    """What a circuit needs that does not depend on x.

    That is the state before the first data gate, the slopes and the offsets of the data gates'
    angles, and the rotations of the gates about FIRST and about SECOND.
    """
    WIDTH: tl.constexpr = 1 + (SECOND >= 0)  # thetas to a round
    zero = tl.zeros_like(_load(theta_ptr, mask))
    slopes, offsets = (), ()
    for k in tl.static_range(ROUNDS):
        slope = zero + 1.0
        offset = zero
        if PRE:
            slope = _load(w_ptr + k, mask)
            offset = _load(b_ptr + k, mask)
            if DATA == FIRST:
                offset += _load(theta_ptr + (k + 1) * WIDTH, mask)
        slopes += (slope,)
        offsets += (offset,)

    firsts, seconds = (), ()
    if FIRST < 0:
        # The `real` ansatz: all rounds make one rotation, by the sum of their angles less their
        # thetas. Each round reverses its sign.
        SIGN: tl.constexpr = 1 - ROUNDS % 2 * 2
        slope = zero
        offset = zero
        for k in tl.static_range(ROUNDS):
            slope += slopes[k]
            offset += offsets[k] - _load(theta_ptr + k, mask)
        slopes = (slope * SIGN,)
        offsets = (offset * SIGN,)
        firsts = ((zero, zero), (zero, zero))  # never applied
        seconds = firsts
    else:
        for k in tl.static_range(ROUNDS + 1):
            firsts += (_rotation(_load(theta_ptr + k * WIDTH, mask)),)
            seconds += (_rotation(_load(theta_ptr + k * WIDTH + WIDTH - 1, mask)),)
    state = _rotate((zero + 1.0, zero, zero), firsts[0], FIRST)  # type: ignore[misc]
    state = _rotate(state, seconds[0], SECOND)  # type: ignore[misc]
    return state, slopes, offsets, firsts, seconds


@triton.jit
def _forward(
    edge: Tuple,
    x: tl.tensor,
    FIRST: tl.constexpr,
    SECOND: tl.constexpr,
    DATA: tl.constexpr,
    ARCCOS: tl.constexpr,
    STEPS: tl.constexpr,
    PRE: tl.constexpr,
) -> tuple[Vec, Tuple]:
    """The final state, and the rotations of the data gates."""
    state, slopes, offsets, firsts, seconds = edge
    data_gates = ()
    for k in tl.static_range(STEPS):
        u = x  # without PRE, one sine and cosine serve every round and output
        if PRE or FIRST < 0:
            u = slopes[k] * x + offsets[k]
        if ARCCOS:
            sine_squared = (1.0 - u) * (1.0 + u)
            gate = u, sine_squared * _rsqrt_or_zero(sine_squared)
        else:
            gate = _rotation(u)
        if DATA == FIRST and not PRE:  # with PRE, the offset holds that gate's angle
            gate = _complex_product(gate, firsts[k + 1])
        state = _rotate(state, gate, DATA)
        if DATA != FIRST:
            state = _rotate(state, firsts[k + 1], FIRST)
        state = _rotate(state, seconds[k + 1], SECOND)
        data_gates += (gate,)
    return state, data_gates


@triton.jit
def _backward(
    edge: Tuple,
    x: tl.tensor,
    data_gates: Tuple,
    adjoint: Vec,
    sums: Tuple,
    FIRST: tl.constexpr,
    SECOND: tl.constexpr,
    DATA: tl.constexpr,
    ARCCOS: tl.constexpr,
    STEPS: tl.constexpr,
) -> tuple[tl.tensor, Tuple]:
    """The gradient of x, and `sums` with these samples added.

    `adjoint` is rotated back through the gates. The gradient of a gate's angle is its component
    along that gate's axis. `sums` holds the gradients of the edge's slopes, offsets, first gates
    and second gates.
    """
    _, slopes, _, firsts, seconds = edge
    slope_sums, offset_sums, first_sums, second_sums = sums
    grad_x = tl.zeros_like(adjoint[0])
    grad_slopes, grad_offsets, grad_firsts, grad_seconds = (), (), (), ()
    for k in tl.static_range(STEPS, -1, -1):
        grad_seconds = (second_sums[k] + adjoint[SECOND % 3],) + grad_seconds
        adjoint = _rotate(adjoint, seconds[k], SECOND, True)
        grad_firsts = (first_sums[k] + adjoint[FIRST % 3],) + grad_firsts
        if k > 0:
            if DATA != FIRST:
                adjoint = _rotate(adjoint, firsts[k], FIRST, True)
            gate = data_gates[k - 1]
            grad_u = adjoint[DATA]
            if ARCCOS:
                grad_u *= -_rsqrt_or_zero(gate[1] * gate[1])
            grad_x += grad_u * slopes[k - 1]
            grad_slopes = (slope_sums[k - 1] + grad_u * x,) + grad_slopes
            grad_offsets = (offset_sums[k - 1] + grad_u,) + grad_offsets
            adjoint = _rotate(adjoint, gate, DATA, True)
    return grad_x, (grad_slopes, grad_offsets, grad_firsts, grad_seconds)


@triton.jit
def _store_sums(
    pointer: tl.tensor,
    edges: tl.tensor,
    mask: tl.tensor,
    sums: Tuple,
    FIRST: tl.constexpr,
    SECOND: tl.constexpr,
    DATA: tl.constexpr,
    ROUNDS: tl.constexpr,
    PRE: tl.constexpr,
) -> None:
    """Write one plane of `edges` values for each of an edge's thetas, then each w, then each b."""
    grad_slopes, grad_offsets, grad_firsts, grad_seconds = sums
    grad_theta, grad_w, grad_b = (), (), ()
    if FIRST < 0:
        SIGN: tl.constexpr = 1 - ROUNDS % 2 * 2
        for _ in tl.static_range(ROUNDS):
            grad_theta += (grad_offsets[0] * -SIGN,)
            grad_w += (grad_slopes[0] * SIGN,)
            grad_b += (grad_offsets[0] * SIGN,)
    else:
        grad_w = grad_slopes
        grad_b = grad_offsets
        for k in tl.static_range(ROUNDS + 1):
            if DATA == FIRST and k > 0:
                grad_theta += (grad_offsets[k - 1],)
            else:
                grad_theta += (grad_firsts[k],)
            if SECOND >= 0:
                grad_theta += (grad_seconds[k],)
    planes = grad_theta
    if PRE:
        planes = grad_theta + grad_w + grad_b
    for k in tl.static_range(len(planes)):
        tl.store(pointer + k * edges, tl.sum(planes[k], 0, keep_dims=True), mask)


@triton.jit
def circuit_kernel(
    x_ptr: tl.tensor,
    theta_ptr: tl.tensor,
    w_ptr: tl.tensor,
    b_ptr: tl.tensor,
    y_ptr: tl.tensor,
    x_parts_ptr: tl.tensor,
    parts_ptr: tl.tensor,
    batch: tl.tensor,
    chunk: tl.tensor,
    outputs: tl.tensor,
    inputs: tl.tensor,
    theta_rows: tl.tensor,
    theta_columns: tl.tensor,
    w_rows: tl.tensor,
    w_columns: tl.tensor,
    FIRST: tl.constexpr,
    SECOND: tl.constexpr,
    DATA: tl.constexpr,
    ARCCOS: tl.constexpr,
    ROUNDS: tl.constexpr,
    THETAS: tl.constexpr,
    PRE: tl.constexpr,
    FAST: tl.constexpr,
    BACKWARD: tl.constexpr,
    SAMPLES: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Write y; or, if BACKWARD, read the loss's gradient from there and write partial sums.

    A program takes a tile of ROWS outputs by COLUMNS inputs, and `chunk` samples, SAMPLES at a
    time. `x_parts` is (rows of tiles, batch, inputs), and `parts` is (chunks, an edge's
    parameters, outputs, inputs).
    """
    STEPS: tl.constexpr = 1 if FIRST < 0 else ROUNDS
    tiles_across = tl.cdiv(inputs, COLUMNS)
    tiles_down = tl.cdiv(outputs, ROWS)
    program = tl.program_id(0)
    tile_row = program // tiles_across % tiles_down
    chunk_index = (program // (tiles_across * tiles_down)).to(tl.int64)
    row = tile_row * ROWS + tl.arange(0, ROWS)[None, :, None]
    column = program % tiles_across * COLUMNS + tl.arange(0, COLUMNS)[None, None, :]
    edges = outputs.to(tl.int64) * inputs
    edge_index = row * inputs + column
    exists = (row < outputs) & (column < inputs)
    theta_at = (row % theta_rows * theta_columns + column % theta_columns).to(tl.int64) * THETAS
    w_at = (row % w_rows * w_columns + column % w_columns).to(tl.int64) * ROUNDS
    edge = _load_edge(
        theta_ptr + theta_at, w_ptr + w_at, b_ptr + w_at, exists, FIRST, SECOND, DATA, ROUNDS, PRE
    )

    lane = tl.arange(0, SAMPLES)[:, None, None]
    sample = chunk_index * chunk + lane
    remaining = tl.minimum(chunk, batch - chunk_index * chunk).to(tl.int32)
    x_at = sample * inputs + column
    own_y_ptr = y_ptr + sample * edges + edge_index
    x = _load(x_ptr + x_at, (lane < remaining) & (column < inputs))
    if BACKWARD:
        grad_y = _load(own_y_ptr, (lane < remaining) & exists)
        # There are STEPS data gates, and one more of each trainable gate.
        zero = tl.zeros_like(grad_y)
        zeros = ()
        for _ in tl.static_range(STEPS):
            zeros += (zero,)
        sums = zeros, zeros, zeros + (zero,), zeros + (zero,)
        x_parts_ptr += tile_row * batch * inputs
    while remaining > 0:
        # The next pass's loads are issued first, so that the arithmetic hides their latency.
        next_x_ptr = x_ptr + x_at + SAMPLES * inputs
        next_x = _load(next_x_ptr, (lane + SAMPLES < remaining) & (column < inputs))
        if BACKWARD:
            next_grad_y = _load(own_y_ptr + SAMPLES * edges, (lane + SAMPLES < remaining) & exists)
        state, data_gates = _forward(edge, x, FIRST, SECOND, DATA, ARCCOS, STEPS, PRE)
        if BACKWARD:
            adjoint = _measure_backward(state, grad_y, FAST)
            grad_x, sums = _backward(
                edge, x, data_gates, adjoint, sums, FIRST, SECOND, DATA, ARCCOS, STEPS
            )
            x_part_ptr = x_parts_ptr + x_at
            x_part = tl.sum(grad_x, 1, keep_dims=True)
            tl.store(x_part_ptr, x_part, (lane < remaining) & (column < inputs))
            grad_y = next_grad_y
        else:
            _store(own_y_ptr, _measure(state, FAST), (lane < remaining) & exists)
        x = next_x
        remaining -= SAMPLES
        x_at += SAMPLES * inputs
        own_y_ptr += SAMPLES * edges
    if BACKWARD:
        parts_ptr += chunk_index * (THETAS + 2 * ROUNDS * PRE) * edges
        _store_sums(parts_ptr + edge_index, edges, exists, sums, FIRST, SECOND, DATA, ROUNDS, PRE)


@triton.jit
def total_kernel(
    parts_ptr: tl.tensor,
    out_ptr: tl.tensor,
    parts: tl.tensor,
    stride: tl.tensor,
    planes: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    group_rows: tl.tensor,
    group_columns: tl.tensor,
    GROUPED: tl.constexpr,
    TERMS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Add up `parts` arrays of (planes, rows, columns), `stride` apart, into (group, planes).

    If GROUPED, the edges share a smaller group of parameters, and its repeats are added up too.
    """
    index = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)[None, :]
    entries = group_rows * group_columns
    plane = index // entries
    entry = index % entries
    exists = index < planes * entries
    repeats_down = tl.cdiv(rows, group_rows)
    repeats_across = tl.cdiv(columns, group_columns)
    total = tl.zeros((TERMS, BLOCK), out_ptr.dtype.element_ty)
    done = 0
    while done < parts * repeats_down * repeats_across:
        term = done + tl.arange(0, TERMS).to(tl.int64)[:, None]
        if GROUPED:
            row = entry // group_columns + term // repeats_across % repeats_down * group_rows
            column = entry % group_columns + term % repeats_across * group_columns
            part = term // (repeats_across * repeats_down)
            source = (plane * rows + row) * columns + column
            mask = exists & (row < rows) & (column < columns)
        else:
            part = term
            source = index
            mask = exists
        total += tl.load(parts_ptr + part * stride + source, mask & (part < parts), other=0)
        done += TERMS
    tl.store(out_ptr + entry * planes + plane, tl.sum(total, 0, keep_dims=True), exists)
