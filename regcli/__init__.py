"""regcli: two point clouds in, the right transform out.

Names load on first use, so that importing the package costs nothing.
"""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

__version__ = "0.2.0"

if TYPE_CHECKING:
    from regcli.api import align
    from regcli.core.cloud import Cloud
    from regcli.core.errors import AlignmentError, InputError, MachineError, RegcliError
    from regcli.core.result import Result
    from regcli.core.sim3 import Sim3
    from regcli.io.clouds import read_cloud
    from regcli.io.transforms import read_transform
    from regcli.jobs.compare.figures import CompareResult
    from regcli.jobs.compare.run import compare
    from regcli.jobs.merge.entry import MergeError, MergeResult, merge
    from regcli.jobs.traj.run import TrajResult, traj
    from regcli.jobs.write_cloud import write_cloud

__all__ = [
    "AlignmentError",
    "Cloud",
    "CompareResult",
    "InputError",
    "MachineError",
    "MergeError",
    "MergeResult",
    "RegcliError",
    "Result",
    "Sim3",
    "TrajResult",
    "align",
    "compare",
    "merge",
    "read_cloud",
    "read_transform",
    "traj",
    "write_cloud",
]
_HOMES = {
    "align": "api",
    "Cloud": "core.cloud",
    "Result": "core.result",
    "Sim3": "core.sim3",
    "read_cloud": "io.clouds",
    "read_transform": "io.transforms",
    "compare": "jobs.compare.run",
    "CompareResult": "jobs.compare.figures",
    "merge": "jobs.merge.entry",
    "MergeError": "jobs.merge.entry",
    "MergeResult": "jobs.merge.entry",
    "traj": "jobs.traj.run",
    "TrajResult": "jobs.traj.run",
    "write_cloud": "jobs.write_cloud",
}


def __getattr__(name: str) -> Any:
    if name == "compat":
        return importlib.import_module("regcli.compat")
    if name not in __all__:
        raise AttributeError(f"module 'regcli' has no attribute {name!r}")
    return getattr(importlib.import_module("regcli." + _HOMES.get(name, "core.errors")), name)


def __dir__() -> list[str]:
    return [*__all__, "compat", "__version__"]
