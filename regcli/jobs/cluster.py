"""One function over many items: in this process, or on a Dask cluster with one worker per GPU."""

from __future__ import annotations

import functools
import logging
import os
import queue
import re
import tempfile
import threading
import time
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import CancelledError
from contextlib import ExitStack, closing, contextmanager
from ctypes import c_int
from typing import Any, NamedTuple, TypeVar

from regcli.backends.device import Request
from regcli.backends.threads import thread_count
from regcli.core.errors import InputError, MachineError
from regcli_kernels.runtime import driver

T = TypeVar("T")
R = TypeVar("R")

CONNECT_SECONDS = 15.0
PATIENCE_SECONDS = 120.0  # how long work may wait while the cluster has no worker
_POLL_SECONDS = 2.0
# Items submitted ahead: enough that one slow item does not idle the other workers, and few enough
# that a long list does not fill memory.
_AHEAD_PER_WORKER = 8
_SILENT = logging.CRITICAL + 1

_ADDRESS = re.compile(r"(?:(?:tcp|tls|wss?|ucxx?)://)?(?:[\w.-]+|\[[^\]\s]+\]):([0-9]{1,5})")
_WORKERS_DIED = "every worker that took this job died, perhaps for lack of memory; try it alone"

_LOOPBACK_ONLY = {
    "host": "127.0.0.1",
    "protocol": "tcp://",
    "dashboard": False,
    "dashboard_address": "127.0.0.1:0",  # Dask binds this port even without a dashboard
}
_LOCAL_SETTINGS = {
    "distributed.scheduler.http.routes": [],
    "distributed.worker.http.routes": [],
    "distributed.worker.profile.enabled": False,
    # A local worker's death closes its socket, so a silent one is only busy.
    "distributed.scheduler.worker-ttl": None,
    # After this time, Dask stops replacing a lost worker.
    "distributed.deploy.lost-worker-timeout": PATIENCE_SECONDS,
    # Set here because a nanny's own `env` applies only after NumPy has loaded. This also replaces
    # Dask's default malloc setting, which returns every freed array to the system.
    "distributed.nanny.pre-spawn-environ": {"OPENBLAS_NUM_THREADS": 1},
}
_SET_BY_NANNIES = ("OPENBLAS_NUM_THREADS", "PYTHONHASHSEED")  # in this process's environment

# A task uses all of its worker's GPU and cores, however many threads Dask was given.
_one_task_at_a_time = threading.Lock()


class _Outcome(NamedTuple):
    """What a task returned, or else what it raised."""

    result: Any
    error: Exception | None = None


# Waits for a task. Returns None if Dask gave the task up, after too many deaths of its workers.
_Wait = Callable[[], _Outcome | None]


class Pool:
    """Works in this process."""

    remote = False

    def map(
        self,
        function: Callable[[T], R],
        items: Iterable[T],
        lost: Callable[[T, str], R] | None = None,
    ) -> Iterator[R]:
        """Results in order, each as soon as it is ready, even while `items` waits for its next.

        On a cluster an item is run again if its worker dies. If it keeps killing workers even when
        it runs alone, `lost(item, why)` gives its result; without `lost`, that is a `MachineError`.
        """
        return map(function, items)


