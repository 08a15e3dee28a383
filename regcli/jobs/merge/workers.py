"""Where a merge's scans are loaded and registered: in this process, or on a cluster's workers."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Protocol, TypeVar

from regcli.backends import device
from regcli.core.stages import Listener
from regcli.jobs.merge.links import Attempt, ScanCache, Setup

T = TypeVar("T")
R = TypeVar("R")
Outcome = TypeVar("Outcome")

_BATCH_SIZE = 4  # consecutive pairs share scans, so they go to one worker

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
    """Runs `job` with one scan cache in this process."""

    def run_on(chosen: device.Device) -> Outcome:
        cache = ScanCache(setup, chosen)

        def map_scans(
            setup: Setup, method: Callable[[ScanCache, T], R], items: Sequence[T]
        ) -> list[R]:
            cache.setup = setup
            results = []
            for number, item in enumerate(items, 1):
                if isinstance(item, int):
                    tell(f"reading scan {number} of {len(items)}")
                elif isinstance(getattr(item, "attempt", item), Attempt):
                    tell(f"registering pair {number} of {len(items)}")
                results.append(method(cache, item))
            return results

        return job(setup, map_scans)

    return device.run(run_on, device.Request.parse(setup.options.device), True, tell, warn)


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

    On the CPU the cache is kept for the next batch. GPU memory is freed when the batch ends, so a
    cache on the GPU cannot be kept.
    """

    def run_on(chosen: device.Device) -> list[R]:
        cache = _worker_caches.get(setup.token) or ScanCache(setup, chosen)
        cache.setup = setup
        _worker_caches.clear()
        if chosen.gpu is None:
            _worker_caches[setup.token] = cache
        return [method(cache, item) for item in items]

    request = device.Request.parse(setup.options.device)
    warnings: list[str] = []
    with _worker_lock:
        results = device.run(run_on, request, True, lambda _: None, warnings.append)
    return results, warnings
