"""A second process that compiles the later loops of a first unpaired job, while the job compiles the earlier ones.

Numba compiles on one core. The two processes share only the cache, so whatever this one fails to do, the job does.
"""

from __future__ import annotations

import atexit
import contextlib
import functools
import os
import sys

import numpy as np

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
    import subprocess

    is_python = (
        os.path.basename(sys.executable or "").lower().startswith("python")
    )  # and not a program that embeds it
    if is_python and thread_count() > 1 and not cache.why_unwritable():
        env, nowhere = (
            os.environ | {"PYTHONPATH": os.pathsep.join(map(str, sys.path))},
            subprocess.DEVNULL,
        )
        with contextlib.suppress(OSError):
            command = sys.executable, "-P", "-c", _PROGRAM
            child = subprocess.Popen(
                command, stdin=nowhere, stdout=nowhere, stderr=nowhere, env=env
            )
            atexit.register(child.wait)
            atexit.register(child.kill)


def use_later_loops(backend: ScanBackend) -> None:
    shape, point, pose = Shape.of(1, 1.0), np.zeros((1, 3), np.float32), poses.of([Sim3()])
    empty = Surface(Grid(point, np.zeros(2 * shape.rows + 1, np.int32), shape), point, 1.0)
    backend.sums(
        IcpSettings(empty, empty, Model(), layout.GICP, LOSSES["l2"], 1.0, (1.0, 1.0), 0.0),
        pose[0],
        [layout.GICP],
    )
    backend.propose(
        np.zeros((layout.MATCH, 1), np.float32), np.ones(1), Compatibility(1.0), Model()
    )
    backend.contact(empty, empty, pose, 1)
