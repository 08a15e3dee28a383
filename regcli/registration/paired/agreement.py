"""From a sample of pairs to a verdict: search, harder while unsure, then rule out mirror images and rival groups."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from regcli.core import procrustes
from regcli.core.arrays import Array
from regcli.core.procrustes import Model
from regcli.registration.paired.inliers import InlierSet, Scorer
from regcli.registration.paired.ransac import EFFORTS, Effort, search, tighter_group
from regcli.registration.paired.sample import Sample
from regcli.registration.paired.verdict import NO_CONSENSUS, Verdict, examine

_RIVAL_WARNED, _RIVAL_REFUSED = 0.4, 0.9  # a second group's standing, as a share of the first's
_FINEST_STANDING = 0.01  # of the spread: between groups that both fit this well, numbers decide

MIRRORED = (
    "one cloud is mirrored: a reflection fits and no rotation does; "
    "one of them is left-handed, so negate one of its axes"
)


def agree(
    judge: Scorer, rng: np.random.Generator, efforts: tuple[Effort, ...] = EFFORTS
) -> Verdict:
    best: InlierSet | None = None
    for effort in efforts:
        found = search(judge, effort, rng)
        if found and (best is None or found.surprise > best.surprise):
            best = found
        verdict = examine(judge, best)
        if _mirror_fits_better(judge, verdict, effort, rng):
            return replace(verdict, reason=MIRRORED, unpaired=False)
        if (
            best
            and verdict.reason is None
            and best.count >= effort.enough_share * len(judge.sample)
        ):
            break
    if best is None or verdict.reason:
        return verdict
    if (tighter := tighter_group(judge, best, rng)) and (
        inner := examine(judge, tighter)
    ).reason is None:
        verdict = inner
    return _against_rival(judge, verdict, effort, rng)


def _mirror_fits_better(
    judge: Scorer, verdict: Verdict, effort: Effort, rng: np.random.Generator
) -> bool:
    """A flat cloud is its own mirror image, so the reflection must explain pairs that the rotation clearly cannot."""
    proper, sample = verdict.support, judge.sample
    if proper is None or len(sample) < 4:
        return False
    twin = judge.on(sample.mirrored(((judge.model.up or 0) + 1) % 3))
    if verdict.reason:
        mirror = search(twin, effort, rng)
    else:  # a rotation that fits mirrored data fits one plane of it, and so does the reflection
        fit = procrustes.fit(
            twin.sample.source, sample.target, sample.weights * proper.inliers, judge.model
        )
        near = fit.determined and twin.support(fit.sim3()).surprise > 0.7 * proper.surprise
        mirror = twin.refine(fit.sim3()) if near else None
    if mirror is None or mirror.surprise < 0.95 * proper.surprise:
        return False
    if (mirrored := examine(twin, mirror)).reason or mirrored.slender:
        return False
    errors, mirror_errors = (
        sample.residuals(proper.transform),
        twin.sample.residuals(mirror.transform),
    )

    def far_better(one: Array, other: Array) -> int:
        return int(
            np.count_nonzero(
                (other > mirror.threshold) & (one <= np.maximum(mirror.radius, other / 30))
            )
        )

    only_mirror, only_proper = far_better(mirror_errors, errors), far_better(errors, mirror_errors)
    return bool(only_mirror > 3 * only_proper and only_mirror >= 0.01 * mirror.count)


def _against_rival(
    judge: Scorer, verdict: Verdict, effort: Effort, rng: np.random.Generator
) -> Verdict:
    """Search the pairs that are left for a second group, as a moving object or a broken track gives."""
    first, sample = verdict.support, judge.sample
    assert first is not None
    left = sample[sample.residuals(first.transform) > first.threshold]
    if len(left) < max(3, _RIVAL_WARNED * first.count):
        return verdict
    among_left = judge.on(left)
    second = examine(among_left, search(among_left, effort, rng))
    if second.reason or second.support is None:
        return verdict
    moved_apart = replace(left, target=second.support.transform.apply(left.source)).residuals(
        first.transform
    )
    if np.median(moved_apart[second.support.inliers]) < second.support.threshold / 2:
        return verdict  # the same motion, with more noise
    standings = [_standing(judge, support) for support in (first, second.support)]
    ratio, counts = (
        min(standings) / max(standings),
        sorted([first.count, second.support.count], reverse=True),
    )
    if standings[1] > standings[0]:
        errors = sample.residuals(second.support.transform)
        verdict = examine(judge, replace(second.support, inliers=errors <= second.support.radius))
    verdict.evidence["rival"] = counts[1]
    groups = "{:.0%} of the pairs agree on one transform and {:.0%} on another".format(
        *np.divide(counts, len(sample))
    )
    if ratio >= _RIVAL_REFUSED:
        verdict.reason = f"the pairs are ambiguous: {groups}; mask one group with --weights, or choose it with --init"
    elif ratio >= _RIVAL_WARNED:
        verdict.warnings.append(
            f"{groups}, as when part of the scene moves; the better-supported group was used"
        )
    return verdict


def _standing(judge: Scorer, support: InlierSet) -> float:
    radius = max(support.radius, _FINEST_STANDING * judge.sample.spread)
    return support.count * max(-float(judge.log_chance(radius)), 1e-9)


def freer_model_hint(
    sample: Sample, model: Model, verdict: Verdict, rng: np.random.Generator
) -> str | None:
    """Says so if the data fits far better without the limit that was put on the scale or the rotation."""
    free = Model(umeyama=model.umeyama)
    if model == free or verdict.reason == MIRRORED:
        return None
    judge, held = Scorer(sample, free), verdict.support
    found = examine(judge, search(judge, EFFORTS[verdict.reason == NO_CONSENSUS], rng))
    if found.reason or found.support is None:
        return None
    if (
        held
        and verdict.reason is None
        and found.support.surprise < held.surprise + 1.5 * held.count + 5
    ):
        return None
    transform = found.support.transform
    tilt = (
        0.0
        if model.up is None
        else np.degrees(np.arccos(min(transform.rotation[model.up, model.up], 1)))
    )
    stretch = abs(
        np.log(transform.scale / np.clip(transform.scale, model.scale_low, model.scale_high))
    )
    if np.radians(tilt) > stretch:
        return f"a tilt of {tilt:.3g} degrees fits far better; check --up, or drop --yaw-only"
    advice = "use --model sim3" if model.holds_scale else "widen --scale-range"
    return f"a scale of {transform.scale:.6g} fits far better; {advice}" if stretch else None
