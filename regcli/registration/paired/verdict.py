"""Whether paired rows determine a transform, and if not, why. Every function here is pure."""

from __future__ import annotations

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from regcli.core.arrays import Array, lengths
from regcli.core.errors import Caveat, Refusal
from regcli.core.procrustes import Model
from regcli.core.sim3 import Sim3
from regcli.registration.paired.inliers import InlierSet, Scorer
from regcli.registration.paired.sample import Sample

# The significance that a group needs. Where every pair agrees, chance does as well 1 time in 400.
_SIGNIFICANCE_OF_ALL = 6.0
_SIGNIFICANCE_OF_SOME = 12.0  # the search chose them, so it must be far rarer
# Looseness is the median residual over the inliers' radius. Separately sorted clouds give over 0.5.
LOOSE = 0.1
TOO_LOOSE = 0.3
_MINORITY = 0.4  # of the sample
_ROUGH = 0.015  # the looseness from which a minority may be a patch of wrong correspondences
_NO_EDGE = 2.7  # a group is not distinct if twice its radius takes in this many times its pairs
_ROLL_ALLOWED = np.radians(5)  # standard error of the rotation about the points' long axis
# A second group's score, as a share of the first's.
RUNNER_UP_WARNED = 0.4
RUNNER_UP_REFUSED = 0.9
_FINEST_SCORE_RADIUS = 0.01  # of the spread; between groups that both fit this well, size decides
# A reflection's significance, as a share of the rotation's: worth refining, and a real contender.
MIRROR_TRIED = 0.7
_MIRROR_CLOSE = 0.95
_MIRROR_FAR_BETTER = 30  # times nearer, for one pair
_MIRROR_LEAD, _MIRROR_SHARE = 3, 0.01  # such pairs: against the rotation's, and of all inliers
_FREE_MODEL_GAIN = 1.5, 5  # in significance: per inlier, and in all
_COARSE_ROUNDING = 0.01  # of the spread
_FEW_PAIRS = 4

_CHECK_THE_ORDER = (
    "check that both clouds list the same points in the same order, or use --pairing none"
)
NO_CONSENSUS = Refusal(
    "unpaired_rows",
    "too few pairs agree on any transform, so the rows do not correspond",
    _CHECK_THE_ORDER,
)
MIRRORED = Refusal(
    "mirrored",
    "one cloud is mirrored: a reflection fits and no rotation does",
    "one of them is left-handed, so negate one of its axes",
)


class Evidence(NamedTuple):
    sampled: int
    agreeing: int
    significance: float
    looseness: float
    runner_up: int | None = None  # pairs in a second group, if there is one

    @property
    def significance_needed(self) -> float:
        return _SIGNIFICANCE_OF_ALL if self.agreeing == self.sampled else _SIGNIFICANCE_OF_SOME

    @property
    def rough_minority(self) -> bool:
        """Whether only a minority agrees, and only roughly, as a patch of wrong matches can."""
        return self.agreeing < _MINORITY * self.sampled and self.looseness > _ROUGH

    def as_dict(self) -> dict[str, Any]:
        """Under the report's keys."""
        figures = {
            "sampled": self.sampled,
            "agreeing": self.agreeing,
            "surprise": self.significance,
            "looseness": self.looseness,
        }
        return figures if self.runner_up is None else figures | {"rival": self.runner_up}


class RunnerUp(NamedTuple):
    transform: Sim3  # in the sample's frames
    score_ratio: float  # its score over the best group's


class Verdict(NamedTuple):
    inliers: InlierSet | None = None
    evidence: Evidence | None = None  # exactly if there are inliers
    refusal: Refusal | None = None
    warnings: tuple[Caveat, ...] = ()
    only_unsure: bool = False  # the refusal is for want of evidence, and a lower bar may lift it
    runner_up: RunnerUp | None = None
    mirror_lead: float = 0.0  # see `against_mirror`

    @property
    def unpaired(self) -> bool:
        """Whether the refusal is that the rows do not correspond."""
        return self.refusal is not None and self.refusal.code == NO_CONSENSUS.code

    @property
    def rough_minority(self) -> bool:
        return self.evidence is not None and self.evidence.rough_minority

    @property
    def has_runner_up(self) -> bool:
        return self.runner_up is not None

    def refused(self, refusal: Refusal, only_unsure: bool = False) -> Verdict:
        return self._replace(refusal=refusal, only_unsure=only_unsure)

    def warned(self, *warnings: Caveat) -> Verdict:
        return self._replace(warnings=(*self.warnings, *warnings))


