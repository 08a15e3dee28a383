"""Whether two trajectories' rotations can be compared, which the RPE needs.

Where the rotations differ after the fit, the cause may be drift, which the RPE is there to measure.
Or it may be a placeholder, another sensor's frame or another convention for quaternions. The
motions between poses tell these apart: with drift alone, both files agree on the direction in
which the sensor moves, in its own frame, and on the axis about which it turns.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from regcli.core.arrays import Array, lengths
from regcli.core.quaternions import degrees_of, quaternions_of, rotations_of
from regcli.core.sim3 import Sim3
from regcli.core.trajectory import Trajectory
from regcli.jobs.traj import motions
from regcli.jobs.traj.association import PosePairs
from regcli.jobs.traj.motions import Motions
from regcli.jobs.traj.options import POSITION_FORMATS

# In degrees. A misfit is the median angle between the two files' directions and axes.
_CONSTANT = 1e-3
_AGREE = 2.0  # rotations that differ by less after the fit need no explanation
_MIN_TURN = 1.0  # a smaller turn has no clear axis
_MEANINGLESS = 4.0  # another frame that explains more of the misfit than this voids the RPE
_UNRELATED = 25.0  # a misfit

_STRIDES_PER_RUN = 30
_MIN_MOTIONS = 4


class Finding(NamedTuple):
    code: str = "compared"  # the report's `rotations`; any other code means that there is no RPE
    cause: str = ""  # a few words on why not
    warning: str | None = None

    @property
    def comparable(self) -> bool:
        return self.code == "compared"


class _Convention(NamedTuple):
    """Another meaning of a file's four numbers."""

    order: list[int]
    w_sign: int
    words: str
    advice: str

    def reread(self, rotations: Array) -> Array:
        xyzw = quaternions_of(rotations.reshape(-1, 3, 3))[:, self.order] * (1, 1, 1, self.w_sign)
        return rotations_of(xyzw).reshape(rotations.shape)


_CONVENTIONS = (
    _Convention([1, 2, 3, 0], 1, "have w first", "name the columns, as `t x y z qw qx qy qz`"),
    _Convention([3, 0, 1, 2], 1, "have w last", "name the columns, as `t x y z qx qy qz qw`"),
    _Convention([0, 1, 2, 3], -1, "are inverted", "save rotations from the sensor to the world"),
)
_SIDES = {"the estimate's": (0,), "the reference's": (1,), "both files'": (0, 1)}


class _Explanation(NamedTuple):
    misfit: float
    convention: _Convention | None
    whose: str
    mounting: Array | None  # the rotation between the sensors, where it was fitted


def turns(poses: Trajectory) -> bool:
    """Whether there are rotations, and not just one placeholder."""
    rotations = poses.rotations[poses.has_rotation]
    return len(rotations) > 1 and bool(degrees_of(rotations[0].T @ rotations).max() > _CONSTANT)


def check(pairs: PosePairs, transform: Sim3, extrinsic: Sim3 | None) -> Finding:
    """`transform` is the fit, and `extrinsic` maps the estimate's sensor to the reference's."""
    both = pairs.estimate.has_rotation & pairs.reference.has_rotation
    if not both.any():
        side = "estimate" if pairs.reference.has_rotation.any() else "reference"
        cause = f"the {side} has no rotations"
        if getattr(pairs, side).format in POSITION_FORMATS:  # which is no news to the user
            return Finding("missing", cause)
        return _withheld("missing", cause, "only the positions are compared")
    estimate, reference = pairs.estimate.rows(both), pairs.reference.rows(both)
    mounting = extrinsic.rotation if extrinsic else np.eye(3)
    moved = transform.rotation @ estimate.rotations @ mounting.T
    differences = degrees_of(reference.rotations.swapaxes(1, 2) @ moved)

    for side, poses in (("reference", reference), ("estimate", estimate)):
        if len(poses) > 1 and not turns(poses) and differences.max() > _AGREE:
            cause = f"the {side}'s rotations are all the same"
            return _withheld("constant", cause, "they are taken for placeholders")
    difference = float(np.median(differences))
    if difference < _AGREE:
        return Finding()
    return _explain(estimate, reference, mounting, difference, extrinsic is not None)


