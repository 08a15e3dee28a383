"""Sequences of launches that recur, as CUDA graphs: one call to the driver, and shorter gaps between the kernels."""

from __future__ import annotations

import threading
from collections.abc import Sequence
from ctypes import c_void_p

from regcli_kernels.runtime.driver import call, get
from regcli_kernels.runtime.function import Launch

_REMEMBERED = 64
_SHORTEST = 4


class Graphs:
    """Making a graph takes longer than its launches do, so a sequence becomes one only when it comes a second time.

    A graph is found by all of its arguments. So it holds no memory, and runs only on addresses that are in use again.
    """

    def __init__(self) -> None:
        self._known: dict[tuple[bytes | object, ...], int | None] = {}  # least recently used first
        self._lock = threading.Lock()

    def run(self, launches: Sequence[Launch], stream: int) -> None:
        if len(launches) < _SHORTEST or not self._replayed(launches, stream):
            for launch in launches:
                launch()

    def _replayed(self, launches: Sequence[Launch], stream: int) -> bool:
        key = (
            *[launch.function for launch in launches],
            *[launch.description for launch in launches],
        )
        with self._lock:
            graph = (self._known.pop(key) or _instantiate(launches)) if key in self._known else None
            self._known[key] = graph
            if graph:
                call("cuGraphLaunch", graph, stream)
            elif len(self._known) > _REMEMBERED and (
                oldest := self._known.pop(next(iter(self._known)))
            ):
                call(
                    "cuGraphExecDestroy", oldest
                )  # one that is still running is freed when it ends
        return graph is not None


def _instantiate(launches: Sequence[Launch]) -> int:
    graph, node = get(c_void_p, "cuGraphCreate", 0), None
    try:
        for launch in launches:
            node = launch.function.add_to(graph, node, launch.description)
        return get(c_void_p, "cuGraphInstantiateWithFlags", graph, 0)
    finally:
        call("cuGraphDestroy", graph)
