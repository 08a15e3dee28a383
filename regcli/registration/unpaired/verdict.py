"""Whether a pose found by shape can be trusted: pure functions from evidence to a verdict.

docs/unpaired.md says how the constants were chosen.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from regcli.core.arrays import Array
from regcli.core.errors import Caveat, Refusal
from regcli.core.procrustes import Model
from regcli.core.sim3 import Sim3

# A cloud has a shape.
FEWEST_POINTS = 30
_COLLINEAR = 1e-4  # its second extent, as a share of its first

# The score of a hypothesis.
INLIER_VOXELS = 2  # a correspondence this near is an inlier
PATCH_VOXELS = 8  # descriptors this near see the same feature, so their votes are not independent
SAME_POSE_VOXELS = 3.0
_CONSISTENCY_POWER = 4

# The margin is the best score, less _LEAD times the runner-up's. Pairs are (rigid, free scale).
_LEAD = 1.4
_DECISIVE_MARGIN = 35, 50  # ends the search
_SIGNIFICANT_MARGIN = 12, 15  # for the mean over two levels, which a wrong pose seldom keeps up
_ONE_LEVEL_FACTOR = 3  # on that margin, where the second level was skipped
_AMBIGUOUS_FACTOR = 3  # a runner-up with this many margins is a real fit too
_HOPELESS_HINT_FACTOR = 10  # a best score of this many margins rules out a wrong model
_UNRIVALLED = 0.75  # the runner-up's score, as a share of the best
_BEYOND_CORNERS = 160  # a score that the corners of two different rooms do not reach
_START_SHARE = 0.5  # of the best score, which a start must reach

# The least surface consistency and overlap.
_PLAINLY_RIGHT = 0.95, 0.75  # of a fit that needs no search
_AGREEING = 0.85, 0.3  # of clouds that already agree
_FITTING = 0.7, 0.08  # of any fit at all
_SAME_OUTLINE = 0.9  # with this much overlap, outlines may fix what the surfaces leave open
_MORE_CONFLICTS = 1.25, 0.005  # a factor, and a share on top
_CLEARLY_BETTER_START = 1.1

# Degeneracy. A motion's share is how much of its squared displacement leaves the surfaces.
CONSTRAINED_SHARE = 0.003
NOISE_SHARE = 0.012  # what noise alone may give, when measured with one cloud's normals
_CORNER_STIFFNESS = 3
SWEEP_FADING = 1.07  # downsampling moves an even cloud's mean range by 3% at most, a sweep's more

# After fine registration.
_LOST_VOXELS = 3
SCALE_STEP, SCALE_COST_DROP = 1e-3, 0.02  # of a Gauss-Newton step that calls for a free scale
_SCALE_MORE_HITS, _SCALE_NOTICED = 1.12, 0.01
_IDENTICAL_SHARE, _IDENTICAL_SPACINGS = 0.9, 0.01

# A fit outside the model is worth a hint.
_HINT_TILT_DEGREES = 2
_HINT_SCALE = 1.03
_COMPARABLE_SIZES = 10

_GIVE_A_START = "give a rough start with --init"


class Contact(NamedTuple):
    """How two surfaces meet under a pose. A hit lies on the other surface, a conflict beside it."""

    hits: float  # as a share of the smaller surface
    consistency: float  # hits, as a share of hits and conflicts
    overlap: float  # the covered share of the smaller surface
    nonplanar_consistency: float  # flat ground and walls count little; 0 without descriptors

    def reaches(self, least: tuple[float, float]) -> bool:
        return self.consistency >= least[0] and self.overlap >= least[1]

    @property
    def plainly_right(self) -> bool:
        return self.reaches(_PLAINLY_RIGHT)

    @property
    def same_outline(self) -> bool:
        return self.overlap >= _SAME_OUTLINE

    def conflicts_more_than(self, other: Contact) -> bool:
        factor, share = _MORE_CONFLICTS
        return 1 - self.consistency > factor * (1 - other.consistency) + share

    def clearly_better_than(self, other: Contact) -> bool:
        quality, other_quality = (c.hits * c.consistency**_CONSISTENCY_POWER for c in (self, other))
        return quality > _CLEARLY_BETTER_START * other_quality

    def __str__(self) -> str:
        return (
            f"{self.overlap:.0%} of the smaller cloud overlaps, "
            f"and {1 - self.consistency:.0%} of that clashes"
        )


class Scores(NamedTuple):
    """Of a search's two best hypotheses."""

    best: float
    runner_up: float
    rigid: bool
    one_level: bool

    @property
    def margin(self) -> float:
        return self.best - _LEAD * self.runner_up

    @property
    def needed(self) -> int:
        needed = _SIGNIFICANT_MARGIN[0 if self.rigid else 1]
        return needed * _ONE_LEVEL_FACTOR if self.one_level else needed

    @property
    def significant(self) -> bool:
        return self.margin >= self.needed

    @property
    def decisive(self) -> bool:
        return self.margin >= _DECISIVE_MARGIN[0 if self.rigid else 1]

    @property
    def unrivalled(self) -> bool:
        """Whether no other pose comes near the best, significant or not."""
        return self.runner_up < _UNRIVALLED * self.best

    @property
    def rules_out_another_model(self) -> bool:
        return self.best > _HOPELESS_HINT_FACTOR * self.needed


