"""When agreeing rows are not enough, and the clouds' shapes must confirm the fit.

Two sweeps of one sensor share their rays but not their points, and after a small motion their rows pass for pairs.
Wrong feature matches come in patches, which agree with each other far more often than chance would have it.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from regcli.core.arrays import Array, lengths
from regcli.core.result import Result
from regcli.registration.paired.inliers import InlierSet
from regcli.registration.paired.sample import Sample

_FEWEST_ROWS = 500  # fewer make no surface to check the rows against
_QUERIES = 48
_SURPRISE_OF_PATCHES = 80  # few patches of wrong matches between real scans reach this


def maybe_two_sweeps(sample: Sample, support: InlierSet) -> bool:
    """Exact pairs, and pairs with plain noise, are not."""
    errors = sample.target - support.transform.apply(sample.source)
    inliers = lengths(errors) <= support.threshold
    exact = support.median <= 4 * sample.rounding(support.transform.scale)
    if len(sample) < _FEWEST_ROWS or (exact and inliers.all()):
        return False
    if share_rays(sample) or inliers.mean() < 0.7:
        return True
    points, errors = sample.target[inliers][:1024], errors[inliers][:1024]
    own, neighbours = errors[:_QUERIES], errors[_nearest_others(points, _QUERIES)]
    alike = (own * neighbours).sum(axis=1) / np.maximum(lengths(own) * lengths(neighbours), 1e-300)
    return bool(not exact and alike.mean() > 0.45)


def patchy(sample: Sample, support: InlierSet) -> bool:
    """Whether the wrong rows of neighbouring source points often have neighbouring targets."""
    wrong = sample[~support.inliers]
    if len(wrong) < _FEWEST_ROWS:
        return False
    own, reach = wrong.target[:256], 0.15 * sample.spread
    near = np.mean(lengths(own - wrong.target[_nearest_others(wrong.source, 256)]) < reach)
    return bool(near > 0.03 + 2 * np.mean(lengths(own - wrong.target[-256:]) < reach))


def unconfirmed(rows: Result, shapes: Result) -> str | None:
    """The reason to refuse `rows`, given what refining its transform by shape came to."""
    purity, overlap = shapes.evidence.get("purity", 0), shapes.evidence.get("overlap", 0)
    plausible = purity >= 0.75 and overlap >= 0.3 and not shapes.evidence["unheld"]
    if (shapes.ok and not shapes.warnings) or (
        plausible and rows.evidence["surprise"] >= _SURPRISE_OF_PATCHES
    ):
        return None
    share = rows.evidence["agreeing"] / rows.evidence["sampled"]
    return (
        f"only {share:.1%} of the pairs agree, as a patch of wrong matches can, and the clouds' shapes do not confirm "
        "the fit; give more or better matches, or the whole clouds with --pairing none"
    )


def _nearest_others(points: Array, count: int) -> Array:
    apart = (points * points).sum(axis=1) - 2 * points[:count] @ points.T
    np.fill_diagonal(apart, np.inf)
    return apart.argmin(axis=1)


def share_rays(sample: Sample) -> bool:
    """Whether row i of each cloud lies in the same direction from that cloud's origin, as in a sensor's own frame."""
    some = sample[:256]
    source, target = some.source + sample.source_origin, some.target + sample.target_origin
    if len(sample) < _FEWEST_ROWS or np.linalg.norm(sample.target_origin) > 30 * sample.spread:
        return False
    cosines = (source * target).sum(axis=1) / np.maximum(lengths(source) * lengths(target), 1e-300)
    return bool(np.mean(cosines > np.cos(np.radians(3))) > 0.5)


def overruled(evidence: dict[str, Any], sample: Sample) -> bool:
    """Whether the pose found by shape fits cleanly, and clearly better than that of the rows.

    ICP always fits drifting pairs a little better than their rows do, so a small gain counts only for shared rays.
    """
    by_shape, by_rows = evidence["misfit"], evidence["misfit_by_rows"]
    far_better, better = 1 - by_shape > 1.5 * (1 - by_rows), by_shape < 0.6 * by_rows - 0.01
    return bool(evidence["purity"] >= 0.8 and (far_better or (better and share_rays(sample))))
