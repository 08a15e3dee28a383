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
from typing import Any, TypeVar

from regcli.backends.device import Request
from regcli.backends.threads import thread_count
from regcli.core.errors import InputError, MachineError
from regcli_kernels.runtime import driver

T = TypeVar("T")
R = TypeVar("R")
_Outcome = tuple[Any, Exception | None]  # a result, or an error

CONNECT_SECONDS = 15.0
PATIENCE_SECONDS = 120.0  # with work to do and no worker to do it
_POLL_SECONDS = 2.0
_AHEAD_PER_WORKER = (
    8  # so that one slow item does not idle the others, and a long list does not fill memory
)
_ADDRESS = re.compile(r"(?:(?:tcp|tls|wss?|ucxx?)://)?(?:[\w.-]+|\[[^\]\s]+\]):([0-9]{1,5})")
_DEAF_TO_CTRL_C = (
    "import signal; signal.signal(signal.SIGINT, signal.SIG_IGN)"  # the command stops its workers
)
_LOOPBACK = {"host": "127.0.0.1", "protocol": "tcp://"}
_NO_DASHBOARD = {
    "dashboard": False,
    "dashboard_address": "127.0.0.1:0",
}  # Dask binds this port even so
_LOCAL_SETTINGS = {
    "distributed.scheduler.http.routes": [],
    "distributed.worker.http.routes": [],
    "distributed.worker.profile.enabled": False,
    "distributed.scheduler.worker-ttl": None,  # a local worker's death closes its socket; silence is only hard work
    "distributed.deploy.lost-worker-timeout": PATIENCE_SECONDS,  # after it, Dask stops replacing a worker
    # A nanny's own `env` comes after NumPy has loaded. Left out: Dask's malloc setting, which returns every array to
    # the system.
    "distributed.nanny.pre-spawn-environ": {"OPENBLAS_NUM_THREADS": 1},
}
_SET_BY_NANNIES = ("OPENBLAS_NUM_THREADS", "PYTHONHASHSEED")  # in this process
_one_at_a_time = threading.Lock()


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

        On a cluster an item is run again if its worker dies. If it keeps killing workers even when it runs alone,
        `lost(item, why)` gives its result; without `lost`, that is a `MachineError`.
        """
        return map(function, items)


class _DaskPool(Pool):
    remote = True

    def __init__(self, client: Any, name: str) -> None:
        self._client, self._name = client, name

    def map(
        self,
        function: Callable[[T], R],
        items: Iterable[T],
        lost: Callable[[T, str], R] | None = None,
    ) -> Iterator[R]:
        unanswered: deque[Callable[[], _Outcome | None]] = deque()
        gate = threading.Lock()

        def submit(item: T) -> Callable[[], _Outcome | None]:
            with self._connected():
                task = _Task(functools.partial(function, item))
                future = self._client.submit(task, key=f"regcli-{os.urandom(16).hex()}")
            return functools.cache(functools.partial(self._outcome, future))

        def admit(item: T) -> T:
            with gate:
                unanswered.append(submit(item))
            return item

        def alone(item: T) -> _Outcome | None:
            """Dask blames a worker's death on all that it had been sent, and not only on what it was running."""
            with gate:
                for wait in unanswered:
                    wait()
                return submit(item)()

        with closing(
            ahead(map(admit, items), _AHEAD_PER_WORKER * max(self._workers(), 4))
        ) as admitted:
            for item in admitted:
                if (outcome := unanswered.popleft()() or alone(item)) is None:
                    why = "every worker that took this job died, perhaps for lack of memory; try it alone"
                    if lost is None:
                        raise MachineError(f"{self._name}: {why}")
                    outcome = lost(item, why), None
                result, error = outcome
                if error is not None:
                    raise error
                yield result

    def _workers(self) -> int:
        with self._connected():
            return len(self._client.nthreads())

    def _outcome(self, future: Any) -> _Outcome | None:
        """None if Dask gave the task up, after too many deaths of its workers."""
        from distributed import KilledWorker

        staffed, seconds = time.monotonic(), _POLL_SECONDS
        with ExitStack() as stack:
            stack.callback(future.release)
            while True:
                try:
                    with self._connected():
                        return future.result(timeout=seconds)
                except KilledWorker:
                    return None
                except TimeoutError:
                    if future.done():  # the timeout has cancelled the result's download
                        seconds *= 2
                    if self._workers():
                        staffed = time.monotonic()
                    elif time.monotonic() - staffed > PATIENCE_SECONDS:
                        raise MachineError(
                            f"{self._name}: no worker for {PATIENCE_SECONDS:.0f} s; start one with `dask worker`"
                        ) from None

    @contextmanager
    def _connected(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            gone = isinstance(error, CancelledError | OSError) and not isinstance(
                error, TimeoutError
            )
            if gone or self._client.status != "running":
                raise MachineError(
                    f"{self._name}: the connection was lost; check the scheduler's log"
                ) from error
            if isinstance(error, ImportError) or "deserializ" in str(error):
                raise MachineError(
                    f"{self._name}: cannot load the job; install this version of regcli on the scheduler and workers"
                ) from error
            raise


class _Task:
    """Hides the item from Dask, which would search it for tasks and keys, and tells its errors from Dask's own."""

    def __init__(self, work: Callable[[], Any]) -> None:
        self._work = work

    def __call__(self) -> _Outcome:
        with (
            _one_at_a_time
        ):  # a job uses all of its worker's GPU and cores, however many threads Dask was given
            try:
                return self._work(), None
            except Exception as error:
                return None, error


def ahead(items: Iterable[T], count: int) -> Generator[T, None, None]:
    """`items`, drawn by a thread of their own, at most `count` beyond the one in use."""
    ready: queue.SimpleQueue[tuple[Any, BaseException | None]] = queue.SimpleQueue()
    room, stopped = threading.Semaphore(count), threading.Event()

    def draw() -> None:
        try:
            iterator = iter(items)
            while room.acquire() and not stopped.is_set():
                ready.put((next(iterator), None))
        except BaseException as ending:
            ready.put((None, ending))

    threading.Thread(
        target=draw, name="regcli-ahead", daemon=True
    ).start()  # it may wait on a pipe for ever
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
    if scheduler is not None and workers is not None:
        raise InputError(
            "--scheduler joins a cluster and --workers starts one; give one or the other"
        )
    if workers is not None and workers < 1:
        raise InputError(f"--workers must be 1 or more, and not {workers}")
    if scheduler is not None and not (
        (found := _ADDRESS.fullmatch(scheduler)) and 0 < int(found[1]) < 1 << 16
    ):
        raise InputError(
            f"--scheduler cannot be {scheduler!r}; give an address such as tcp://HOST:8786"
        )
    try:
        import dask
        from distributed import Client
    except ImportError:
        raise InputError(
            "--scheduler and --workers need Dask; run `pip install 'regcli[cluster]'`"
        ) from None
    with ExitStack() as stack:
        stack.enter_context(
            dask.config.set({"distributed.admin.large-graph-warning-threshold": "1 TB"})
        )
        for log in map(logging.getLogger, ("distributed", "distributed.client")):
            stack.callback(log.setLevel, log.level)
            log.setLevel(
                logging.CRITICAL + 1
            )  # Dask tells of every retry at length; what matters is raised
        if workers is not None:
            name, address = "the local cluster", _local_cluster(stack, workers, device)
        else:
            name, address = f"--scheduler {scheduler}", scheduler
        try:
            client = Client(address, timeout=CONNECT_SECONDS, set_as_default=False)
        except (OSError, TypeError, ValueError, RuntimeError) as error:
            why = _first_line(error)
            raise MachineError(
                f"{name}: cannot connect ({why}); check that `dask scheduler` runs there"
            ) from None
        stack.callback(client.close)
        yield _DaskPool(client, name)


def _first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0] or type(error).__name__