class _DaskPool(Pool):
    """Works on the cluster that `client` is connected to."""

    remote = True

    def __init__(self, client: Any, name: str) -> None:
        self._client = client
        self._name = name  # for messages

    def map(
        self,
        function: Callable[[T], R],
        items: Iterable[T],
        lost: Callable[[T, str], R] | None = None,
    ) -> Iterator[R]:
        pending: deque[_Wait] = deque()  # in the order of the items
        submitting = threading.Lock()

        def submit(item: T) -> T:
            with submitting:
                pending.append(self._submit(functools.partial(function, item)))
            return item

        def retry_alone(item: T) -> _Outcome | None:
            # Dask blames a worker's death on every task that it had been sent, and not only on the
            # one that it was running. So the item gets one more try, with nothing else in flight.
            with submitting:
                for wait in pending:
                    wait()
                wait = self._submit(functools.partial(function, item))
                return wait()

        window = _AHEAD_PER_WORKER * max(self._worker_count(), 4)
        with closing(ahead(map(submit, items), window)) as submitted:
            for item in submitted:
                wait = pending.popleft()
                outcome = wait()
                if outcome is None:
                    outcome = retry_alone(item)
                if outcome is None:
                    if lost is None:
                        raise MachineError(f"{self._name}: {_WORKERS_DIED}")
                    outcome = _Outcome(lost(item, _WORKERS_DIED))
                if outcome.error is not None:
                    raise outcome.error
                yield outcome.result

    def _submit(self, work: Callable[[], Any]) -> _Wait:
        """The function that is returned may be called more than once."""
        with self._translating_errors():
            future = self._client.submit(_Task(work), key=f"regcli-{os.urandom(16).hex()}")
        return functools.cache(functools.partial(self._wait, future))

    def _worker_count(self) -> int:
        with self._translating_errors():
            return len(self._client.nthreads())

    def _wait(self, future: Any) -> _Outcome | None:
        from distributed import KilledWorker

        last_saw_worker = time.monotonic()
        timeout = _POLL_SECONDS
        try:
            while True:
                try:
                    with self._translating_errors():
                        return future.result(timeout=timeout)
                except KilledWorker:
                    return None
                except TimeoutError:
                    if future.done():  # the timeout has cancelled the result's download
                        timeout *= 2
                    if self._worker_count():
                        last_saw_worker = time.monotonic()
                    elif time.monotonic() - last_saw_worker > PATIENCE_SECONDS:
                        raise MachineError(
                            f"{self._name}: no worker for {PATIENCE_SECONDS:.0f} s; "
                            "start one with `dask worker`"
                        ) from None
        finally:
            future.release()

    @contextmanager
    def _translating_errors(self) -> Iterator[None]:
        """Raises a `MachineError` for a lost connection, or a cluster that lacks this regcli."""
        try:
            yield
        except Exception as error:
            timed_out = isinstance(error, TimeoutError)  # which is an OSError too
            disconnected = isinstance(error, CancelledError | OSError) and not timed_out
            if disconnected or self._client.status != "running":
                raise MachineError(
                    f"{self._name}: the connection was lost; check the scheduler's log"
                ) from error
            if isinstance(error, ImportError) or "deserializ" in str(error):
                raise MachineError(
                    f"{self._name}: cannot load the job; "
                    "install this version of regcli on the scheduler and workers"
                ) from error
            raise


class _Task:
    """Hides the item from Dask, which would search it for tasks and keys.

    The work's errors are returned and not raised, which tells them from Dask's own.
    """

    def __init__(self, work: Callable[[], Any]) -> None:
        self._work = work

    def __call__(self) -> _Outcome:
        with _one_task_at_a_time:
            try:
                return _Outcome(self._work())
            except Exception as error:
                return _Outcome(None, error)


def ahead(items: Iterable[T], count: int) -> Generator[T, None, None]:
    """Prefetches `items` on a thread of their own, at most `count` beyond the one in use."""
    ready: queue.SimpleQueue[tuple[Any, BaseException | None]] = queue.SimpleQueue()
    room = threading.Semaphore(count)
    stopped = threading.Event()

    def prefetch() -> None:
        try:
            iterator = iter(items)
            while room.acquire() and not stopped.is_set():
                ready.put((next(iterator), None))
        except BaseException as ending:
            ready.put((None, ending))

    # A daemon, because it may wait on a pipe for ever.
    threading.Thread(target=prefetch, name="regcli-ahead", daemon=True).start()
    try:
        while True:
            item, ending = ready.get()
            if isinstance(ending, StopIteration):
                return
            if ending is not None:
                raise ending
            room.release()
            yield item
    finally:
        stopped.set()
        room.release()


