"""Whether paired rows determine a transform, and if not, why."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from regcli.core.arrays import Array, lengths
from regcli.registration.paired.inliers import InlierSet, Scorer
from regcli.registration.paired.sample import Sample

# Surprise needed to trust a group: a chance of 1 in 400 where every pair agrees, far less where the search chose them.
_SURPRISE_OF_ALL, _SURPRISE_OF_SOME = 6.0, 12.0
# The median residual, as a share of the inliers' own radius. Separately sorted clouds give 0.5 and more.
LOOSE, _TOO_LOOSE = 0.1, 0.3
_ROLL_ALLOWED = np.radians(5)  # standard error of the rotation about the points' long axis

NO_CONSENSUS = (
    "too few pairs agree on any transform, so the rows do not correspond; "
    "check that both clouds list the same points in the same order, or use --pairing none"
)


@dataclass
class Verdict:
    support: InlierSet | None = None
    reason: str | None = None
    warnings: list[str] = field(default_factory=list)
    evidence: dict[str, Any] = field(default_factory=dict)
    unpaired: bool = False  # whether the reason is that the rows do not correspond

    @property
    def slender(self) -> bool:
        """Whether only a minority agrees, and only roughly. Patches of wrong feature matches do that too."""
        return bool(
            self.evidence["agreeing"] < 0.4 * self.evidence["sampled"]
            and self.evidence["looseness"] > 0.015
        )


def degenerate(sample: Sample) -> str | None:
    """What rules out every transform before a search."""
    if len(sample) and sample.spread <= sample.target_rounding / 4:
        return "all points coincide in the target, so nothing fixes a rotation or a scale"
    if len(sample) and lengths(sample.source).max() <= sample.source_rounding / 4:
        return "all points coincide in the source, so nothing fixes a rotation or a scale"
    return "fewer than 3 pairs are distinct, and a transform needs 3" if len(sample) < 3 else None


def examine(judge: Scorer, support: InlierSet | None) -> Verdict:
    """Refuse a group that chance explains, that hardly fits, or that leaves a rotation open."""
    sample = judge.sample
    if support is None:
        return Verdict(None, _open_rotation(judge))
    inliers = sample[support.inliers]
    moved = support.transform.apply(inliers.source)
    surprise = judge.surprise(len(inliers), len(sample), _log_chance(judge, support))
    radii = lengths(inliers.target - inliers.target.mean(axis=0))
    looseness = support.median / max(float(radii.mean()), sample.target_rounding)
    evidence = {
        "sampled": len(sample),
        "agreeing": len(inliers),
        "surprise": float(surprise),
        "looseness": looseness,
    }
    verdict = Verdict(support, evidence=evidence)
    if surprise < (_SURPRISE_OF_ALL if len(inliers) == len(sample) else _SURPRISE_OF_SOME) or (
        verdict.slender and _no_edge(sample, support)
    ):
        verdict.reason, verdict.unpaired = NO_CONSENSUS, True
    elif looseness > _TOO_LOOSE:
        verdict.unpaired = True
        verdict.reason = (
            f"the rows do not correspond: the best fit leaves residuals of {looseness:.0%} of the scene's radius; "
            "check that both clouds list the same points in the same order, or use --pairing none"
        )
    elif not holds_rotation(
        moved, inliers.target, float(sample.rounding(support.transform.scale)), judge.model.up
    ):
        verdict.reason = _open_rotation(judge)
    return verdict


def _no_edge(sample: Sample, support: InlierSet) -> bool:
    """Whether the group is only the middle of an even spread, as rows sorted along one axis give."""
    return bool(
        np.count_nonzero(sample.residuals(support.transform) <= 2 * support.radius)
        > 2.7 * support.count
    )


def _log_chance(judge: Scorer, support: InlierSet) -> float:
    """The judge's estimate, or how often this very transform matches the wrong row, if that is more often."""
    sample, count = judge.sample, len(judge.sample)
    estimate = float(judge.log_chance(support.radius))
    if 4 * support.count <= count:  # on a grid, a search finds a few rows that coincide exactly
        estimate = max(estimate, -2 * float(np.log(count)))
    # Enough wrong pairs are tried to see a rate that would explain a tenth of the inliers.
    shifts = np.arange(1, min(count - 1, max(100 // support.count, 4096 // count, 1)) + 1)
    wrong = sample.target[(np.arange(count) + shifts[:, None]) % count]
    hits = np.count_nonzero(
        lengths(wrong - support.transform.apply(sample.source)) <= support.radius
    )
    return max(estimate, float(np.log(hits / wrong[..., 0].size))) if hits else estimate


def holds_rotation(moved: Array, target: Array, rounding: float, up: int | None) -> bool:
    """Whether the clouds' offsets from the weakest axis agree, so that shape and not noise sets the angle about it."""
    moved, target = moved - moved.mean(axis=0), target - target.mean(axis=0)
    axis = (
        np.eye(3)[up]
        if up is not None
        else np.linalg.eigh(moved.T @ moved + target.T @ target)[1][:, 2]
    )
    across = np.eye(3) - np.outer(axis, axis)
    a, b = moved @ across, target @ across
    shared, unshared = float((a * b).sum()), float(((a - b) ** 2).sum())
    if shared <= len(a) * (rounding / 2) ** 2:
        return False
    freedom = max(2 * len(a) - 5, 1)
    return 2 * shared > unshared and unshared / freedom / shared < _ROLL_ALLOWED**2


def _open_rotation(judge: Scorer) -> str:
    if judge.model.up is not None:
        return "the points are collinear along the up axis, so the yaw is undetermined; check --up"
    return (
        "the points are collinear, to within their noise, so the rotation about that line is undetermined; "
        "add points off the line, or use --yaw-only if both clouds are level"
    )