MOTION_UNKNOWNS = {"shift": [3, 4, 5], "turn": [0, 1, 2], "scale": [6]}


class Motion(NamedTuple):
    """A direction in which a pose could move, and how firmly the surfaces resist that."""

    kind: str  # a key of `MOTION_UNKNOWNS`
    step: Array  # in ICP's unknowns
    stiffness: float  # under 1, the direction is degenerate

    @property
    def axis(self) -> list[float] | None:
        """In the target's frame."""
        if self.kind == "scale":
            return None
        own = self.step[MOTION_UNKNOWNS[self.kind]]
        unit = own / np.linalg.norm(own) * np.sign(own[np.abs(own).argmax()])
        return (unit.round(4) + 0.0).tolist()  # adding 0 turns -0 into 0

    def as_dict(self) -> dict[str, Any]:
        return {"motion": self.kind, "axis": self.axis}

    def __str__(self) -> str:
        if self.axis is None:
            return "the scale"
        axis = ", ".join(f"{round(x, 2) + 0.0:g}" for x in self.axis)
        return f"a shift along ({axis})" if self.kind == "shift" else f"a turn about ({axis})"


class Gap(NamedTuple):
    """Between two poses."""

    degrees: float
    distance: float  # in the target's world

    def __str__(self) -> str:
        return f"{self.degrees:.0f} degrees and {self.distance:.3g}"


class SearchEvidence(NamedTuple):
    """For the pose that a global search chose."""

    scores: Scores
    contact: Contact  # of the best hypothesis
    to_runner_up: Gap | None
    motions: Sequence[Motion]
    stayed: bool  # whether the chosen pose is the clouds as given, and not the best hypothesis


class StartEvidence(NamedTuple):
    """For the pose that a start led to, beside a global search."""

    score: float
    contact: Contact
    degenerate: bool
    scores: Scores
    best_contact: Contact | None
    to_best: Gap | None


class Verdict(NamedTuple):
    refusal: Refusal | None = None
    warnings: tuple[Caveat, ...] = ()


def score(votes: Array, contact: Contact) -> float:
    """`votes` counts a pose's inliers by patch. Each patch gives diminishing returns, and conflicts
    away from flat surfaces mark the sum down steeply."""
    return float(np.sqrt(votes).sum() * contact.nonplanar_consistency**_CONSISTENCY_POWER)


def degenerate_motions(motions: Sequence[Motion], model: Model) -> list[Motion]:
    allowed = [one for one in motions if one.kind != "scale" or not model.holds_scale]
    return [motion for motion in allowed if motion.stiffness < 1]


def describe_degeneracy(degenerate: Sequence[Motion]) -> str:
    return f"the geometry does not hold {' or '.join(map(str, degenerate))}"


def too_few_points(role: str, count: int, coincide: bool) -> Refusal | None:
    if coincide:
        cause = f"all points coincide in the {role}, so it has no shape to align"
        return Refusal("degenerate", cause)
    if count < FEWEST_POINTS:
        cause = f"the {role} has {count} usable points, too few to align by shape"
        return Refusal("too_few_points", cause, "if row i matches row i, use --pairing rows")
    return None


def collinear(role: str, extents: Array) -> Refusal | None:
    """`extents` are along the principal axes, shortest first."""
    if extents[1] >= _COLLINEAR * extents[2]:
        return None
    return Refusal("degenerate", f"the {role}'s points are collinear, so it has no shape to align")


def nothing_found(model: Model) -> Refusal:
    """`model` is between the scans' own units, so a held scale is the ratio of their sizes."""
    ratio = model.scale_low if model.holds_scale else 1.0
    if not 1 / _COMPARABLE_SIZES < ratio < _COMPARABLE_SIZES:
        return Refusal(
            "no_match",
            f"the source is {ratio:.3g} times the size of the target, "
            "and too coarse or small to compare with it",
        )
    cause = "no features of the clouds agree, so they are unrelated or overlap too little"
    return Refusal("no_match", cause)


def stays_as_given(given: Contact, best: Contact, voxels_moved: float) -> bool:
    """Whether the clouds as given hardly move under ICP, and fit as cleanly as the best pose."""
    clean = given.reaches(_AGREEING) and not given.conflicts_more_than(best)
    return clean and voxels_moved < SAME_POSE_VOXELS