@contextmanager
def pool(scheduler: str | None, workers: int | None, device: str | None = None) -> Iterator[Pool]:
    """The cluster at `scheduler`, or `workers` new local processes, or else this process.

    Local workers share out the GPUs, unless `device` names one or asks for the CPU.
    """
    if scheduler is None and workers is None:
        yield Pool()
        return
    _check_flags(scheduler, workers)
    try:
        import dask
        from distributed import Client
    except ImportError:
        raise InputError(
            "--scheduler and --workers need Dask; run `pip install 'regcli[cluster]'`"
        ) from None
    with ExitStack() as stack:
        # Dask warns of large tasks, and logs every retry at length. What matters is raised.
        no_size_warning = {"distributed.admin.large-graph-warning-threshold": "1 TB"}
        stack.enter_context(dask.config.set(no_size_warning))
        for log in map(logging.getLogger, ("distributed", "distributed.client")):
            stack.callback(log.setLevel, log.level)
            log.setLevel(_SILENT)

        if workers is not None:
            name = "the local cluster"
            address = _local_cluster(stack, workers, device)
        else:
            name = f"--scheduler {scheduler}"
            address = scheduler
        try:
            client = Client(address, timeout=CONNECT_SECONDS, set_as_default=False)
        except (OSError, TypeError, ValueError, RuntimeError) as error:
            why = _first_line(error)
            raise MachineError(
                f"{name}: cannot connect ({why}); check that `dask scheduler` runs there"
            ) from None
        stack.callback(client.close)
        yield _DaskPool(client, name)


def _check_flags(scheduler: str | None, workers: int | None) -> None:
    if scheduler is not None and workers is not None:
        raise InputError(
            "--scheduler joins a cluster and --workers starts one; give one or the other"
        )
    if workers is not None and workers < 1:
        raise InputError(f"--workers must be 1 or more, and not {workers}")
    if scheduler is not None and not _is_address(scheduler):
        raise InputError(
            f"--scheduler cannot be {scheduler!r}; give an address such as tcp://HOST:8786"
        )


def _is_address(text: str) -> bool:
    match = _ADDRESS.fullmatch(text)
    return match is not None and 1 <= int(match[1]) <= 65535


def _first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0] or type(error).__name__


def _local_cluster(stack: ExitStack, workers: int, device: str | None) -> Any:
    """Starts a scheduler and `workers` processes, which last until `stack` closes."""
    import dask
    from distributed import Nanny, Scheduler, SpecCluster

    request = Request.parse(device or os.environ.get("REGCLI_DEVICE") or "auto")
    gpus = _visible_gpus() if request.kind in ("auto", "cuda") and request.ordinal is None else []
    scratch = tempfile.TemporaryDirectory(prefix="regcli-", ignore_cleanup_errors=True)
    folder = stack.enter_context(scratch)
    stack.enter_context(dask.config.set(_LOCAL_SETTINGS | {"temporary-directory": folder}))
    for name in _SET_BY_NANNIES:
        if name not in os.environ:
            stack.callback(os.environ.pop, name, None)

    scheduler = {"cls": Scheduler, "options": _LOOPBACK_ONLY | {"port": 0}}
    options = _LOOPBACK_ONLY | {
        "nthreads": 1,
        "memory_limit": 0,
        "silence_logs": _SILENT,
        "preload": ["regcli.jobs.cluster_worker"],
    }
    nannies = {
        index: {"cls": Nanny, "options": options | {"env": environment}}
        for index, environment in enumerate(worker_environments(workers, gpus, thread_count()))
    }
    try:
        return stack.enter_context(SpecCluster(scheduler=scheduler, workers=nannies))
    except (OSError, ValueError, RuntimeError) as error:
        why = _first_line(error)
        raise MachineError(
            f"--workers: Dask cannot start ({why}); check its settings in ~/.config/dask"
        ) from None


def worker_environments(workers: int, gpus: list[str], cores: int) -> list[dict[str, str]]:
    """Each worker gets its share of the cores, and the next GPU as its `cuda:0`."""
    environments = []
    for index in range(workers):
        environment = {"REGCLI_THREADS": str(max(cores // workers, 1))}
        if gpus:
            environment["CUDA_VISIBLE_DEVICES"] = gpus[index % len(gpus)]
        environments.append(environment)
    return environments


def _visible_gpus() -> list[str]:
    """The usable GPUs, as CUDA_VISIBLE_DEVICES would name them."""
    try:
        count = driver.get(c_int, "cuDeviceGetCount")
    except driver.GpuError:
        return []
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if visible:
        return [name.strip() for name in visible.split(",")][:count]
    return [str(index) for index in range(count)]
