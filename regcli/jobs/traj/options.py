"""The flags that only `regcli traj` has, checked. The fields' names are keys of the report.

The CLI reads its choices here, so this module does not import NumPy.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

from regcli.core.errors import InputError

# The formats of tables without rotations, and whether each is in degrees.
POSITION_FORMATS = {"positions": False, "gps": True}


@dataclass(frozen=True)
class TimeOptions:
    time_offset: float | str = 0.0  # seconds added to the estimate's stamps, or "auto"
    max_offset: float | None = None
    max_time_diff: float = 0.01
    rpe_delta: int = 1
    interpolate: bool | None = None  # None leaves it to the data

    def __post_init__(self) -> None:
        searching = self.time_offset == "auto"
        if not searching:
            object.__setattr__(self, "time_offset", _parse_offset(self.time_offset))
        if self.max_offset is not None and not (searching and 0 < self.max_offset < math.inf):
            raise InputError(
                "--max-offset bounds --time-offset auto; "
                "give both, with a positive number of seconds"
            )
        if not 0 <= self.max_time_diff < math.inf:
            raise InputError(
                f"--max-time-diff must be seconds, 0 or more, and not {self.max_time_diff}"
            )
        if self.rpe_delta < 1:
            raise InputError(f"--rpe-delta must be 1 or more, and not {self.rpe_delta}")


@dataclass(frozen=True)
class FrameOptions:
    """How the two files' sensors, and their worlds, are related."""

    extrinsic: Any = None  # "auto", or a path, matrix or Sim3: from sensor to body
    no_align: bool = False
    crs: str | None = None

    @property
    def estimates_extrinsic(self) -> bool:
        return isinstance(self.extrinsic, str) and self.extrinsic == "auto"


def _parse_offset(given: float | str) -> float:
    try:
        seconds = float(given)
    except ValueError:
        seconds = math.nan
    if not math.isfinite(seconds):
        raise InputError(f"--time-offset must be seconds or 'auto', and not {given!r}")
    return seconds