def judge_search(evidence: SearchEvidence, model: Model) -> Verdict:
    scores = evidence.scores
    if evidence.stayed:
        if scores.significant:
            return Verdict()
        cause = "no pose stands out, so the clouds were refined where they already nearly agreed"
        return Verdict(warnings=(Caveat(cause),))
    if not scores.significant:
        return Verdict(_insignificant(evidence))
    if degenerate_motions(evidence.motions, model):
        if evidence.contact.same_outline:
            return Verdict()
        cause = "the scene is ambiguous: the surfaces slide along each other"
        return Verdict(Refusal("degenerate", cause, _GIVE_A_START))
    # Three planes that meet in a point fix every rigid motion, yet fit any other three.
    # They show themselves by leaving the scale free.
    corner = any(m.kind == "scale" and m.stiffness < _CORNER_STIFFNESS for m in evidence.motions)
    if corner and scores.best < _BEYOND_CORNERS:
        cause = "the scene is ambiguous: the clouds share only a bare corner"
        return Verdict(Refusal("ambiguous", cause, _GIVE_A_START))
    return Verdict()


def _insignificant(evidence: SearchEvidence) -> Refusal:
    scores = evidence.scores
    if scores.runner_up >= _AMBIGUOUS_FACTOR * scores.needed:
        return Refusal(
            "ambiguous",
            f"the scene is ambiguous: two poses {evidence.to_runner_up} apart fit about as well "
            f"(standings {scores.best:.0f} and {scores.runner_up:.0f})",
            _GIVE_A_START,
        )
    return Refusal(
        "no_match",
        "no pose stands out, so the clouds are unrelated or overlap too little: the best has a "
        f"standing of {scores.best:.0f} against {scores.runner_up:.0f} for the next",
        f"{evidence.contact}; if you know a rough pose, give it with --init",
    )


def judge_start(evidence: StartEvidence) -> Verdict:
    contact, scores = evidence.contact, evidence.scores
    outscored = evidence.score < _START_SHARE * scores.best
    significant = evidence.score >= scores.needed
    if significant and not outscored:
        return Verdict()
    best = evidence.best_contact
    if best and scores.significant and outscored and contact.conflicts_more_than(best):
        cause = f"the start leads to a poor fit, and a pose {evidence.to_best} away fits far better"
        return Verdict(Refusal("bad_start", cause, "use --init auto"))
    if not contact.reaches(_FITTING):
        cause = f"the start leads to no fit: {contact}"
        return Verdict(Refusal("bad_start", cause, "check it, or use --init auto"))
    if significant or evidence.degenerate:
        return Verdict()
    if not contact.reaches(_AGREEING):
        cause = f"the start leads to a doubtful fit: {contact}, and few features agree"
        return Verdict(Refusal("bad_start", cause))
    cause = "few features agree, so this fit is only as sure as its start"
    return Verdict(warnings=(Caveat(cause),))


def outside_model(found: Sim3, model: Model, to_world_scale: float) -> Refusal | None:
    """The refusal for clouds that align at `found`, if `model` forbids its tilt or its scale."""
    lead = "no transform within the model's limits fits, but the clouds align"
    upright = 1.0 if model.up is None else found.rotation[model.up, model.up]
    tilt = np.degrees(np.arccos(min(upright, 1)))
    if tilt > _HINT_TILT_DEGREES:
        cause = f"{lead} with a tilt of {tilt:.0f} degrees"
        return Refusal("wrong_model", cause, "check --up, or drop --yaw-only")
    if model.scale_low / _HINT_SCALE < found.scale < model.scale_high * _HINT_SCALE:
        return None
    cause = f"{lead} at a scale of about {found.scale * to_world_scale:.3g}"
    advice = "use --model sim3" if model.holds_scale else "widen --scale-range"
    return Refusal("wrong_model", cause, advice)


def lost_fit(stalled: bool, voxels_moved: float, degenerate: bool) -> Refusal | None:
    """Whether fine registration left the pose that was judged."""
    if not stalled and (degenerate or voxels_moved <= _LOST_VOXELS):
        return None
    return Refusal(
        "settings",
        "the last stage lost a fit that the coarse one had",
        "check --voxel, --max-distance, --method, --loss and --delta, "
        "whose defaults follow the data",
    )


def scale_fits_better(held: Contact, freed: Contact, scale: float) -> Caveat | None:
    if freed.hits > _SCALE_MORE_HITS * held.hits and abs(np.log(scale)) > _SCALE_NOTICED:
        return Caveat(f"a scale of about {scale:.3f} fits clearly better", "use --model sim3")
    return None


def identical(fitness: float, p95: float, spacing: float) -> bool:
    """Whether the clouds hold the same points. No chance fit puts every point on another."""
    return fitness > _IDENTICAL_SHARE and p95 < _IDENTICAL_SPACINGS * spacing
