"""A track's poses at the sweeps' stamps, and how the submaps' corrections move them."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from itertools import pairwise

import numpy as np

from regcli.core.arrays import Array
from regcli.core.sim3 import Sim3
from regcli.jobs.merge.links import Attempt, Link
from regcli.jobs.merge.sequence import motion
from regcli.jobs.merge.sequence.sweeps import to_stamp
from regcli.jobs.merge.sequence.track import Placed

Velocities = tuple[Array, Array]  # before and after a sweep's middle, per tick


class Path:
    def __init__(self, placed: Sequence[Placed]) -> None:
        self._placed = placed
        self.velocities = _velocities(placed)
        self.poses = {  # in the track's frame
            one.index: one.pose @ to_stamp(one.delay, *self.velocities[one.index])
            if one.delay
            else one.pose
            for one in placed
        }

    def links(self) -> Iterator[Link]:
        """Each step, as a link onto the sweep before. Its figures are against the local map."""
        for target, source in pairwise(self._placed):
            found, frame = source.match, self.poses[target.index]
            assert found is not None
            yield Link(
                Attempt(source.index, target.index, "neighbour"),
                transform=frame.inverse() @ self.poses[source.index],
                confidence=found.confidence,
                information=found.information(frame),
                figures={
                    "fitness": found.fitness,
                    "inlier_rmse": found.inlier_rmse,
                    "purity": found.contact.consistency,
                    "overlap": found.contact.overlap,
                },
            )

    def corrected(self, anchors: Mapping[int, Sim3], rigidly: bool) -> dict[int, Sim3]:
        """With the anchors at these poses. Between two, one's correction fades into the other's."""
        marks = sorted(anchors)[: 1 if rigidly else None]
        corrections = [anchors[index] @ self.poses[index].inverse() for index in marks]
        places = np.interp(list(self.poses), marks, np.arange(len(marks))).tolist()
        moved = {}
        for (index, pose), place in zip(self.poses.items(), places, strict=True):
            before, share = int(place), place % 1
            moved[index] = corrections[before] @ pose
            if share:
                gap = moved[index].inverse() @ corrections[before + 1] @ pose
                moved[index] @= motion.motion_of(share * motion.twist_of(gap))
        return moved


def _velocities(placed: Sequence[Placed]) -> dict[int, Velocities]:
    """Beyond the track's ends, the acceleration goes on as it was."""
    steps = np.array([one.velocity for one in placed[1:]] or [np.zeros(6)])
    extended = np.pad(steps, ((1, 1), (0, 0)), "reflect", reflect_type="odd")
    return {one.index: pair for one, pair in zip(placed, pairwise(extended), strict=False)}


def residual(link: Link, poses: Sequence[Sim3]) -> float:
    """The RMS distance by which the poses miss a step, on its matched points."""
    assert link.transform is not None
    assert link.information is not None
    step = poses[link.attempt.target].inverse() @ poses[link.attempt.source]
    error = motion.twist_of(step @ link.transform.inverse())
    return float(np.sqrt(abs(error @ link.information @ error) / link.information[3, 3]))
