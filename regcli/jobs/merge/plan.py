"""What a merge is asked to do, and what it finds."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from regcli.core.cloud import Cloud
from regcli.core.options import Options
from regcli.core.sim3 import Sim3
from regcli.core.trajectory import Trajectory
from regcli.io.hints import Hints
from regcli.jobs.merge.links import Link, ScanSize


@dataclass(frozen=True)
class Plan:
    """The scans, and how to register them."""

    paths: Sequence[str]
    options: Options
    hints: Hints = field(default_factory=Hints)
    # A rough T_world_scan for each scan. Only a tracked sequence can do without some.
    start: Sequence[Any] | None = None
    unordered: bool = False  # if true, consecutive scans need not overlap
    loops: int = 2  # the most loop closures tried per scan, or per submap of a sequence
    stamps: Sequence[float] | None = None  # of the scans, in seconds
    odometry: Trajectory | None = None  # the sensor's path that `start` was taken from, in order
    deskew: bool = True


class EdgeOutcome(NamedTuple):
    """What the pose graph made of a registered pair."""

    weight: float  # 0 if the edge was dropped
    residual: float  # an RMS distance, in scan 0's unit


@dataclass(eq=False)
class Merged:
    poses: list[Sim3 | None]  # onto scan 0; None for a scan that is not attached to it
    groups: list[list[int]]  # the connected components of the graph
    sizes: list[ScanSize]
    links: list[Link]  # every pair that was tried
    outcomes: dict[Link, EdgeOutcome]  # for the links that have a transform
    descriptor_sets: int  # how many times a scan's descriptors were computed
    warnings: list[str]
    # Each scan onto the first scan of its group.
    group_poses: list[Sim3] = field(default_factory=list)
    # As `group_poses`, before loops were closed and the poses refined.
    before: list[Sim3] | None = None
    tracking: dict[str, int] | None = None  # of a sequence, under the report's keys
    # Reads a scan as it was at the moment of its pose, if that is more than reading its file.
    read: Callable[[int], Cloud] | None = None

    @property
    def attached(self) -> dict[int, Sim3]:
        """The poses that were found, by scan."""
        return {scan: pose for scan, pose in enumerate(self.poses) if pose is not None}

    @property
    def unattached(self) -> list[int]:
        return [scan for scan, pose in enumerate(self.poses) if pose is None]