def degenerate(sample: Sample) -> Refusal | None:
    """What rules out every transform before a search."""
    coincide = "all points coincide in the {}, so nothing fixes a rotation or a scale"
    if len(sample) and sample.spread <= sample.target_rounding / 4:
        return Refusal("degenerate", coincide.format("target"))
    if len(sample) and lengths(sample.source).max() <= sample.source_rounding / 4:
        return Refusal("degenerate", coincide.format("source"))
    if len(sample) < 3:
        return Refusal("too_few_points", "fewer than 3 pairs are distinct, and a transform needs 3")
    return None


def too_few_usable(usable: int, dropped: dict[str, int]) -> Refusal:
    causes = [f"{count:,} {cause.replace('_', ' ')}" for cause, count in dropped.items() if count]
    left_out = f"; left out: {', '.join(causes)}" if causes else ""
    cause = f"fewer than 3 pairs are usable ({usable}{left_out})"
    return Refusal("too_few_points", cause, "a transform needs 3")


def examine(scorer: Scorer, inliers: InlierSet | None) -> Verdict:
    """Refuses a group that chance explains, that hardly fits, or that leaves a rotation open."""
    if inliers is None:
        return Verdict(refusal=_collinear(scorer.model))
    sample = scorer.sample
    agreeing = sample[inliers.mask]
    significance = scorer.significance(len(agreeing), len(sample), _log_chance(scorer, inliers))
    radius = float(lengths(agreeing.target - agreeing.target.mean(axis=0)).mean())
    looseness = inliers.median / max(radius, sample.target_rounding)
    evidence = Evidence(len(sample), len(agreeing), float(significance), looseness)
    verdict = Verdict(inliers, evidence)

    fault = _fault(scorer, inliers, agreeing, evidence)
    if significance < evidence.significance_needed:
        return verdict.refused(NO_CONSENSUS, only_unsure=fault is None)
    return verdict.refused(fault) if fault else verdict


def _fault(
    scorer: Scorer, inliers: InlierSet, agreeing: Sample, evidence: Evidence
) -> Refusal | None:
    """What rules a group out, however significant it is."""
    sample, looseness = scorer.sample, evidence.looseness
    if evidence.rough_minority and _has_no_edge(sample, inliers):
        return NO_CONSENSUS
    if looseness > TOO_LOOSE:
        cause = (
            "the rows do not correspond: "
            f"the best fit leaves residuals of {looseness:.0%} of the scene's radius"
        )
        return NO_CONSENSUS._replace(cause=cause)
    moved = inliers.transform.apply(agreeing.source)
    rounding = float(sample.rounding(inliers.transform.scale))
    if not constrains_rotation(moved, agreeing.target, rounding, scorer.model.up):
        return _collinear(scorer.model)
    return None


def _has_no_edge(sample: Sample, inliers: InlierSet) -> bool:
    """Whether the group is only the middle of an even spread, as rows sorted along an axis give."""
    nearby = np.count_nonzero(sample.residuals(inliers.transform) <= 2 * inliers.radius)
    return bool(nearby > _NO_EDGE * inliers.count)