def _local_cluster(stack: ExitStack, workers: int, device: str | None) -> Any:
    """It lasts until `stack` closes."""
    import dask
    from distributed import Nanny, Scheduler, SpecCluster

    request = Request.parse(device or os.environ.get("REGCLI_DEVICE") or "auto")
    gpus = _visible_gpus() if request.kind in ("auto", "cuda") and request.ordinal is None else []
    folder = stack.enter_context(
        tempfile.TemporaryDirectory(prefix="regcli-", ignore_cleanup_errors=True)
    )
    stack.enter_context(dask.config.set(_LOCAL_SETTINGS | {"temporary-directory": folder}))
    for name in set(_SET_BY_NANNIES) - set(os.environ):
        stack.callback(os.environ.pop, name, None)
    options = (
        _LOOPBACK
        | _NO_DASHBOARD
        | {"nthreads": 1, "memory_limit": 0, "silence_logs": logging.CRITICAL + 1}
    )
    options["preload"] = [_DEAF_TO_CTRL_C]
    scheduler = {"cls": Scheduler, "options": _LOOPBACK | _NO_DASHBOARD | {"port": 0}}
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
    threads = {"REGCLI_THREADS": str(max(cores // workers, 1))}
    return [
        threads | ({"CUDA_VISIBLE_DEVICES": gpus[index % len(gpus)]} if gpus else {})
        for index in range(workers)
    ]


def _visible_gpus() -> list[str]:
    try:
        count = driver.get(c_int, "cuDeviceGetCount")
    except driver.GpuError:
        return []
    named = os.environ.get("CUDA_VISIBLE_DEVICES")
    return (
        [name.strip() for name in named.split(",")][:count]
        if named
        else [str(index) for index in range(count)]
    )
