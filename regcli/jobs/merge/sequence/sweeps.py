"""Reading the sweeps of a sequence, with their places in time."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from regcli.core.arrays import Array, lengths, packed
from regcli.core.cloud import Cloud
from regcli.core.crs import Crs
from regcli.core.errors import InputError
from regcli.core.sim3 import Sim3
from regcli.io.clouds import read_cloud
from regcli.io.files import suffix
from regcli.io.lidar_bin import Layout
from regcli.io.sweeps import point_times
from regcli.jobs.merge.plan import Plan
from regcli.jobs.merge.sequence import motion
from regcli.registration.coordinate_systems import cartesian_crs
from regcli.registration.paired.sample import middle
from regcli.registration.unpaired.pyramid import STRAY_RADIUS
from regcli_kernels import layout

_SAMPLE_POINTS = 256
_JITTER = 0.2  # an interval within this of a whole number of ticks is that number
_FAST_ODOMETRY = 0.75  # with poses at most this share of a sweep apart, it knows the motion within


@dataclass(frozen=True, eq=False)
class Sweep:
    """Times are in ticks: the usual interval between two sweeps is 1."""

    index: int
    points: Array  # the usable ones
    rows: int  # in the file
    centre: Array
    radius: float  # the median distance from the centre
    sample: Array  # a few of the points, without strays
    # A skewed sweep is tracked at its middle, where an error in the velocity moves it least.
    time: float
    phases: Array | None  # of the points, after `time`; None if there is no skew to undo
    delay: float  # from the stamp to `time`
    notes: tuple[str, ...]
    crs: Crs | None

    def straight(self, velocity: Array) -> Array:
        """The points as the sensor would have seen them at `time`."""
        if self.phases is None or not velocity.any():
            return self.points
        return motion.deskew(self.points, self.phases, motion.through(velocity, velocity))


class _Timed(NamedTuple):
    points: Array
    phases: Array | None = None
    delay: float = 0.0


class Sweeps:
    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        self.ticks, self._period = _ticks(plan.stamps, len(plan.paths))
        self._bin_columns: int | None = None
        self.deskewed: set[int] = set()  # the sweeps that were found to have times per point

    def read(self, index: int) -> Sweep:
        path = self.plan.paths[index]
        cloud = self._cloud(index, whole=self.plan.deskew)
        notes = list(cloud.notes)
        crs = cartesian_crs(cloud, path, notes.append)
        points, phases, delay = self._timed(index, cloud)
        points = packed(points)
        with np.errstate(over="ignore", invalid="ignore"):
            sizes = np.abs(points) @ np.ones(3, points.dtype)
        usable = (sizes > 0) & (sizes < layout.HUGE)
        if not usable.all():
            points = points[usable]
            phases = None if phases is None else phases[usable]
        rows = np.random.default_rng(0).random(min(len(points), _SAMPLE_POINTS)) * len(points)
        sample = points[rows.astype(np.intp)].astype(np.float64)
        centre, radius = middle(sample)
        sample = sample[lengths(sample - centre) <= STRAY_RADIUS * radius]
        time = self.ticks[index] + delay
        return Sweep(
            index, points, len(cloud), centre, radius, sample, time, phases, delay, (*notes,), crs
        )

    def is_timed(self, index: int) -> bool:
        """Whether the sweep's points have times of their own."""
        self.read(index)
        return index in self.deskewed

    def at_stamp(self, index: int, before: Array, after: Array) -> Cloud:
        """The whole cloud, de-skewed by the velocities before and after the sweep's middle."""
        cloud = self._cloud(index, whole=True)
        points, phases, delay = self._timed(index, cloud)
        if phases is not None:
            straight = motion.deskew(points, phases, motion.through(before, after))
            points = to_stamp(delay, before, after).inverse().apply(straight)
        return replace(cloud, points=points)

    def start(self, sweep: Sweep) -> Sim3 | None:
        """The user's pose of the sensor at the sweep's `time`."""
        poses, index = self.plan.start, sweep.index
        pose = poses[index] if poses else None
        if poses is None or pose is None or not sweep.delay:
            return pose
        ahead = 1 if sweep.delay > 0 else -1
        for other in (index + ahead, index - ahead):
            if 0 <= other < len(poses) and (neighbour := poses[other]):
                share = sweep.delay / (self.ticks[other] - self.ticks[index])
                return pose @ motion.motion_of(share * motion.twist_of(pose.inverse() @ neighbour))
        return pose

    def _cloud(self, index: int, whole: bool) -> Cloud:
        """Telling a .bin's row length by its content takes longer than tracking it on a GPU, so
        the first file's serves for the others."""
        path, hints = self.plan.paths[index], self.plan.hints
        if self._bin_columns and suffix(path) == ".bin":
            with suppress(InputError):
                return read_cloud(path, whole, hints, bin_columns=self._bin_columns)
        cloud = read_cloud(path, whole, hints)
        if isinstance(cloud.native, Layout) and not self._bin_columns:
            self._bin_columns = cloud.native.width
        return cloud

    def _timed(self, index: int, cloud: Cloud) -> _Timed:
        stamp = self.plan.stamps[index] if self.plan.stamps else None
        seconds = point_times(cloud, stamp) if self.plan.deskew else None
        if seconds is None:
            return _Timed(cloud.points)
        self.deskewed.add(index)
        first, last = float(seconds.min()), float(seconds.max())
        path = None if stamp is None else self._odometry(stamp, first, last)
        points = np.where(
            cloud.points.any(axis=1, keepdims=True), cloud.points, np.nan
        )  # no return
        if path:
            return _Timed(motion.deskew(points, seconds, path))
        period = self._period or last - first  # without stamps, one sweep follows on the other
        halfway = (first + last) / 2
        return _Timed(points, (seconds - halfway) / period, halfway / period)

    def _odometry(self, stamp: float, first: float, last: float) -> motion.Path | None:
        """The user's path about the stamp, if it has several poses during the sweep."""
        odometry = self.plan.odometry
        if odometry is None or odometry.stamps is None:
            return None
        span = stamp + np.array([min(first, 0), max(last, 0)])
        low, high = np.searchsorted(odometry.stamps, span)
        if (low == 0 and odometry.stamps[0] > span[0]) or high == len(odometry):
            return None
        near = odometry.rows(np.arange(max(low - 1, 0), high + 1)).delayed(-stamp)
        assert near.stamps is not None
        if np.diff(near.stamps).max() > _FAST_ODOMETRY * (last - first):
            return None

        def path(seconds: Array) -> tuple[Array, Array]:
            poses = near.at(np.append(seconds, 0))
            back = poses.rotations[-1].T
            return back @ poses.rotations[:-1], (
                poses.positions[:-1] - poses.positions[-1]
            ) @ back.T

        covered = np.isfinite(path(np.linspace(first, last, 32))[1]).all()
        return path if covered else None


def to_stamp(delay: float, before: Array, after: Array) -> Sim3:
    """From a sweep's frame at its stamp to that at its middle, `delay` later."""
    (rotation,), (position,) = motion.through(before, after)(np.array([-delay]))
    return Sim3(1.0, rotation, position)


def _ticks(stamps: Sequence[float] | None, count: int) -> tuple[list[float], float | None]:
    """Each sweep's time in usual intervals, and that interval in seconds if it is known."""
    intervals = np.diff(stamps or [0.0, 0.0])
    period = float(np.median(intervals))
    if not period:
        return [float(index) for index in range(count)], None
    steps = np.maximum(np.abs(intervals / period), _JITTER)
    whole = np.maximum(np.rint(steps), 1)
    steps = np.where(np.abs(steps - whole) < _JITTER, whole, steps)
    return [0.0, *np.cumsum(steps).tolist()], period