def _withheld(code: str, cause: str, more: str) -> Finding:
    return Finding(code, cause, f"there is no RPE, and no error of rotation: {cause}; {more}")


def _explain(
    estimate: Trajectory, reference: Trajectory, mounting: Array, difference: float, mounted: bool
) -> Finding:
    unexplained = _withheld(
        "unrelated",
        f"the rotations differ by a median of {difference:.3g} degrees",
        "both files must hold rotations from the same sensor to the world, or see --extrinsic",
    )
    ends = motions.sample(estimate, reference, len(estimate) // _STRIDES_PER_RUN + 1)
    if ends.shape[1] < _MIN_MOTIONS:
        return unexplained if difference > _UNRELATED else Finding()

    explanations = list(_explanations(estimate, reference, ends, mounting))
    as_read = explanations[0].misfit
    least = min(each.misfit for each in explanations)
    if as_read <= 2 * least + 1:
        return unexplained if min(as_read, difference) > _UNRELATED else Finding()

    best = min(  # the simplest of those that fit about as well as any
        (each for each in explanations if each.misfit <= 1.5 * least + 1),
        key=lambda each: (each.mounting is not None, each.convention is not None, each.misfit),
    )
    if best.convention:
        cause = f"the rotations agree only if {best.whose} quaternions {best.convention.words}"
        return _withheld("convention", cause, best.convention.advice)
    assert best.mounting is not None
    angle = Sim3(rotation=best.mounting @ mounting.T).degrees
    cause = f"the files describe sensor frames that are {angle:.3g} degrees apart"
    advice = "give --extrinsic T, or --extrinsic auto"
    if mounted:
        cause = f"with --extrinsic, the sensor frames are still {angle:.3g} degrees apart"
        advice = "it must map the estimate's sensor to the reference's, so try its inverse, or auto"
    if as_read - best.misfit > _MEANINGLESS:
        return _withheld("other_frame", cause, advice)
    return Finding(warning=f"{cause}, which adds to the RPE; {advice}")


def _explanations(
    estimate: Trajectory, reference: Trajectory, ends: Array, mounting: Array
) -> Iterator[_Explanation]:
    """Each way to read the rotations, the files' own first: with `mounting`, and with the best."""
    readings: list[tuple[_Convention | None, str]] = [(None, "")]
    readings += [(convention, whose) for convention in _CONVENTIONS for whose in _SIDES]
    for convention, whose in readings:
        both = []
        for side, poses in enumerate((estimate, reference)):
            rotations = poses.rotations[ends]
            if convention and side in _SIDES[whose]:
                rotations = convention.reread(rotations)
            both.append(Motions.between(poses.positions[ends], rotations))
        groups = _unit_vectors(*both)
        fitted = motions.rotation_onto(*np.concatenate(groups, axis=1))
        yield _Explanation(_misfit(groups, mounting), convention, whose, None)
        yield _Explanation(_misfit(groups, fitted), convention, whose, fitted)


def _unit_vectors(estimate: Motions, reference: Motions) -> list[Array]:
    """The (2, n, 3) directions of travel and, if the sensor turns, the axes."""
    assert estimate.rotations is not None and reference.rotations is not None
    groups = [(estimate.translations, reference.translations)]
    first, second = motions.axes(estimate.rotations), motions.axes(reference.rotations)
    sizes = np.minimum(lengths(first), lengths(second))
    turning = motions.large(sizes) & (sizes > 2 * np.radians(_MIN_TURN))
    if turning.sum() >= _MIN_MOTIONS:
        groups.append((first[turning], second[turning]))
    return [np.array([motions.directions(vectors) for vectors in group]) for group in groups]


def _misfit(groups: list[Array], rotation: Array) -> float:
    cosines = [((source @ rotation.T) * target).sum(axis=1) for source, target in groups]
    return float(np.degrees(np.mean([np.arccos(np.median(each).clip(-1, 1)) for each in cosines])))
