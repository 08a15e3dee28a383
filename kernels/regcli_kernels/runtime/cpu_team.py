"""Threads that share the tasks of a compiled loop, without the GIL.

A job is hundreds of loops of a millisecond or less, and Python takes 50 us to hand a task to a
thread. So the helpers wait in machine code, watching a board on which the caller posts each loop.
They yield their core while they wait, and fall asleep when no work has come for a while.
"""

from __future__ import annotations

import _thread
import ctypes
import functools
import os
import sys
import threading
from collections.abc import Callable
from typing import Any

from regcli_kernels.runtime import cpu_code

# The board's words. Those that change with every task have a cache line each.
_FUNCTION, _ARGUMENTS, _TASKS, _FAILED, _UNCLAIMED, _UNFINISHED, _BOARD = 0, 1, 2, 3, 16, 32, 48
_IDLE_ROUNDS = 2000  # about 2 ms, which bridges the Python between two loops

# A task is claimed by lowering _UNCLAIMED. The loop on the board cannot change from then until
# that task lowers _UNFINISHED.
_SOURCE = f"""
define internal i1 @run_one(i64* %board) {{
  %unclaimed = getelementptr i64, i64* %board, i64 {_UNCLAIMED}
  br label %look
look:
  %left = load atomic i64, i64* %unclaimed acquire, align 8
  %any = icmp sgt i64 %left, 0
  br i1 %any, label %claim, label %none
claim:
  %fewer = sub i64 %left, 1
  %exchange = cmpxchg i64* %unclaimed, i64 %left, i64 %fewer acq_rel acquire
  %claimed = extractvalue {{i64, i1}} %exchange, 1
  br i1 %claimed, label %run, label %look
run:
  %function.at = getelementptr i64, i64* %board, i64 {_FUNCTION}
  %function.address = load i64, i64* %function.at
  %function = inttoptr i64 %function.address to i32 (i64, i64)*
  %arguments.at = getelementptr i64, i64* %board, i64 {_ARGUMENTS}
  %arguments = load i64, i64* %arguments.at
  %tasks.at = getelementptr i64, i64* %board, i64 {_TASKS}
  %tasks = load i64, i64* %tasks.at
  %task = sub i64 %tasks, %left
  %status = call i32 %function(i64 %arguments, i64 %task)
  %raised = icmp eq i32 %status, 0
  br i1 %raised, label %fail, label %finish
fail:
  %failed = getelementptr i64, i64* %board, i64 {_FAILED}
  store atomic i64 1, i64* %failed monotonic, align 8
  br label %finish
finish:
  %unfinished = getelementptr i64, i64* %board, i64 {_UNFINISHED}
  atomicrmw sub i64* %unfinished, i64 1 release
  ret i1 true
none:
  ret i1 false
}}

define i32 @lead(i64* %board, i32 ()* %yield, i64 %function, i64 %arguments, i64 %tasks) {{
  %function.at = getelementptr i64, i64* %board, i64 {_FUNCTION}
  store i64 %function, i64* %function.at
  %arguments.at = getelementptr i64, i64* %board, i64 {_ARGUMENTS}
  store i64 %arguments, i64* %arguments.at
  %tasks.at = getelementptr i64, i64* %board, i64 {_TASKS}
  store i64 %tasks, i64* %tasks.at
  %failed.at = getelementptr i64, i64* %board, i64 {_FAILED}
  store i64 0, i64* %failed.at
  %unfinished = getelementptr i64, i64* %board, i64 {_UNFINISHED}
  store i64 %tasks, i64* %unfinished
  %unclaimed = getelementptr i64, i64* %board, i64 {_UNCLAIMED}
  store atomic i64 %tasks, i64* %unclaimed release, align 8
  br label %work
work:
  %ran = call i1 @run_one(i64* %board)
  br i1 %ran, label %work, label %look
look:
  %left = load atomic i64, i64* %unfinished acquire, align 8
  %all = icmp eq i64 %left, 0
  br i1 %all, label %end, label %wait
wait:
  call i32 %yield()
  br label %look
end:
  %failed = load i64, i64* %failed.at
  %fine = icmp eq i64 %failed, 0
  %status = zext i1 %fine to i32
  ret i32 %status
}}

define i32 @help(i64* %board, i32 ()* %yield) {{
start:
  br label %work
work:
  %idle = phi i64 [0, %start], [0, %work], [%longer, %wait]
  %ran = call i1 @run_one(i64* %board)
  br i1 %ran, label %work, label %wait
wait:
  call i32 %yield()
  %longer = add i64 %idle, 1
  %patient = icmp slt i64 %longer, {_IDLE_ROUNDS}
  br i1 %patient, label %work, label %end
end:
  ret i32 1
}}
"""


def thread_count() -> int:
    """`REGCLI_THREADS`, else the cores that this process may use."""
    chosen = os.environ.get("REGCLI_THREADS", "")
    if chosen.isdecimal() and int(chosen) > 0:
        return int(chosen)
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def run(function: int, arguments: bytes, tasks: int) -> bool:
    """Call `function(arguments, task)` for each task. False if one of them raised."""
    return _team(os.getpid()).run(function, arguments, tasks)


class _Team:
    def __init__(self) -> None:
        self._lead, self._help = load()
        if sys.platform == "win32":
            yield_core = ctypes.windll.kernel32.SwitchToThread
        else:
            yield_core = ctypes.CDLL(None).sched_yield
        self._yield = ctypes.cast(yield_core, ctypes.c_void_p).value
        self._board = (ctypes.c_int64 * _BOARD)()
        self._in_use = threading.Lock()
        self._threads = self._helpers = 0
        self._asleep: list[threading.Lock] = []  # each is released to wake its helper

    def run(self, function: int, arguments: bytes, tasks: int) -> bool:
        """While one thread leads the team, any other runs its loops alone."""
        if not self._in_use.acquire(blocking=False):
            board = (ctypes.c_int64 * _BOARD)()
            return bool(self._lead(board, self._yield, function, arguments, tasks))
        try:
            awake = self._helpers - len(self._asleep)
            if not awake:
                self._threads = thread_count()
            for _ in range(awake + 1, min(self._threads, tasks)):
                self._add_helper()
            return bool(self._lead(self._board, self._yield, function, arguments, tasks))
        finally:
            self._in_use.release()

    def _add_helper(self) -> None:
        if self._asleep:
            self._asleep.pop().release()
            return
        self._helpers += 1
        # `Thread.start` would wait for each thread to begin.
        _thread.start_new_thread(self._serve, ())

    def _serve(self) -> None:
        alarm = threading.Lock()
        alarm.acquire()
        while True:
            self._help(self._board, self._yield)
            self._asleep.append(alarm)
            alarm.acquire()


@functools.cache
def _team(process_id: int) -> _Team:
    """`process_id` is only a part of the key: a forked child needs threads of its own."""
    return _Team()


@functools.cache
def load() -> tuple[Callable[..., Any], Callable[..., Any]]:
    """The functions of the leader and of a helper."""
    import llvmlite.binding as llvm

    module = llvm.parse_assembly(_SOURCE)
    lead, help = cpu_code.link(cpu_code.target_machine().emit_object(module), "lead", "help")
    pointer, word = ctypes.c_void_p, ctypes.c_int64
    return (
        ctypes.CFUNCTYPE(ctypes.c_int32, pointer, pointer, pointer, pointer, word)(lead),
        ctypes.CFUNCTYPE(ctypes.c_int32, pointer, pointer)(help),
    )
