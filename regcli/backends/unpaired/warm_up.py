"""Compiling on several cores during the first unpaired job.

Numba compiles on one core, so other processes compile the job's later loops while the job compiles
its earlier ones. They share only the cache: the job compiles whatever it does not find.
"""

from __future__ import annotations

import atexit
import contextlib
import functools
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from regcli.backends import interpreters
from regcli.backends.threads import thread_count
from regcli.backends.unpaired import poses
from regcli.backends.unpaired.base import (
    Compatibility,
    Grid,
    IcpSettings,
    Order,
    ScanBackend,
    Shape,
    Surface,
)
from regcli.core.losses import LOSSES
from regcli.core.procrustes import Model
from regcli.core.sim3 import Sim3
from regcli_kernels import layout
from regcli_kernels.runtime import cache

_PROGRAM = (
    "import gc; gc.disable(); from regcli.backends.unpaired import cpu, warm_up; "
    "warm_up.use_later_loops(cpu.NumbaScans(), {})"
)
# The stages that each other process takes, by their number. Each process takes about as long as the
# job needs for the stages that are left.
_SHARES = (
    (),
    (("propose", "icp", "contact", "sight", "distances"),),
    (("match", "propose", "sight"), ("icp", "contact", "distances")),
    (("propose", "sight"), ("icp", "contact"), ("describe", "match", "distances")),
)


@functools.cache
def begin() -> None:
    """Start the other processes, if they can help. They end with this one at the latest."""
    if not interpreters.can_start() or cache.why_unwritable():
        return
    for stages in _SHARES[min(thread_count(), len(_SHARES)) - 1]:
        with contextlib.suppress(OSError):
            child = interpreters.start(_PROGRAM.format(stages), 1)
            atexit.register(child.wait)
            atexit.register(child.kill)  # exit handlers run in reverse order


def use_later_loops(backend: ScanBackend, stages: Sequence[str] | None = None) -> None:
    """Run those loops on a surface of one point, with the argument types of a real job."""
    shape = Shape.of(1, 1.0)
    point = np.zeros((1, 3), np.float32)
    starts = np.zeros(2 * shape.rows + 1, np.int32)
    columns = np.zeros((3, 32), np.float32)
    surface = Surface(Grid(point, starts, shape, columns), point, 1.0, np.ones(1, np.float32))
    identity = poses.of([Sim3()])
    settings = IcpSettings(
        surface, surface, Model(), layout.GICP, LOSSES["l2"], 1.0, (1.0, 1.0), 0.0
    )
    table = np.zeros((layout.MATCH, 1), np.float32)
    described = replace(surface, descriptors=np.zeros((1, layout.DESCRIPTOR), np.float32))

    def sight() -> None:
        backend.sight(surface, backend.render(point, 1, np.ones(3)), identity, 1, 1.0)

    work: dict[str, Callable[[], object]] = {
        "describe": lambda: backend.describe(surface),
        "match": lambda: backend.correspondences(described, described, Order(0, 2, 1, 0)),
        "propose": lambda: backend.propose(table, np.ones(1), Compatibility(1.0), Model()),
        "icp": lambda: backend.begin(settings, identity),
        "contact": lambda: backend.contact(surface, surface, identity, 1),
        "sight": sight,
        "distances": lambda: backend.distances(point, lambda _: surface.grid, identity[0], [1.0]),
    }
    for stage in stages or work:
        work[stage]()
