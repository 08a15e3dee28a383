"""Starting another Python that sees the same regcli."""

from __future__ import annotations

import os
import sys
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import subprocess


def can_start() -> bool:
    """In a program that embeds Python, `sys.executable` may be that program."""
    return os.path.basename(sys.executable or "").lower().startswith("python")


def start(program: str, threads: int, *descriptors: int) -> subprocess.Popen[bytes]:
    """It prints nothing, and Ctrl-C is left to its parent. It inherits only these descriptors."""
    import subprocess

    settings = {
        "PYTHONPATH": os.pathsep.join(map(str, sys.path)),
        "REGCLI_THREADS": str(threads),
        "OPENBLAS_NUM_THREADS": "1",
    }
    return subprocess.Popen(
        [sys.executable, "-P", "-c", program],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        env=os.environ | settings,
        pass_fds=descriptors,
        start_new_session=True,
    )
