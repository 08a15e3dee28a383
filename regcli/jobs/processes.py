"""Worker processes on this machine, for pairs side by side. They need no Dask.

Searching is part Python, so threads would wait for the GIL. The workers borrow this process's GPU;
see `regcli_kernels.runtime.remote`. One thread hands out their work and serves their commands.
"""

from __future__ import annotations

import functools
import math
import os
import queue
import select
import selectors
import socket
import subprocess
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass, field
from multiprocessing.connection import Connection
from typing import Any, Self, TypeVar

from regcli.backends import device, interpreters
from regcli.backends.threads import thread_count
from regcli_kernels.runtime.device import KernelDevice
from regcli_kernels.runtime.driver import GpuError
from regcli_kernels.runtime.remote import Borrowed, Lender, Reply

R = TypeVar("R")

_MOST_WORKERS = 32  # beyond that, each gets several threads
_MOST_BORROWERS = 8  # at work at a time; the one thread that serves them cannot keep more busy
_BUSY_WAIT_SECONDS = 0.003
# What a worker sends: a task's outcome, a request for a GPU, or commands for one.
_FINISHED, _OPEN, _COMMANDS = range(3)
_PROGRAM = "from regcli.jobs import processes; processes.work({})"


class WorkerLostError(Exception):
    """The task's process died or never started, so the task is the caller's to run."""


def worker_count() -> int:
    """1 if there is no point in workers, or no way to start them."""
    if os.name != "posix" or not interpreters.can_start():
        return 1
    return thread_count() // math.ceil(thread_count() / _MOST_WORKERS)


@dataclass(eq=False)
class _Worker:
    process: subprocess.Popen[bytes]
    line: Connection
    task: Future[Any] | None = None
    lenders: list[Lender] = field(default_factory=list)


class Workers:
    """`with Workers(count) as workers:` starts them, and kills them at its end."""

    def __init__(self, count: int) -> None:
        self._count = count
        self._tasks: queue.SimpleQueue[tuple[Future[Any], Callable[[], Any]]] = queue.SimpleQueue()
        self._bell, self._ringing = socket.socketpair()
        self._workers: list[_Worker] = []
        self._idle: list[_Worker] = []
        self._awaited: dict[_Worker, Reply] = {}
        self._selector = selectors.DefaultSelector()
        self._closing = False
        self._thread = threading.Thread(target=self._serve, name="regcli-workers", daemon=True)

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._closing = True
        self._bell.send(b".")
        self._thread.join()
        for resource in (self._bell, self._ringing, self._selector):
            resource.close()

    def submit(self, task: Callable[[], R]) -> Future[R]:
        """`task` is pickled. Tasks begin in the order in which they come."""
        future: Future[R] = Future()
        self._tasks.put((future, task))
        self._bell.send(b".")
        return future

    def _serve(self) -> None:
        self._selector.register(self._ringing, selectors.EVENT_READ)
        try:
            with suppress(OSError):  # with fewer workers or none, the work is only slower
                for _ in range(self._count):
                    self._start_worker()
            while not self._closing:
                # The card cannot ring when it has finished, so it is asked in turn.
                for key, _ in self._selector.select(0 if self._awaited else None):
                    if key.data:
                        self._attend(key.data, self._receive)
                    else:
                        self._ringing.recv(4096)
                for worker in list(self._awaited):
                    self._attend(worker, self._reply)
                self._hand_out()
        finally:
            for worker in self._workers:
                worker.process.kill()
            for worker in list(self._workers):
                self._dismiss(worker)

    def _start_worker(self) -> None:
        ours, theirs = socket.socketpair()
        threads = max(thread_count() // self._count, 1)
        with ours, theirs:
            program = _PROGRAM.format(theirs.fileno())
            process = interpreters.start(program, threads, theirs.fileno())
            worker = _Worker(process, Connection(ours.detach()))
        self._workers.append(worker)
        self._selector.register(worker.line, selectors.EVENT_READ, worker)

    def _hand_out(self) -> None:
        while not self._tasks.empty() and (self._has_room() or not self._workers):
            future, task = self._tasks.get()
            if not self._idle:
                future.set_exception(WorkerLostError())
                continue
            worker = self._idle.pop()
            worker.task = future
            self._attend(worker, functools.partial(_send, task))

    def _has_room(self) -> bool:
        lending = any(worker.lenders for worker in self._workers)
        busy = sum(worker.task is not None for worker in self._workers)
        return bool(self._idle) and not (lending and busy >= _MOST_BORROWERS)

    def _attend(self, worker: _Worker, action: Callable[[_Worker], None]) -> None:
        try:
            try:
                action(worker)
            except GpuError as error:
                self._awaited.pop(worker, None)
                worker.line.send(error)
        except Exception:  # the caller runs the task, and so meets any error that is its own
            self._dismiss(worker)

    def _receive(self, worker: _Worker) -> None:
        kind, subject, content = worker.line.recv()
        if kind == _COMMANDS:
            self._awaited[worker] = worker.lenders[subject].begin(content)
        elif kind == _OPEN:
            gpu = device.open_gpu(content).with_own_stream()
            worker.lenders.append(Lender(gpu))
            worker.line.send((len(worker.lenders) - 1, gpu.name, gpu.multiprocessors))
        else:  # a new worker finishes a task that it never had, to say that it is ready
            if worker.task and subject:
                worker.task.set_exception(subject)
            elif worker.task:
                worker.task.set_result(content)
            worker.task = None
            self._idle.append(worker)

    def _reply(self, worker: _Worker) -> None:
        reply = self._awaited[worker]()
        if reply is not None:
            del self._awaited[worker]
            worker.line.send(reply)

    def _dismiss(self, worker: _Worker) -> None:
        self._selector.unregister(worker.line)
        worker.line.close()
        worker.process.kill()
        worker.process.wait()
        self._workers.remove(worker)
        self._awaited.pop(worker, None)
        self._idle = [other for other in self._idle if other is not worker]
        for lender in worker.lenders:
            with suppress(GpuError):
                lender.close()
        if worker.task:
            worker.task.set_exception(WorkerLostError())


def _send(task: Callable[[], Any], worker: _Worker) -> None:
    worker.line.send(task)


def _busy_wait(arrivals: select.poll) -> None:
    """Until a reply comes, or for a short while. Waking a worker costs the lender more than
    launching several kernels does."""
    end = time.perf_counter() + _BUSY_WAIT_SECONDS
    while not arrivals.poll(0) and time.perf_counter() < end:
        os.sched_yield()


def work(descriptor: int) -> None:
    """A worker's life, which ends when its line closes."""
    line = Connection(descriptor)
    arrivals = select.poll()
    arrivals.register(line, select.POLLIN)
    gpus: dict[device.Request, KernelDevice] = {}

    def ask(*message: Any) -> Any:
        line.send(message)
        if message[0] == _COMMANDS:
            _busy_wait(arrivals)
        reply = line.recv()
        if isinstance(reply, GpuError):
            raise reply
        return reply

    def borrow(request: device.Request) -> KernelDevice:
        if request not in gpus:
            number, *description = ask(_OPEN, None, request)
            gpus[request] = Borrowed(
                lambda commands: ask(_COMMANDS, number, commands), *description
            )
        return gpus[request]

    device.borrow_gpus(borrow)
    outcome: tuple[Exception | None, Any] = None, None
    with suppress(EOFError, OSError):
        while True:
            task = ask(_FINISHED, *outcome)
            try:
                outcome = None, task()
            except Exception as error:
                outcome = error, None
