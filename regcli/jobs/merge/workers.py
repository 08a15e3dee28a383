"""Where a merge's scans are loaded and registered: on this machine, or on a cluster's workers."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import partial
from typing import Protocol, TypeVar

from regcli.backends import device
from regcli.core.stages import Listener
from regcli.jobs.merge.links import Attempt, ScanCache, Setup
from regcli.jobs.merge.proposals import Question
from regcli.jobs.processes import WorkerLostError, Workers, worker_count
from regcli_kernels.runtime.remote import Borrowed

T = TypeVar("T")
R = TypeVar("R")
Outcome = TypeVar("Outcome")

_BATCH_SIZE = 4  # consecutive pairs share scans, so they go to one worker
# On fewer cores, one pair at a time keeps them all busy, and no scan is described twice.
_FEWEST_WORKERS = 4
_WORTH_STARTING, _WORTH_SHARING = 32, 4  # pairs in one stage
_SMALL_ROWS = 500_000  # a larger scan keeps all cores busy alone, and many would fill memory
_WORKER_ROWS = 2_000_000  # that a worker on this machine keeps loaded

# On a worker: the scan cache of the latest merge, by its token.
_worker_caches: dict[str, ScanCache] = {}
_worker_lock = threading.Lock()


class MapScans(Protocol):
    """Calls a method of `ScanCache` on each item, wherever the scans are held."""

    def __call__(
        self, setup: Setup, method: Callable[[ScanCache, T], R], items: Sequence[T]
    ) -> list[R]: ...


def run_here(
    job: Callable[[Setup, MapScans], Outcome], setup: Setup, tell: Listener, warn: Listener
) -> Outcome:
    """Runs `job` with a scan cache in this process. Many small pairs go to worker processes."""

    def run_on(chosen: device.Device) -> Outcome:
        with ExitStack() as stack:
            return job(setup, _Here(ScanCache(setup, chosen), stack, tell))

    return device.run(run_on, device.Request.parse(setup.options.device), True, tell, warn)


class _Here:
    def __init__(self, cache: ScanCache, stack: ExitStack, tell: Listener) -> None:
        self._cache, self._stack, self._tell = cache, stack, tell
        self._workers: Workers | None = None

    def __call__(
        self, setup: Setup, method: Callable[[ScanCache, T], R], items: Sequence[T]
    ) -> list[R]:
        self._cache.setup = setup
        are_pairs = all(
            isinstance(getattr(one, "attempt", one), Attempt | Question) for one in items
        )
        elsewhere = self._shared(setup, method, items) if are_pairs else None
        results = []
        for number, item in enumerate(items):
            if isinstance(item, int):
                self._tell(f"reading scan {number + 1} of {len(items)}")
            elif are_pairs:
                self._tell(f"registering pair {number + 1} of {len(items)}")
            with suppress(WorkerLostError):
                if elsewhere:
                    results += elsewhere[number].result()[0]
                    continue
            results.append(method(self._cache, item))
        return results

    def _shared(
        self, setup: Setup, method: Callable[[ScanCache, T], R], items: Sequence[T]
    ) -> list[Future[tuple[list[R], list[str]]]] | None:
        """Each item as a task of the workers, if they are worth having."""
        count = worker_count()
        enough = _WORTH_SHARING if self._workers else _WORTH_STARTING
        if count < _FEWEST_WORKERS or len(items) < enough or self._cache.most_rows > _SMALL_ROWS:
            return None
        self._workers = self._workers or self._stack.enter_context(Workers(count))
        options = replace(setup.options, device=self._cache.device)
        theirs = replace(setup, options=options, cached_rows=_WORKER_ROWS)
        return [self._workers.submit(partial(_run_batch, theirs, method, [one])) for one in items]


def run_on_cluster(
    job: Callable[[Setup, MapScans], Outcome],
    setup: Setup,
    scheduler: str | None,
    workers: int | None,
    warn: Listener,
) -> Outcome:
    """Runs `job` here, with a scan cache in each of the cluster's workers."""
    from regcli.jobs import cluster

    device.Request.parse(setup.options.device)  # refuses a bad device before any worker starts
    with cluster.pool(scheduler, workers, setup.options.device) as pool:

        def map_scans(
            setup: Setup, method: Callable[[ScanCache, T], R], items: Sequence[T]
        ) -> list[R]:
            batches = [items[k : k + _BATCH_SIZE] for k in range(0, len(items), _BATCH_SIZE)]
            results: list[R] = []
            for batch_results, warnings in pool.map(partial(_run_batch, setup, method), batches):
                results += batch_results
                for warning in warnings:
                    warn(warning)
            return results

        return job(_with_absolute_paths(setup), map_scans)


def _with_absolute_paths(setup: Setup) -> Setup:
    """Workers have working directories of their own."""
    hints = setup.hints
    if isinstance(hints.intrinsics, str) and os.path.isfile(hints.intrinsics):
        hints = replace(hints, intrinsics=os.path.abspath(hints.intrinsics))
    paths = tuple(os.path.abspath(path) for path in setup.paths)
    return replace(setup, paths=paths, hints=hints)


def _run_batch(
    setup: Setup, method: Callable[[ScanCache, T], R], items: Sequence[T]
) -> tuple[list[R], list[str]]:
    """Runs on a worker. Returns the results, and any warnings about the device.

    The cache is kept for the next batch, unless a cluster's worker would keep its GPU's memory
    after the merge.
    """

    def run_on(chosen: device.Device) -> list[R]:
        cache = _worker_caches.get(setup.token) or ScanCache(setup, chosen)
        cache.setup = setup
        _worker_caches.clear()
        if chosen.gpu is None or isinstance(chosen.gpu, Borrowed):
            _worker_caches[setup.token] = cache
        return [method(cache, item) for item in items]

    request = device.Request.parse(setup.options.device)
    warnings: list[str] = []
    with _worker_lock:
        results = device.run(run_on, request, True, lambda _: None, warnings.append)
    return results, warnings
