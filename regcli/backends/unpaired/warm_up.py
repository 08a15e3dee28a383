"""Compiling on two cores during the first unpaired job.

Numba compiles on one core, so a second process compiles the job's later loops while the job
compiles its earlier ones. They share only the cache: the job compiles whatever it does not find.
"""

from __future__ import annotations

import atexit
import contextlib
import functools

import numpy as np

from regcli.backends import interpreters
from regcli.backends.threads import thread_count
from regcli.backends.unpaired import poses
from regcli.backends.unpaired.base import (
    Compatibility,
    Grid,
    IcpSettings,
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
    "from regcli.backends.unpaired import cpu, warm_up; warm_up.use_later_loops(cpu.NumbaScans())"
)


@functools.cache
def begin() -> None:
    """Start the second process, if it can help. It ends with this one at the latest."""
    if not interpreters.can_start() or thread_count() == 1 or cache.why_unwritable():
        return
    with contextlib.suppress(OSError):
        child = interpreters.start(_PROGRAM, 1)
        atexit.register(child.wait)
        atexit.register(child.kill)  # exit handlers run in reverse order


def use_later_loops(backend: ScanBackend) -> None:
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
    correspondences = np.zeros((layout.MATCH, 1), np.float32)

    backend.sums(settings, identity[0], [layout.GICP])
    backend.propose(correspondences, np.ones(1), Compatibility(1.0), Model())
    backend.contact(surface, surface, identity, 1)
    backend.sight(surface, backend.render(point, 1, np.ones(3)), identity, 1, 1.0)
