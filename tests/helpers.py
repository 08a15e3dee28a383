import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from regcli.core.sim3 import Sim3, rotation_about

ROOT = Path(__file__).parent.parent
SAMPLES = ROOT / "sample_data"
SHARED = Path(
    os.environ.get("REGCLI_SHARED", ROOT.parent / "shared")
)  # real data and peers, where present
TRUTH = Sim3(1.25, rotation_about([0.2, -0.4, 0.6]), np.array([4.0, -7.0, 1.5]))
RIGID = Sim3(1.0, TRUTH.rotation, TRUTH.translation)
COMMAND = [sys.executable, "-m", "regcli"]


def scene(rng, count=400):
    return rng.uniform((-8, -5, 1), (12, 7, 6), (count, 3))


def pair(seed=0, count=400, wrong=0.0, noise=0.002, truth=TRUTH):
    """The first `wrong` share of the targets are other points of the scene."""
    rng = np.random.default_rng(seed)
    source = scene(rng, count)
    target = truth.apply(source) + rng.normal(0, noise, source.shape)
    target[: round(wrong * count)] = truth.apply(scene(rng, round(wrong * count)))
    return source, target


def miss(found, truth, points):
    """How far apart the two transforms put the worst point."""
    return np.nanmax(np.linalg.norm(found.apply(points) - truth.apply(points), axis=1))


def cli(*arguments, text=True, **options):
    return subprocess.run(
        [*COMMAND, *map(str, arguments)], capture_output=True, text=text, check=False, **options
    )


def open3d():
    return pytest.importorskip("open3d", reason="Open3D cannot be imported", exc_type=ImportError)


def written_kernels():
    """The name of every Triton kernel in the source."""
    files = (ROOT / "kernels" / "regcli_kernels" / "gpu").glob("*.py")
    return {
        f"{file.stem}.{name}"
        for file in files
        for name in re.findall(r"def (\w+)_kernel\(", file.read_text())
    }