def _log_chance(scorer: Scorer, inliers: InlierSet) -> float:
    """The scorer's estimate, or how often this very transform matches a wrong row, if oftener."""
    sample = scorer.sample
    count = len(sample)
    estimate = float(scorer.log_chance(inliers.radius))
    if 4 * inliers.count <= count:  # on a grid, a search finds a few rows that coincide exactly
        estimate = max(estimate, -2 * float(np.log(count)))
    # Enough wrong pairs are tried to see a rate that would explain a tenth of the inliers.
    shifts = min(count - 1, max(100 // inliers.count, 4096 // count, 1))
    distances = lengths(sample.wrong_targets(shifts) - inliers.transform.apply(sample.source))
    hits = np.count_nonzero(distances <= inliers.radius)
    return max(estimate, float(np.log(hits / distances.size))) if hits else estimate


def constrains_rotation(moved: Array, target: Array, rounding: float, up: int | None) -> bool:
    """Whether shape, and not noise, sets the angle about the weakest axis.

    It does if the two clouds' offsets from that axis agree.
    """
    moved = moved - moved.mean(axis=0)
    target = target - target.mean(axis=0)
    if up is None:
        axis = np.linalg.eigh(moved.T @ moved + target.T @ target)[1][:, 2]
    else:
        axis = np.eye(3)[up]
    across = np.eye(3) - np.outer(axis, axis)
    moved_offsets, target_offsets = moved @ across, target @ across
    shared = float((moved_offsets * target_offsets).sum())
    unshared = float(((moved_offsets - target_offsets) ** 2).sum())
    if shared <= len(moved) * (rounding / 2) ** 2:
        return False
    degrees_of_freedom = max(2 * len(moved) - 5, 1)
    return 2 * shared > unshared and unshared / degrees_of_freedom / shared < _ROLL_ALLOWED**2


def _collinear(model: Model) -> Refusal:
    if model.up is not None:
        cause = "the points are collinear along the up axis, so the yaw is undetermined"
        return Refusal("degenerate", cause, "check --up")
    return Refusal(
        "degenerate",
        "the points are collinear, to within their noise, "
        "so the rotation about that line is undetermined",
        "add points off the line, or use --yaw-only if both clouds are level",
    )


def against_mirror(
    sample: Sample, verdict: Verdict, mirrored: Scorer, mirror: InlierSet
) -> Verdict:
    """A flat cloud is its own mirror image, so the reflection must explain pairs that the rotation
    clearly cannot. Its lead is their count, as a share of the count that it needs."""
    proper = verdict.inliers
    assert proper is not None
    if mirror.significance > proper.significance:  # then no bar lifts a refusal
        verdict = verdict._replace(only_unsure=False)
    if mirror.significance < _MIRROR_CLOSE * proper.significance:
        return verdict
    errors = sample.residuals(proper.transform)
    mirror_errors = mirrored.sample.residuals(mirror.transform)

    def far_better(one: Array, other: Array) -> int:
        near = one <= np.maximum(mirror.radius, other / _MIRROR_FAR_BETTER)
        return int(np.count_nonzero(near & (other > mirror.threshold)))

    only_mirror = far_better(mirror_errors, errors)
    only_proper = far_better(errors, mirror_errors)
    lead = only_mirror / max(_MIRROR_LEAD * only_proper + 1, _MIRROR_SHARE * mirror.count)
    if lead >= 1:
        of_mirror = examine(mirrored, mirror)
        if not (of_mirror.refusal or of_mirror.rough_minority):
            return verdict.refused(MIRRORED)
    return verdict._replace(mirror_lead=lead)


def between_groups(scorer: Scorer, verdict: Verdict, second: InlierSet) -> Verdict:
    """The verdict for the better of two groups of pairs that move differently."""
    first, sample = verdict.inliers, scorer.sample
    assert first is not None
    first_score, second_score = _score(scorer, first), _score(scorer, second)
    loser = second
    if second_score > first_score:
        loser = first
        mask = sample.residuals(second.transform) <= second.radius
        verdict = examine(scorer, replace(second, mask=mask))
    smaller, larger = sorted([first.count, second.count])
    assert verdict.evidence is not None
    ratio = min(first_score, second_score) / max(first_score, second_score)
    verdict = verdict._replace(
        evidence=verdict.evidence._replace(runner_up=smaller),
        runner_up=RunnerUp(loser.transform, ratio),
    )
    groups = (
        f"{larger / len(sample):.0%} of the pairs agree on one transform "
        f"and {smaller / len(sample):.0%} on another"
    )
    if ratio >= RUNNER_UP_REFUSED:
        advice = "mask one group with --weights, or choose it with --init"
        refusal = Refusal("ambiguous", f"the pairs are ambiguous: {groups}", advice)
        return verdict.refused(refusal, only_unsure=verdict.refusal is None)
    if ratio >= RUNNER_UP_WARNED:
        cause = f"{groups}, as when part of the scene moves"
        return verdict.warned(Caveat(cause, "the better-supported group was used"))
    return verdict


def _score(scorer: Scorer, inliers: InlierSet) -> float:
    radius = max(inliers.radius, _FINEST_SCORE_RADIUS * scorer.sample.spread)
    return inliers.count * max(-float(scorer.log_chance(radius)), 1e-9)


def against_free_model(verdict: Verdict, free: InlierSet, model: Model) -> Verdict:
    """Says so if the pairs fit far better without the limit on the scale or the rotation."""
    limited = verdict.inliers
    ambiguous = verdict.refusal is not None and verdict.refusal.code == "ambiguous"
    if limited and (ambiguous or not verdict.refusal):
        per_inlier, in_all = _FREE_MODEL_GAIN
        if free.significance < limited.significance + per_inlier * limited.count + in_all:
            return verdict
    scale = free.transform.scale
    stretch = abs(np.log(scale / np.clip(scale, model.scale_low, model.scale_high)))
    upright = 1.0 if model.up is None else free.transform.rotation[model.up, model.up]
    tilt = np.arccos(min(upright, 1))
    if tilt > stretch:
        cause = f"a tilt of {np.degrees(tilt):.3g} degrees fits far better"
        advice = "check --up, or drop --yaw-only"
    elif stretch:
        cause = f"a scale of {scale:.6g} fits far better"
        advice = "use --model sim3" if model.holds_scale else "widen --scale-range"
    else:
        return verdict
    if not verdict.refusal:
        return verdict.warned(Caveat(cause, advice))
    cause = f"no transform within the model's limits fits, but {cause}"
    return verdict.refused(Refusal("wrong_model", cause, advice))


def after_irls(scorer: Scorer, verdict: Verdict, fitted: Sim3 | None) -> Verdict:
    """The pairs have an answer. This checks that IRLS found it, with the user's settings.

    `fitted` is in the sample's frames, and None if IRLS stalled.
    """
    sample, agreed, evidence = scorer.sample, verdict.inliers, verdict.evidence
    assert agreed is not None and evidence is not None
    if fitted is None:
        cause = "too few pairs lie within --delta of the start to refit"
        return verdict.refused(Refusal("settings", cause, "raise --delta, or use --init auto"))
    miss = float(np.median(sample[agreed.mask].residuals(fitted)))
    if miss > agreed.threshold / 2:
        caveat = Caveat(
            f"these settings give a fit that is {miss:.3g} off for the "
            f"{agreed.count / len(sample):.0%} of pairs that agree to {agreed.median:.3g}",
            "the defaults of --init, --loss and --delta would follow those pairs",
        )
        verdict = verdict.warned(caveat)
        if examine(scorer, scorer.inliers(fitted)).refusal:
            verdict = verdict.refused(Refusal("settings", *caveat))
    if evidence.looseness > LOOSE:
        cause = f"the fit is loose: residuals are {evidence.looseness:.0%} of the scene's radius"
        verdict = verdict.warned(Caveat(cause))
    if agreed.count <= _FEW_PAIRS:
        cause = (
            f"only {agreed.count} pairs support the fit, which leaves little to check it against"
        )
        verdict = verdict.warned(Caveat(cause))
    rounding = float(sample.rounding(fitted.scale))
    if rounding > _COARSE_ROUNDING * sample.spread:
        cause = f"the coordinates' number type rounds them by up to {rounding / 2:.2g}"
        verdict = verdict.warned(Caveat(cause, "save them as float64"))
    return verdict
