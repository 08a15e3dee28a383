"""Where a merge's work runs: on a workbench in this process, or on one in each worker of a cluster."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

from regcli.backends import device as choice
from regcli.jobs.merge.links import ScanCache, Setup

R = TypeVar("R")
Work = Callable[[Setup, str, list[Any]], list[Any]]  # a method of `ScanCache`, over items

_BATCH = 4  # pairs in a row share scans, so they go to one worker

_lock = threading.Lock()
_benches: dict[str, ScanCache] = {}


def here(
    job: Callable[[Setup, Work], R], setup: Setup, tell: Callable[[str], None], notes: list[str]
) -> R:
    def at(place: choice.Device) -> R:
        bench = ScanCache(setup, place)

        def work(now: Setup, method: str, items: list[Any]) -> list[Any]:
            bench.setup, answers = now, []
            for number, item in enumerate(items, 1):
                tell(
                    f"{'registering pair' if method == 'link' else 'reading scan'} {number} of {len(items)}"
                )
                answers.append(getattr(bench, method)(item))
            return answers

        return job(setup, work)

    return choice.run(at, choice.Request.parse(setup.options.device), True, tell, notes.append)


def on_cluster(
    job: Callable[[Setup, Work], R],
    setup: Setup,
    scheduler: str | None,
    workers: int | None,
    notes: list[str],
) -> R:
    from regcli.jobs.cluster import pool

    choice.Request.parse(setup.options.device)  # a bad one is refused before any worker starts
    with pool(scheduler, workers, setup.options.device) as cluster:

        def work(now: Setup, method: str, items: list[Any]) -> list[Any]:
            batches, answers = [items[k : k + _BATCH] for k in range(0, len(items), _BATCH)], []
            for some, said in cluster.map(partial(_on_worker, now, method), batches):
                answers += some
                notes.extend(said)
            return answers

        return job(_with_absolute_paths(setup), work)


def _with_absolute_paths(setup: Setup) -> Setup:
    camera = setup.hints.intrinsics
    camera = (
        os.path.abspath(camera) if isinstance(camera, str) and os.path.isfile(camera) else camera
    )
    return replace(
        setup,
        paths=tuple(map(os.path.abspath, setup.paths)),
        hints=replace(setup.hints, intrinsics=camera),
    )


def _on_worker(setup: Setup, method: str, items: list[Any]) -> tuple[list[Any], list[str]]:
    """A workbench's answers to some items, and any warnings about the device. On the CPU the workbench is kept for
    the next call; what a GPU holds ends with the call."""

    def work(place: choice.Device) -> list[Any]:
        bench = _benches.get(setup.token) or ScanCache(setup, place)
        bench.setup = setup
        _benches.clear()
        if place.gpu is None:
            _benches[setup.token] = bench
        return [getattr(bench, method)(item) for item in items]

    notes: list[str] = []
    with _lock:
        return choice.run(
            work, choice.Request.parse(setup.options.device), True, lambda _: None, notes.append
        ), notes
