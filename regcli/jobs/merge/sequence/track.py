"""A track: sweeps that were each registered onto the local map of those before."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from statistics import median
from typing import NamedTuple

import numpy as np

from regcli.backends.unpaired.base import ScanBackend
from regcli.core.arrays import Array
from regcli.core.errors import Refusal
from regcli.core.options import Options
from regcli.core.sim3 import Sim3
from regcli.jobs.merge.sequence import motion, steps
from regcli.jobs.merge.sequence.local_map import LocalMap
from regcli.jobs.merge.sequence.matching import Match, Part, Patch, match
from regcli.jobs.merge.sequence.submaps import Submap
from regcli.jobs.merge.sequence.sweeps import Sweep
from regcli.registration.unpaired import icp
from regcli.registration.unpaired.pyramid import COARSE_POINTS, Level, Scan

_SWEEP_POINTS = 16_000  # at most, after downsampling
_SPARSE_SHARE = 0.45  # or this share of a sweep that has few, so that normals find neighbours
_VOXEL_LEEWAY = 1.3  # the voxel follows the scene once it is this far off
_KEYFRAME_VOXELS = 1.5  # a sweep is a keyframe once the sensor has moved this far,
_KEYFRAME_FITNESS = 0.9  # or its fitness is under this share of the best since the last
_SUBMAP_RADII = 1.0  # of travel
_SUBMAP_KEYFRAMES = 40  # at most
_RECENT_STEPS = 10  # whose evidence the next is compared with
_LONGEST_PREDICTION = 3.5  # in ticks; after a longer gap the velocity says nothing
_LONGEST_FIRST_STEP = 1.5
_SKEW_VOXELS = 0.2  # a sweep is de-skewed again while its new velocity moves it by more
_DESKEWINGS = 3
_SAME_POSE_VOXELS = 3
_OPENING_SWEEPS = 3  # a track's first sweeps, whose mean velocity checks its first step
_STEADY_VOXELS = 0.2  # a first step that misses that velocity by more is registered again
_WEAK_STEPS = 4  # in a row, at most
_SMOOTH_VOXELS = 0.7  # a prediction that usually misses by less needs no rough ICP
_JOLT = 4  # times the usual miss of the prediction; the search has to confirm such a step
_AS_PLAUSIBLE = 3  # a rival may be this many times as far from the prediction


@dataclass(frozen=True, eq=False, slots=True)
class Placed:
    index: int
    time: float
    delay: float
    pose: Sim3  # at `time`, in the track's frame
    velocity: Array  # since the sweep before, per tick
    match: Match | None  # None for a track's first sweep


@dataclass
class Trail:
    """What a track leaves behind."""

    placed: list[Placed] = field(default_factory=list)
    submaps: list[Submap] = field(default_factory=list)
    descriptor_sets: int = 0


class Step(NamedTuple):
    """A sweep where it may belong."""

    match: Match
    patch: Patch
    surprise: float = np.inf  # voxels between the pose and its prediction, if it had one


class Track:
    def __init__(
        self, backend: ScanBackend, options: Options, sweep: Sweep, start: Sim3 | None
    ) -> None:
        self._backend, self._options = backend, options
        self.trail = Trail(
            [Placed(sweep.index, sweep.time, sweep.delay, Sim3(), np.zeros(6), None)]
        )
        self.voxel = self.spacing = 0.0
        self._adapt_voxel(sweep)
        self._last, self._last_start = sweep, start
        self._opening = [(sweep, start)]
        self._surprises: deque[float] = deque(maxlen=_RECENT_STEPS)
        self._travel = 0.0  # within the open submap
        self._best_fitness = 0.0  # since the last keyframe
        self._begin_map(self.last.velocity)

    def __len__(self) -> int:
        return len(self.trail.placed)

    @property
    def last(self) -> Placed:
        return self.trail.placed[-1]

    @property
    def _recent(self) -> list[Placed]:
        return self.trail.placed[-_RECENT_STEPS:]

    def follow(self, sweep: Sweep, start: Sim3 | None) -> Step | Refusal:
        """Registers the sweep from its predicted pose. `start` is the user's pose of it."""
        guided = self._guided(start)
        usual = median(self._surprises or [np.inf])
        refusal = steps.DOUBTED
        for predicted, near in self._starts(sweep, guided, smooth=usual < _SMOOTH_VOXELS):
            step = self._register(sweep, predicted, guided, near)
            may_improve = self._map.pending or not step.match.converged
            if may_improve and not self._fits(step) and steps.nearly_fits(step.match):
                self._map.refresh()
                step = self._register(sweep, step.match.pose, guided, near=True)
            if not self._fits(step):
                continue
            step = step._replace(surprise=self._distance(sweep, step.match.pose, predicted))
            if predicted is guided:
                return step
            if step.match.slides and self._coasts(sweep, step):
                return step._replace(match=step.match._replace(degenerate=0))
            if step.match.slides:
                refusal = steps.SLIDING if steps.is_bare(step.match) else refusal
            elif len(self) > 1 and step.surprise < max(_SAME_POSE_VOXELS, _JOLT * usual):
                return step
            else:
                return self._confirm(sweep, step, predicted)
        return refusal

    def find(self, sweep: Sweep) -> Step | Refusal:
        """Places the sweep by the global search, without a prediction."""
        found = self._search(sweep, None)
        if not found:
            return steps.DOUBTED
        best = found[0]
        self._map.refresh()
        step = self._register(sweep, best.pose, None, near=True)
        moved = self._distance(sweep, step.match.pose, best.pose)
        if step.match.slides and self._fits(step):
            return steps.SLIDING
        if step.match.slides or moved > _SAME_POSE_VOXELS or not steps.nearly_fits(step.match):
            return steps.DOUBTED
        if any(self._rivals(sweep, step, found)):
            return steps.AMBIGUOUS
        if best.confidence >= self._options.min_confidence:
            return step._replace(match=step.match._replace(confidence=best.confidence))
        # The search saw two sweeps. The whole map may confirm what it only favours.
        return step if best.confidence > 0.5 and self._fits(step) else steps.DOUBTED

    def extend(self, sweep: Sweep, start: Sim3 | None, step: Step) -> None:
        found = step.match
        velocity = self._velocity_to(sweep, found.pose)
        self.trail.placed.append(
            Placed(sweep.index, sweep.time, sweep.delay, found.pose, velocity, found)
        )
        self._last, self._last_start = sweep, start
        self._opening = [*self._opening, (sweep, start)] if len(self) <= _OPENING_SWEEPS else []
        if np.isfinite(step.surprise):
            self._surprises.append(step.surprise)

        moved = motion.rms_shift(self._keyframe_pose.inverse() @ found.pose, sweep.sample)
        self._best_fitness = max(self._best_fitness, found.fitness)
        changed = found.fitness < _KEYFRAME_FITNESS * self._best_fitness
        if moved > _KEYFRAME_VOXELS * self.voxel or changed:
            self._travel += moved
            self._add_keyframe(sweep, step.patch)
        if self._travel > _SUBMAP_RADII * sweep.radius or len(self._open) >= _SUBMAP_KEYFRAMES:
            self._close_submap()
            self._adapt_voxel(sweep)

    def restarted(self) -> Track:
        """The track with its opening steps registered again from their mean velocity, if needed.

        The first step has no prediction, and ICP from rest can stop where the sweep repeats the
        sampling pattern of the one before.
        """
        if len(self._opening) < _OPENING_SWEEPS or all(start for _, start in self._opening):
            return self
        (first, first_start), *others = self._opening
        velocity = motion.twist_of(self.last.pose) / (self.last.time - first.time)
        predictions = [motion.motion_of((one.time - first.time) * velocity) for one, _ in others]
        poses = [one.pose for one in self.trail.placed[1:]]
        if self._distance(first, predictions[0], poses[0]) < _STEADY_VOXELS:
            return self
        again = Track(self._backend, self._options, first, first_start)
        again._surprises = self._surprises
        again.trail.descriptor_sets = self.trail.descriptor_sets
        for (sweep, start), predicted, before in zip(others, predictions, poses, strict=True):
            step = again._register(sweep, predicted, None, near=True)
            elsewhere = self._distance(sweep, step.match.pose, before) > _SAME_POSE_VOXELS
            if elsewhere or step.match.slides or not again._fits(step):
                return self
            again.extend(sweep, start, step)
        return again

    def end(self) -> Trail:
        if self._open:
            self._close_submap()
        return self.trail

    def _starts(
        self, sweep: Sweep, guided: Sim3 | None, smooth: bool
    ) -> Iterator[tuple[Sim3, bool]]:
        """The user's step; the last velocity; and the usual one, in case the last was a jolt.

        With each, whether to take it for near. ICP from afar costs more, and where there is little
        structure it follows the sensor's sampling pattern.
        """
        predictions = [guided] if guided else []
        elapsed = sweep.time - self.last.time
        steady = elapsed <= (_LONGEST_PREDICTION if len(self) > 1 else _LONGEST_FIRST_STEP)
        if steady:
            predictions.append(self.last.pose @ motion.motion_of(elapsed * self.last.velocity))
        for predicted in predictions:
            yield predicted, smooth
            yield predicted, not smooth
        if steady and len(self) > 1:
            usual = np.median([one.velocity for one in self._recent], axis=0)
            yield self.last.pose @ motion.motion_of(elapsed * usual), False

    def _fits(self, step: Step) -> bool:
        supports = [one.match.support for one in self._recent if one.match]
        return steps.fits(step.match, supports, self._options.min_confidence)

    def _coasts(self, sweep: Sweep, step: Step) -> bool:
        """A track may cross a short stretch in which little holds it."""
        firm = any(one.match.stiffness >= 1 for one in self._recent[-_WEAK_STEPS:] if one.match)
        travel = self._distance(sweep, step.match.pose, self.last.pose)
        return firm and steps.holds_weakly(step.match, step.surprise, travel)

    def _guided(self, start: Sim3 | None) -> Sim3 | None:
        """The pose that the user's step leads to."""
        if start is None or self._last_start is None:
            return None
        step = (self._last_start.inverse() @ start).exact_at(self._last.centre)
        return self.last.pose @ Sim3(1.0, step.rotation, step.translation)

    def _register(self, sweep: Sweep, pose: Sim3, guided: Sim3 | None, near: bool) -> Step:
        """ICP from `pose`. Along degenerate motions, it keeps to `guided`.

        The velocity that de-skews a sweep depends on its pose, so the two are found in turn.
        """
        if sweep.phases is None:
            return self._match(sweep, sweep.points, pose, guided, near)
        longest = np.abs(sweep.phases).max()
        for _ in range(_DESKEWINGS):
            velocity = self._velocity_to(sweep, pose)
            if len(self) == 1:
                self._begin_map(velocity)
            step = self._match(sweep, sweep.straight(velocity), pose, guided, near)
            pose = step.match.pose
            error = motion.motion_of(longest * (self._velocity_to(sweep, pose) - velocity))
            if motion.rms_shift(error, sweep.sample) < _SKEW_VOXELS * self.voxel:
                break
        return step

    def _match(
        self, sweep: Sweep, points: Array, pose: Sim3, guided: Sim3 | None, near: bool
    ) -> Step:
        patch = Patch(self._backend, points, sweep.centre, self.voxel)
        local_map = self._map.patch(self.voxel)
        return Step(match(patch, local_map, pose, self._options, near, guided), patch)

    def _velocity_to(self, sweep: Sweep, pose: Sim3) -> Array:
        elapsed = max(sweep.time - self.last.time, 0.1)
        return motion.twist_of(self.last.pose.inverse() @ pose) / elapsed

    def _confirm(self, sweep: Sweep, step: Step, predicted: Sim3) -> Step | Refusal:
        """For a first step or a jolt: no other pose that fits may be about as plausible."""
        found = self._search(sweep, step.match.pose)
        for rival in self._rivals(sweep, step, found):
            if self._distance(sweep, rival, predicted) < _AS_PLAUSIBLE * step.surprise:
                return steps.AMBIGUOUS
        if found and found[0].confidence >= self._options.min_confidence:
            best = self._settle(step.patch, found[0].pose)
            elsewhere = self._distance(sweep, best.pose, step.match.pose) > _SAME_POSE_VOXELS
            if elsewhere and not steps.rivals(step.match, best, self._options.min_confidence):
                return steps.DOUBTED
        return step

    def _search(self, sweep: Sweep, hint: Sim3 | None) -> list[steps.Candidate]:
        """Against the last sweep. The hint and the results are in the track's frame."""
        last = self.last
        source, target = (
            Scan(self._backend, one.straight(last.velocity)) for one in (sweep, self._last)
        )
        hint = last.pose.inverse() @ hint if hint else None
        candidates, described = steps.search(source, target, self._options, hint)
        self.trail.descriptor_sets += described
        return [one._replace(pose=last.pose @ one.pose) for one in candidates]

    def _rivals(self, sweep: Sweep, step: Step, found: list[steps.Candidate]) -> Iterator[Sim3]:
        """The other poses at which the sweep lies on the map about as well.

        In a scene that repeats, the search favours the pose with the most overlap.
        """
        for start in (one.pose for one in found):
            if self._distance(sweep, start, step.match.pose) > _SAME_POSE_VOXELS:
                other = self._settle(step.patch, start)
                distinct = self._distance(sweep, other.pose, step.match.pose) > _SAME_POSE_VOXELS
                if distinct and steps.rivals(other, step.match, self._options.min_confidence):
                    yield other.pose

    def _settle(self, patch: Patch, start: Sim3) -> Match:
        local_map = self._map.patch(self.voxel)
        return match(patch, local_map, start, self._options, near=True)

    def _distance(self, sweep: Sweep, one: Sim3, other: Sim3) -> float:
        """How far apart two poses put the sweep, in voxels."""
        return motion.rms_shift(one.inverse() @ other, sweep.sample) / self.voxel

    def _begin_map(self, velocity: Array) -> None:
        first = self._last
        self._map = LocalMap(self._backend)
        self._open: dict[int, Part] = {}  # the open submap's keyframes
        patch = Patch(self._backend, first.straight(velocity), first.centre, self.voxel)
        self._add_keyframe(first, patch)

    def _add_keyframe(self, sweep: Sweep, patch: Patch) -> None:
        pose = self._keyframe_pose = self.last.pose
        self._best_fitness = 0.0
        self._open[sweep.index] = keyframe = patch.placed(pose)
        self._map.add(keyframe, pose.apply(sweep.centre), pose.translation)

    def _close_submap(self) -> None:
        submap = Submap.of(self._backend, self._open, self._last.radius, self.voxel)
        self.trail.submaps.append(submap)
        self._open, self._travel = {}, 0.0

    def _adapt_voxel(self, sweep: Sweep) -> None:
        scan = Scan(self._backend, sweep.points)
        self.spacing = scan.unit * scan.spacing
        finest = icp.finest_level(Level.of(scan, scan, 1.0, COARSE_POINTS), self._options)
        wanted = scan.unit * finest.voxel
        if isinstance(self._options.voxel, str):
            most = min(_SWEEP_POINTS, _SPARSE_SHARE * scan.rows)
            wanted = max(wanted, scan.unit * scan.voxel_for(most))
        if not wanted / _VOXEL_LEEWAY < self.voxel < wanted * _VOXEL_LEEWAY:
            self.voxel = wanted
