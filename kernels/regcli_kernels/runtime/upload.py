"""A lane's share of an upload, with no Python between its pieces, and with stores that go around the caches."""

from __future__ import annotations

from typing import Any

from llvmlite import ir

from regcli_kernels.cpu.vec3 import Array
from regcli_kernels.runtime.cpu_loop import instruction, loop

LINE = 64  # bytes
TAKEN, STATUS = range(
    2
)  # words that the lanes share: how many pieces are taken, and the driver's error
_WORD = ir.IntType(64)


@instruction
def _call(builder: Any, function: Any, *words: Any) -> Any:
    pointer = builder.inttoptr(
        function, ir.FunctionType(ir.IntType(32), [_WORD] * len(words)).as_pointer()
    )
    return builder.sext(builder.call(pointer, words), _WORD)


@instruction
def _count_up(builder: Any, address: Any) -> Any:
    return builder.atomic_rmw(
        "add", builder.inttoptr(address, _WORD.as_pointer()), _WORD(1), "monotonic"
    )


@instruction
def _copy_line(builder: Any, to: Any, source: Any) -> Any:
    line = ir.VectorType(_WORD, LINE // 8).as_pointer()
    store = builder.store(
        builder.load(builder.inttoptr(source, line), align=1),
        builder.inttoptr(to, line),
        align=LINE,
    )
    store.set_metadata("nontemporal", builder.module.add_metadata([ir.IntType(32)(1)]))
    return to


@instruction
def _once_stored(builder: Any, address: Any) -> Any:
    """The same address, after every earlier store has reached memory."""
    builder.fence("seq_cst")
    return address


@loop
def send(
    pieces: Array, shared: Array, buffers: Array, events: Array, stream: int, functions: Array
) -> None:
    """A piece is a device address, a host address and a size. `buffers` are addresses that `LINE` divides.

    `functions` are those of memmove, cuEventSynchronize, cuMemcpyHtoDAsync and cuEventRecord.
    """
    move, wait, transfer, record = functions[0], functions[1], functions[2], functions[3]
    for turn in range(len(pieces)):
        piece = _count_up(shared[TAKEN:].ctypes.data)
        if piece >= len(pieces):
            return
        device, host, size = pieces[piece, 0], pieces[piece, 1], pieces[piece, 2]
        buffer, sent = buffers[turn % len(buffers)], events[turn % len(buffers)]
        status = _call(wait, sent) if turn >= len(buffers) else 0
        lines = size - size % LINE
        for at in range(0, lines, LINE):
            _copy_line(buffer + at, host + at)
        _call(move, buffer + lines, host + lines, size - lines)
        if not status:
            status = _call(transfer, device, _once_stored(buffer), size, stream)
        if not status:
            status = _call(record, sent, stream)
        if status:
            shared[STATUS] = status
            return
