"""Outlines in tilted planes, or in different ones, turned until both lie across the same axis.

`unpaired.walls` needs that, because ICP can hold only the unknowns of a coordinate axis.
"""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from regcli.backends.paired.base import Data
from regcli.core.arrays import Array
from regcli.core.errors import Refusal
from regcli.core.result import Result
from regcli.core.sim3 import Sim3, rotation_about
from regcli.registration.outlines import Outline, find_outline
from regcli.registration.paired.sample import one_per_stretch
from regcli.registration.pairing import Job
from regcli_kernels import layout

_SAMPLE_ROWS = 1024
_PARALLEL_DEGREES = 10  # planes this near to parallel have the same side up


def align_levelled(job: Job) -> Result | None:
    """None unless the clouds are outlines that need turning."""
    source = None if job.options.yaw_only else _outline(job.source)
    target = _outline(job.target) if source else None
    if source is None or target is None:
        return None
    cosine = target.normal @ (job.start or Sim3()).rotation @ source.normal
    if source.axis is not None and source.axis == target.axis and cosine > 0:
        return None

    axis = int(np.abs(target.normal).argmax())
    up = np.eye(3)[axis] * np.sign(target.normal[axis])
    side_is_known = job.start is not None or abs(cosine) > np.cos(np.radians(_PARALLEL_DEGREES))
    sides = [np.copysign(1, cosine)] if side_is_known else [1, -1]
    target_turn = _turn(target.normal, up)
    results = [_run_turned(job, _turn(side * source.normal, up), target_turn) for side in sides]
    by_shape = [result for result in results if result.pairing == "none"]
    return _likelier_side(by_shape, job) if len(by_shape) == 2 else results[0]


def _outline(points: Data) -> Outline | None:
    if not isinstance(points, np.ndarray):
        return None
    rows = one_per_stretch(len(points), _SAMPLE_ROWS, np.random.default_rng(0))
    sample = points[rows].astype(np.float64)
    sizes = np.abs(sample) @ np.ones(3)
    usable = (sizes > 0) & (sizes < layout.HUGE)
    return find_outline(sample[usable], usable.mean() * len(points))


def _turn(normal: Array, up: Array) -> Sim3:
    """The least turn from `normal` to `up`. It keeps the origin, which may be the sensor."""
    axis = np.cross(normal, up)
    sine = np.linalg.norm(axis)
    axis = axis / sine if sine > 0 else np.roll(up, 1)
    return Sim3(rotation=rotation_about(axis * np.arctan2(sine, normal @ up)))


def _run_turned(job: Job, source_turn: Sim3, target_turn: Sim3) -> Result:
    """The result of the job on the turned clouds, in the frames of the given ones."""
    source, target = (np.asarray(points) for points in (job.source, job.target))
    start = target_turn @ job.start @ source_turn.inverse() if job.start else None
    turned = replace(job, source=source_turn.apply(source), target=target_turn.apply(target))
    result = replace(turned, start=start).run()

    back = target_turn.inverse()
    if result.transform:
        result.transform = back @ result.transform @ source_turn
    result.alternatives = [
        replace(other, transform=back @ other.transform @ source_turn)
        for other in result.alternatives
    ]
    if result.information is not None:
        both = np.kron(np.eye(2), back.rotation)
        result.information = both @ result.information @ both.T
    directed = [motion for motion in result.evidence.get("unheld", ()) if motion["axis"]]
    for motion in directed:
        motion["axis"] = back.apply(motion["axis"]).round(4).tolist()
    if directed and back.degrees > 0:
        result.warnings.append(
            "these directions are those after the target's plane is levelled; "
            "the report's evidence.unheld has them in the target's own frame"
        )
    return result


def _likelier_side(results: list[Result], job: Job) -> Result:
    """Of the results with either side of the source's plane up. At most one of them is right."""
    best, rival = sorted(results, key=lambda r: (r.ok, r.confidence or 0.0), reverse=True)
    doubtful = rival.ok
    if best.confidence is not None and rival.confidence is not None:
        neither_or_one = max(1 - best.confidence * rival.confidence, 1e-12)
        confidence = best.confidence * (1 - rival.confidence) / neither_or_one
        best = replace(best, confidence=confidence)
        doubtful = confidence < job.options.min_confidence
    if not (best.ok and doubtful):
        return best
    cause = "the scene is ambiguous: the outlines fit with either side of the source's plane up"
    return best.refused(Refusal("ambiguous", cause, "give a rough start with --init"))
