"""Whether a pose found by shape can be trusted: one model, and the words for its refusals.

Every pose is a hypothesis, with log-odds that are linear in its evidence. The hypotheses compete
with each other and with "none of these", so one number tells whether the best is both significant
and unique. Every function here is pure. docs/unpaired.md says how the weights were fitted.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from regcli.core.arrays import Array
from regcli.core.errors import Caveat, Refusal
from regcli.core.procrustes import Model
from regcli.core.result import percent
from regcli.core.sim3 import Sim3


class Weights(NamedTuple):
    """In log-odds. `tools/fit_verdict.py` fits them."""

    # Of a hypothesis's own evidence.
    votes: float = 5.41
    few_votes: float = -1.29  # the corners of two unrelated rooms fit without a conflict
    hits: float = -9.87  # a large overlap collects more votes by chance
    conflicts: float = -4.26
    free_space: float = -14.54
    stiffness: float = 1.01
    mirrored: float = -4.38
    prior: float = 5.00
    prior_votes: float = 0.26  # a start vouches for its hits as descriptors would; in _VOTE_SCALEs
    # Of "none of these". The also-rans show what wrong poses achieve on this very pair.
    none: float = -0.73
    none_with_view: float = -1.96
    none_per_level: float = -1.04  # a longer search has missed less
    also_ran_votes: float = 5.10
    also_ran_consistency: float = 7.56
    also_ran_free_space: float = -2.78


WEIGHTS = Weights()
HYPOTHESES = 8  # that compete
_ALSO_RANS = slice(2, 7)
_VOTE_SCALE = 150  # votes beyond this say little more, or the most overlap would always win
_FEW_VOTES = 40  # without a start, each halving of the votes below this costs extra
_CHANCE_VOTES = 20  # that also-rans get fewer says little, as one lucky edge gives this many
_LEVELS = 3  # of a whole search at one scale
_STRAY_CONFLICTS = 0.05  # a share that noise and edges give, so that fewer say little more
_SURFACE_HITS = 0.35  # of the overlap; with fewer hits, much of it lies on no surface
_FULL_HITS = 0.75  # the share that a full overlap of real scans reaches
_FLAWLESS_HITS, _FLAWLESS_CONSISTENCY = (0.4, 0.7), (0.95, 0.98)  # from not at all to wholly
STIFF = 10.0  # more stiffness than this says nothing more
_SLIDING_CHANCE = 0.1  # that a pose is right along a motion that nothing constrains
_CLOSE_RIVAL = 0.1  # of the chosen pose's chance; only the wording of a refusal depends on it

FEWEST_POINTS = 30
_COLLINEAR = 1e-4  # a cloud's second extent, as a share of its first
_COMPARABLE_SIZES = 10
SAME_OUTLINE = 0.9  # with this much overlap, outlines may fix what the surfaces leave open
_PLAINLY_RIGHT = 0.95, 0.75  # the consistency and overlap at which a start needs no search
CONVINCING = 0.95  # a pose with less confidence yields to one with more at a forbidden scale
_IDENTICAL_SHARE, _IDENTICAL_SPACINGS = 0.9, 0.01
# What a pose outside the model must differ by to be named: after a refusal, and beside a fit.
_OTHER_TILT_DEGREES = 2, 1
_OTHER_SCALE = 1.08, 1.01
_CLEARLY_FEWER_MISSES = 0.6

_GIVE_A_START = "give a rough start with --init"


class Contact(NamedTuple):
    """How two surfaces meet under a pose. A hit lies on the other surface, a conflict beside it."""

    hits: float  # as a share of the smaller surface
    consistency: float  # hits, as a share of hits and conflicts
    overlap: float  # the covered share of the smaller surface


class Evidence(NamedTuple):
    """For one hypothesis, or with an array in each field for many."""

    votes: Any  # of the descriptor correspondences
    hits: Any
    consistency: Any
    overlap: Any
    free_space: Any  # see `free_space_conflict`; 0 without a viewpoint
    has_view: Any
    stiffness: Any = STIFF  # of the least constrained motion, or of the scale
    prior: Any = 0.0  # whether a start leads to it, or the outlines do
    mirrored: Any = 0.0
    levels: Any = 1  # of the search that measured it

    @property
    def plainly_right(self) -> bool:
        consistency, overlap = _PLAINLY_RIGHT
        return bool(self.consistency >= consistency and self.overlap >= overlap)


_TYPICAL_WRONG_POSE = Evidence(12, 0.1, 0.72, 0.2, 0.45, 1)


def free_space_conflict(seen_through: Array, in_view: Array) -> Array:
    """The root of the share of points that lie in free space. Few points in view prove little."""
    return np.sqrt((seen_through + 1) / (in_view + 30))


def table_of(ranked: Sequence[Evidence]) -> Array:
    """A row for each of `HYPOTHESES`, with typical wrong poses in place of any that are missing."""
    has_view = ranked[0].has_view if ranked else 0.0
    free_space = has_view * _TYPICAL_WRONG_POSE.free_space
    filler = _TYPICAL_WRONG_POSE._replace(free_space=free_space, has_view=has_view)
    return np.array([*ranked, *[filler] * (HYPOTHESES - len(ranked))], float)


def log_odds(evidence: Evidence, weights: Weights = WEIGHTS) -> Any:
    """Up to a constant for the pair. A start settles the motions that are not constrained."""
    vouched = abs(weights.prior_votes) * _VOTE_SCALE * evidence.prior * evidence.hits
    hit_share = (evidence.hits + 0.01) / (evidence.overlap + 0.01)
    on_surface = np.minimum(hit_share / _SURFACE_HITS, 1)
    # Clutter lies on no surface, so its lack of conflicts earns nothing.
    consistency = evidence.consistency * np.sqrt(on_surface)
    softness = np.log(np.minimum(np.maximum(evidence.stiffness, 0.1), STIFF) / STIFF)
    scarcity = np.maximum(np.log(_FEW_VOTES / (evidence.votes + 1)), 0)
    return (
        weights.votes * _saturated(evidence.votes + vouched)
        + weights.few_votes * scarcity * (1 - evidence.prior)
        + weights.hits * np.minimum(evidence.hits, _FULL_HITS)
        + weights.conflicts * np.log(1 + _STRAY_CONFLICTS - consistency)
        + weights.free_space * evidence.free_space
        + weights.stiffness * softness * (1 - evidence.prior)
        + weights.prior * evidence.prior * on_surface
        + weights.mirrored * evidence.mirrored
    )


def chances(table: Array, weights: Weights = WEIGHTS) -> Array:
    """That each hypothesis in (..., HYPOTHESES, evidence) is right. The rest is "none of these"."""
    evidence = Evidence(*np.moveaxis(table, -1, 0))
    also_rans = (
        weights.also_ran_votes * _saturated(evidence.votes, _CHANCE_VOTES)
        + weights.also_ran_consistency * evidence.consistency
        + weights.also_ran_free_space * evidence.free_space
    )
    none = (
        weights.none
        + weights.none_with_view * evidence.has_view[..., 0]
        + weights.none_per_level * np.minimum(evidence.levels[..., 0], _LEVELS)
        + also_rans[..., _ALSO_RANS].mean(axis=-1)
    )
    best = log_odds(evidence, weights).max(axis=-1, keepdims=True)
    as_rivals = np.minimum(log_odds(_with_shared_votes(evidence), weights), best)
    odds = np.exp(as_rivals - none[..., None])
    return odds / (1 + odds.sum(axis=-1, keepdims=True))


def flawlessness(evidence: Evidence) -> Any:
    """From 0 to 1: whether a pose lays most of one surface on the other without conflict."""
    most = np.interp(evidence.hits, _FLAWLESS_HITS, (0, 1))
    return most * np.interp(evidence.consistency, _FLAWLESS_CONSISTENCY, (0, 1))


def _with_shared_votes(evidence: Evidence) -> Evidence:
    """A flawless pose is a rival whatever its votes. In a symmetric room, they only tell which pose
    lines up the sampling patterns."""
    most = (evidence.votes * (1 - evidence.mirrored)).max(axis=-1, keepdims=True)
    lacking = np.maximum(most - evidence.votes, 0)
    return evidence._replace(votes=evidence.votes + flawlessness(evidence) * lacking)


def _saturated(votes: Any, floor: float = 1) -> Any:
    return np.log((votes + floor) / (votes + _VOTE_SCALE))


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


class Slid(NamedTuple):
    """The chosen pose, moved either way along its least constrained motion until it is another."""

    motion: Motion
    odds: float  # of those two poses together, as a multiple of the chosen one's


@dataclass(frozen=True)
class Ranking:
    """Where the chosen hypothesis stands once the search has ended."""

    table: Array
    chosen: int
    rival: int | None  # the best other proper pose
    to_rival: Gap | None
    sliding: Sequence[Motion]  # degenerate motions that neither a start nor the outlines settle
    from_start: bool  # whether it was chosen because the user's start leads to it
    slid: Slid | None = None

    @cached_property
    def chances(self) -> Array:
        """Of the hypotheses, once the slid poses compete too."""
        unslid = chances(self.table)
        return unslid / (1 + unslid[self.chosen] * (self.slid.odds if self.slid else 0.0))


class Verdict(NamedTuple):
    confidence: float
    refusal: Refusal | None = None


def judge(ranking: Ranking, min_confidence: float) -> Verdict:
    all_chances = ranking.chances
    confidence = float(all_chances[ranking.chosen])
    if ranking.sliding:
        confidence *= _SLIDING_CHANCE
    if confidence >= min_confidence:
        return Verdict(confidence)
    return Verdict(confidence, _explain(ranking, all_chances, confidence, min_confidence))


def _explain(
    ranking: Ranking, all_chances: Array, confidence: float, min_confidence: float
) -> Refusal:
    """The likeliest reason for the doubt, and what would settle it."""
    table, chosen, rival = ranking.table, ranking.chosen, ranking.rival
    own = Evidence(*table[chosen])
    if all_chances @ Evidence(*table.T).mirrored > 0.5:
        cause = "one cloud is mirrored: a reflection fits and no rotation does"
        return Refusal("mirrored", cause, "one of them is left-handed, so negate one of its axes")
    if ranking.from_start:
        if rival is not None and all_chances[rival] > 0.5:
            cause = f"the start leads to a poor fit, and a pose {ranking.to_rival} away fits better"
            return Refusal("bad_start", cause, "use --init auto")
        if confidence < 0.5:
            cause = f"the start leads to no fit: {_describe(own)}"
            return Refusal("bad_start", cause, "check it, or use --init auto")
    if ranking.sliding and fits_alone(own._replace(prior=1.0)):
        cause = (
            "the scene is ambiguous: the surfaces slide along each other, as "
            f"{describe_degeneracy(ranking.sliding)}"
        )
        return Refusal("degenerate", cause, _GIVE_A_START)
    if ranking.slid and chances(table)[chosen] >= min_confidence:
        cause = f"the scene is ambiguous: the overlap hardly holds {ranking.slid.motion}"
        return Refusal("degenerate", cause, _GIVE_A_START)
    close = rival is not None and all_chances[rival] > _CLOSE_RIVAL * all_chances[chosen]
    if close and fits_alone(Evidence(*table[rival])):
        cause = f"the scene is ambiguous: two poses {ranking.to_rival} apart fit about as well"
        return Refusal("ambiguous", cause, _GIVE_A_START)
    if confidence >= 0.5:
        return Refusal(
            "low_confidence",
            f"the best pose is right with a chance of {percent(confidence)}, and "
            f"{100 * min_confidence:g}% is needed: {_describe(own)}",
            f"look at it with --report FILE.html, {_GIVE_A_START}, or lower --min-confidence",
        )
    return Refusal(
        "no_match",
        "no pose stands out, so the clouds are unrelated or overlap too little: "
        f"at the best one, {_describe(own)}",
        "if you know a rough pose, give it with --init",
    )


def fits_alone(evidence: Evidence) -> bool:
    """Whether the hypothesis would probably be right if it had no rivals."""
    return bool(chances(table_of([evidence]))[0] > 0.5)


def _describe(evidence: Evidence) -> str:
    words = (
        f"{evidence.overlap:.0%} of the smaller cloud overlaps, "
        f"and the surfaces disagree on {1 - evidence.consistency:.0%} of that"
    )
    through = evidence.free_space**2
    if through >= 0.05:
        words += f", and {through:.0%} of the points in view lie where a sensor saw empty space"
    return words


def free_motions(motions: Sequence[Motion], model: Model) -> list[Motion]:
    return [one for one in motions if one.kind != "scale" or not model.holds_scale]


def degenerate_motions(motions: Sequence[Motion], model: Model) -> list[Motion]:
    return [motion for motion in free_motions(motions, model) if motion.stiffness < 1]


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


def with_scale_untried(refusal: Refusal, model: Model) -> Refusal:
    """The brief search after a failure can miss a scale, so that cause stays possible."""
    if refusal.code != "no_match" or not model.holds_scale:
        return refusal
    advice = filter(None, [refusal.advice, "if their scales may differ, check --model"])
    return refusal._replace(advice="; ".join(advice))


def outside_model(found: Sim3, model: Model, units: float, beside_a_fit: bool) -> Caveat | None:
    """What `model` forbids about `found`, if anything. `units` takes its scale to the world's."""
    upright = 1.0 if model.up is None else found.rotation[model.up, model.up]
    tilt = np.degrees(np.arccos(min(upright, 1)))
    if tilt > _OTHER_TILT_DEGREES[beside_a_fit]:
        return Caveat(f"a tilt of {tilt:.0f} degrees", "check --up, or drop --yaw-only")
    leeway = _OTHER_SCALE[beside_a_fit]
    if model.scale_low / leeway < found.scale < model.scale_high * leeway:
        return None
    advice = "use --model sim3" if model.holds_scale else "widen --scale-range"
    return Caveat(f"a scale of about {found.scale * units:.3g}", advice)


def wrong_model(forbidden: Caveat) -> Refusal:
    cause = (
        f"no transform within the model's limits fits, but the clouds align at {forbidden.cause}"
    )
    return Refusal("wrong_model", cause, forbidden.advice)


def misses(one: Contact, other: Contact) -> tuple[float, float]:
    """For two poses: the share of the larger overlap that each fails to hit."""
    overlap = max(one.overlap, one.hits, other.overlap, other.hits, 1e-9)
    return 1 - one.hits / overlap, 1 - other.hits / overlap


def clearly_better(one: Contact, other: Contact) -> bool:
    own, others = misses(one, other)
    return own < _CLEARLY_FEWER_MISSES * others


LOST_FIT = Refusal(
    "settings",
    "the last stage lost a fit that the coarse one had",
    "check --voxel, --max-distance, --method, --loss and --delta, whose defaults follow the data",
)


def identical(fitness: float, p95: float, spacing: float) -> bool:
    """Whether the clouds hold the same points. No chance fit puts every point on another."""
    return fitness > _IDENTICAL_SHARE and p95 < _IDENTICAL_SPACINGS * spacing
