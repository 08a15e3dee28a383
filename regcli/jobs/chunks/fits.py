"""Fitting one chunk onto another through the frames that they share, pixel by pixel."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from regcli.core.arrays import Array, finite_rows
from regcli.core.errors import InputError
from regcli.core.options import Options
from regcli.core.result import Result
from regcli.core.stages import Stages
from regcli.jobs.chunks.chunk import Chunk
from regcli.registration.align import align_pair
from regcli.registration.inputs import Inputs
from regcli.registration.paired import confidence
from regcli.registration.paired.sample import middle, one_per_stretch

_ANCHORS = 1024


@dataclass(eq=False)
class Fit:
    """Lengths are in the target's units."""

    result: Result
    anchors: Array  # pixels on which the two agree, in the source's frame
    radius: float = np.nan  # of the shared points
    camera_gap: float = np.nan  # the median distance between the two estimates of a shared camera

    @property
    def relative(self) -> float:
        """The median residual as a share of the radius, which can be compared between chunks of any scale."""
        return (
            self.result.residuals.median / self.radius
            if self.result.residuals and self.radius > 0
            else np.nan
        )


def fit_frames(source: Chunk, these: range, target: Chunk, those: range, options: Options) -> Fit:
    if source.size != target.size:
        raise InputError(
            f"{source.path}: its maps have shape {source.size} and those of {target.path} {target.size}, so their "
            "pixels cannot be paired; use the files of one run"
        )
    weights = confidence.combine(source.confidences(these), target.confidences(those))
    moving, fixed = source.points(these), target.points(those)
    usable = np.flatnonzero((weights > 0) & finite_rows(moving) & finite_rows(fixed))
    if len(usable) < 3:
        return Fit(
            Result(reason="no pixels have a depth and a confidence in both"), np.empty((0, 3))
        )
    rows = usable[one_per_stretch(len(usable), _ANCHORS, np.random.default_rng(options.seed))]
    del usable
    result = align_pair(Inputs(moving, fixed, weights), options, Stages())
    if result.reason:  # the advice after it is about `align`'s inputs
        result.reason = result.reason.partition("; ")[0]
    anchors, partners = moving[rows].astype(np.float64), fixed[rows].astype(np.float64)
    if (transform := result.transform) is None or result.residuals is None:
        return Fit(result, anchors)
    left = np.linalg.norm(transform.apply(anchors) - partners, axis=1)
    agreeing = left <= max(result.residuals.threshold, np.quantile(left, 0.1))
    gaps = [
        np.linalg.norm(
            transform.apply(source.cameras[i].translation) - target.cameras[j].translation
        )
        for i, j in zip(these, those, strict=True)
    ]
    return Fit(result, anchors[agreeing], middle(partners[agreeing])[1], float(np.median(gaps)))
